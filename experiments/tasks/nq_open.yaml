# Natural Questions, open domain (Lee et al., 2019): answer without a passage.
data: {tfds: natural_questions_open}
description: "Answer these questions:\n\n"
prompt: "Q: {{question}}?\nA:"
target: "{{answer}}"
between_shots: "\n"
stop: ["\n", ".", ","]
ignore: ['\b([Tt]he|[Aa]n?) ', '[!-/:-@\[-`{-~]']  # articles and punctuation
ignore_case: true
metrics: [exact_match]
