# scaling sweep z_loss.yaml --plugin z_loss.py --out DIR
title: A z-loss
data:
  sources: stdlib   # the source of Python's standard library
  tokenizer: {vocab: 512, sample_bytes: 2M}
  held_out_bytes: 200K
model: {context: 64}
sizes: {width: 32, layers: 2}
tokens: [50K, 100K, 200K]
train: {batch_tokens: 512}
seeds: 2
variants:
  baseline:
  z-loss: {train.loss_terms: {name: z_loss, weight: 1e-3}}
