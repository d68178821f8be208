# The eight models of Brown et al. (2020), each on 300B tokens, scored with no shot, one, a few, and fine-tuned.
# Rates follow a fit to the paper's table. The batch is the same for all sizes, where the paper's grows with them.
#
# The paper's corpus is not public, so this reads C4. TFDS builds it from about 7 TB of Common Crawl in an Apache Beam
# job, which needs a cluster; or fetch a prepared copy into TFDS_DATA_DIR. Its tokens take about 350 GB. C4 is too small
# for 300B tokens: every run reads it about 1.7 times. TFDS's `dolma` would not repeat, and needs Beam too.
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
