# Trains six IsoFLOP curves over a 300-fold range of compute. It then forecasts the loss at 13 times the largest budget,
# and trains that run to test the forecast.
# Give it about 90 MB of prose, such as 150 novels from Project Gutenberg:
#   scaling sweep books --corpus 'books/*.txt' --out DIR
title: Books
budgets: [1e10, 3e10, 1e11, 3e11, 1e12, 3e12]
sizes_per_budget: 5
size_step: 1.7
tokens_per_param: 15
confirm: 4e13

data:
  sources: {path: books, tokens: 45M}
  tokenizer: {vocab: 512, sample_bytes: 4M}
  held_out_bytes: 400K

model: {preset: modern, context: 64}
