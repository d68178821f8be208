# Multi30k (Elliott et al., 2016, 2017): translate image captions from English to French.
data:
  origin: TFDS does not have it. Each row is {"translation":{"en":...,"fr":...}}, from github.com/multi30k/dataset
split: test
prompt: "English: {{translation.en}}\nFrench:"
target: "{{translation.fr}}"
max_tokens: 96
metrics: [bleu]
