# scaling sweep parallel.yaml --plugin parallel.py --out DIR
title: Parallel streams
data:
  sources: stdlib   # the source of Python's standard library
  tokenizer: {vocab: 512, sample_bytes: 2M}
  held_out_bytes: 200K
model: {context: 64, layers: 1, mlp: parallel_streams}
sizes: [{width: 8}, {width: 16}, {width: 32}, {width: 48}]
tokens: 200K
train: {batch_tokens: 512}
axes:
  model.mlp.streams: [1, 4]
law:
  name: parallel
  columns: {num_params: params, parallel_size: model.mlp.streams}
