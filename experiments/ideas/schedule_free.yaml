# scaling sweep schedule_free.yaml --plugin schedule_free.py --out DIR
title: Schedule-Free AdamW against AdamW with a cooldown
data:
  sources: stdlib   # the source of Python's standard library
  tokenizer: {vocab: 512, sample_bytes: 2M}
  held_out_bytes: 200K
model: {context: 64}
sizes: {width: 32, layers: 2}
tokens: [50K, 100K, 200K]
train: {batch_tokens: 512, optimizer: adamw, schedule: cooldown}
seeds: 2
variants:
  baseline:
  schedule-free: {train.optimizer: schedule_free, train.cooldown: 0}
