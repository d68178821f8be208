# An ablation: how much compute do the default architecture and optimizer save over GPT-2 with AdamW?
# The last variant is a control. It repeats the first on other seeds, so the report should call its effect noise.
#   scaling sweep recipes --corpus 'books/*.txt' --out DIR
title: Two recipes
budgets: [3e9, 1e10, 3e10, 1e11, 3e11]
sizes_per_budget: 1
seeds: 2
variants:
  gpt2: &gpt2 {model: gpt2, train: {batch_scale: 0.25}}  # GPT-2 does better with smaller batches than the default
  modern: {model: modern}
  gpt2-again: {<<: *gpt2, seeds: [2, 3]}

data:
  sources: {path: books, tokens: 45M}
  tokenizer: {vocab: 512, sample_bytes: 4M}
  held_out_bytes: 400K

model: {context: 64}
