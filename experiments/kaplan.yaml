# Loss against model size, as in Kaplan et al. (2020): every size trains for 250,000 steps of 2^19 tokens.
# The paper does not list its model shapes. These span its range, up to 1.5B non-embedding parameters.
# Fit its law with `scaling fit DIR --law kaplan-n --params nonembed`.
#
# WebText2 is not public, so this reads C4. TFDS builds it from about 7 TB of Common Crawl in an Apache Beam job, which
# needs a cluster. You can instead put a prepared copy in TFDS_DATA_DIR. Tokenized, it takes about 350 GB.
# No run repeats data.
title: Kaplan et al., parameters
tokens: 131072M
sizes:
  - {width: 64, layers: 2}
  - {width: 128, layers: 4}
  - {width: 256, layers: 4}
  - {width: 384, layers: 6}
  - {width: 512, layers: 8}
  - {width: 768, layers: 12}
  - {width: 1024, layers: 24}
  - {width: 1280, layers: 36, heads: 20}
  - {width: 1600, layers: 48, heads: 25}

data:
  sources: {tfds: c4/en, tokens: 175B}
  validation:
    c4: {tfds: c4/en, split: "validation[:5%]"}

model: {preset: gpt2, context: 1024}
train: {batch_tokens: 524288, schedule: cosine, warmup: 0.012, floor: 0}
