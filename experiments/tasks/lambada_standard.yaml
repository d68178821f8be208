# LAMBADA (Paperno et al., 2016) as its authors published it, tokenized and in lower case.
data:
  tfds: lambada
  tfds_splits: {validation: train}
  tfds_fields: {text: "{{passage|trim}}"}
split: test
shots_from: validation
prompt: "{{text.rsplit(' ', 1)[0]}}"
target: "{{text.rsplit(' ', 1)[1]}}"
metrics: [acc, perplexity]
