# Recover a word whose letters were reversed (Brown et al., 2020).
data:
  tfds: gpt3/reversed_words
  tfds_splits: {validation: test}
  folder: unscramble_reversed_words
shots_from: validation
prompt: "{{context}}"
target: "{{completion|trim}}"
max_tokens: 16
metrics: [exact_match]
