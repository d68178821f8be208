# Three IsoFLOP curves on a laptop, with nothing to download. `--corpus PATH` runs it on your own text.
title: Quickstart
budgets: [3e10, 1e11, 3e11]
sizes_per_budget: 6

data:
  sources:
    - path: stdlib  # the source code of this Python's standard library
      tokens: 4M
  tokenizer: {vocab: 512, sample_bytes: 2M}
  held_out_bytes: 400K

model:
  preset: modern
  context: 64

train:
  batch_tokens: 1024

# Score the best model at each budget on choosing a passage's true continuation: zero-shot, two-shot and fine-tuned.
compare:
  tasks: continuation
  shots: [0, 2]
  limit: 1000
  finetune: {epochs: 2}
