# GPT-3's two-digit addition (Brown et al., 2020). `acc` requires only that the output starts with the answer.
data:
  tfds: gpt3/two_digit_addition
  tfds_splits: {validation: test}
  folder: arithmetic_two_digit_addition
shots_from: validation
prompt: "{{context|trim}}"
target: "{{completion|trim}}"
replace: [['\n\n', '\n'], ['Q:', 'Question:'], ['A:', 'Answer:']]
max_tokens: 16
ignore: ['\.$', ',']
metrics: [acc, exact_match]
