# A hyperparameter search: is the default learning rate the best one, from width 16 to 128? It writes DIR/rules.yaml.
#   scaling sweep rates --corpus 'books/*.txt' --out DIR
title: Rates
sizes: [{width: 16}, {width: 32}, {width: 64}, {width: 128}]
tokens: 300K
seeds: 2
tune: {rate_scale: [0.25, 0.5, 1, 2, 4]}

data:
  sources: {path: books, tokens: 45M}
  tokenizer: {vocab: 512, sample_bytes: 4M}
  held_out_bytes: 400K

model: {preset: modern, context: 64, layers: 2}
