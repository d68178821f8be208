# Scores three published models zero-shot, few-shot and fine-tuned. It downloads 2.4 GB of weights, and needs 11 GB of memory.
# SICK is not in TensorFlow Datasets, so give a folder with train and validation files under both sick/ and sst2/:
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
  limit: 200  # score only the first 200 items of each validation split
  shots: [0, 1, 8]
  fixed_shots: true
  finetune: {epochs: 1, batch: 16, aux_weight: 0}
