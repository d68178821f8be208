# Recover a word whose letters were rotated (Brown et al., 2020).
data:
  tfds: gpt3/cycle_letters_in_word
  tfds_splits: {validation: test}
  folder: unscramble_cycle_letters_in_word
shots_from: validation
prompt: "{{context}}"
target: "{{completion|trim}}"
max_tokens: 16
metrics: [exact_match]
