# LAMBADA (Paperno et al., 2016) in OpenAI's untokenized form: predict a passage's last word.
data:
  origin: TFDS has only the tokenized form (lambada_standard). Save EleutherAI/lambada_openai's test set as test.jsonl
split: test
shots_from: test
prompt: "{{text.rsplit(' ', 1)[0]}}"
target: "{{text.rsplit(' ', 1)[1]}}"
metrics: [acc, perplexity]
