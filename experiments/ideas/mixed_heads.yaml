# scaling sweep mixed_heads.yaml --plugin mixed_heads.py --out DIR
title: Mixing the heads of attention
data:
  sources: stdlib   # the source of Python's standard library
  tokenizer: {vocab: 512, sample_bytes: 2M}
  held_out_bytes: 200K
model: {context: 64, heads: 4}
sizes: {width: 32, layers: 2}
tokens: [50K, 100K, 200K]
train: {batch_tokens: 512}
seeds: 2
variants:
  baseline:
  mixed: {model.attention: mixed_heads}
