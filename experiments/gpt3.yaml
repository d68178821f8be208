# The eight models of Brown et al. (2020), each trained on 300B tokens and scored zero-shot, one-shot, few-shot and fine-tuned.
# Learning rates follow a fit to the paper's table. All models use the same batch size, whereas the paper's grows with the model.
#
# The paper's corpus is not public, so this reads C4. TFDS builds it from about 7 TB of Common Crawl in an Apache Beam
# job, which needs a cluster. You can instead put a prepared copy in TFDS_DATA_DIR. Tokenized, it takes about 350 GB.
# C4 has fewer than 300B tokens, so every run takes about 1.7 epochs. TFDS's `dolma` is large enough, but needs Beam too.
title: Brown et al., GPT-3
tokens: 300B
sizes: [gpt3-small, gpt3-medium, gpt3-large, gpt3-xl, gpt3-2.7b, gpt3-6.7b, gpt3-13b, gpt3-175b]

data:
  sources: {tfds: c4/en, tokens: 175B}
  validation:
    c4: {tfds: c4/en, split: "validation[:5%]"}
  max_epochs: 2

train: {warmup: 0.00125}  # 375M tokens

compare:
  tasks: [rte, cb, copa, boolq]
  shots: [0, 1, 32]
  finetune: true
