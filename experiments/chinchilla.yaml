# The nine IsoFLOP curves of Hoffmann et al. (2022), on 19 of the 50 model shapes in their table A9. The architecture is
# GPT-2's with rotary position embeddings. Theirs has relative position embeddings, which add about 7% more parameters.
#
# MassiveText is not public, so this reads C4, as their appendix C does. TFDS builds it from about 7 TB of Common Crawl
# in an Apache Beam job, which needs a cluster. You can instead put a prepared copy in TFDS_DATA_DIR. Tokenized, it takes
# about 350 GB. The smallest model at the largest budget repeats some data, which `max_epochs` allows.
title: Hoffmann et al., IsoFLOP curves
budgets: [6e18, 1e19, 3e19, 6e19, 1e20, 3e20, 6e20, 1e21, 3e21]
sizes_per_budget: 6
sizes:
  - {width: 512, layers: 8, head_dim: 64}
  - {width: 576, layers: 9, head_dim: 64}
  - {width: 640, layers: 13, head_dim: 64}
  - {width: 768, layers: 12, head_dim: 64}
  - {width: 896, layers: 14, head_dim: 64}
  - {width: 1024, layers: 16, head_dim: 64}
  - {width: 1024, layers: 20, head_dim: 64}
  - {width: 1280, layers: 18, head_dim: 128}
  - {width: 1408, layers: 21, head_dim: 128}
  - {width: 1536, layers: 25, head_dim: 128}
  - {width: 1792, layers: 26, head_dim: 128}
  - {width: 2048, layers: 28, head_dim: 128}
  - {width: 2304, layers: 32, head_dim: 128}
  - {width: 2560, layers: 34, head_dim: 128}
  - {width: 3072, layers: 36, head_dim: 128}
  - {width: 3584, layers: 40, head_dim: 128}
  - {width: 4096, layers: 42, head_dim: 128}
  - {width: 4608, layers: 44, head_dim: 128}
  - {width: 5120, layers: 47, head_dim: 128}

data:
  sources: {tfds: c4/en, tokens: 175B}
  validation:
    c4: {tfds: c4/en, split: "validation[:5%]"}
  tokenizer: {vocab: 32000}
  max_epochs: 2

model: {preset: gpt2, positions: rotary, context: 2048}
train: {schedule: cosine, floor: 0.1}
