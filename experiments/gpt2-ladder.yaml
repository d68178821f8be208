# Zero-shot, few-shot and fine-tuned on three published models. It downloads 2.4 GB of weights, and needs 11 GB of memory.
# SST-2 comes from TFDS. SICK does not, so give a folder that holds sick/train and sick/validation (and perhaps sst2/):
#   scaling sweep gpt2-ladder --set compare.data=FOLDER --out DIR
title: GPT-2 ladder
compare:
  models:
    - {model: distilbert/distilgpt2, note: distilled}
    - openai-community/gpt2
    - openai-community/gpt2-medium
  tasks:
    - {task: sst2, finetune: {examples: 1000}}
    - {task: sick, finetune: {examples: 500}}
  limit: 200  # the first items of each validation split
  shots: [0, 1, 8]
  fixed_shots: true
  finetune: {epochs: 1, batch: 16, aux_weight: 0}
