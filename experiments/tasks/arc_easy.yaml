# ARC-Easy (Clark et al., 2018): school science questions.
data: {tfds: ai2_arc/ARC-Easy}
split: test
prompt: "Question: {{question}}\nAnswer:"
choices: "{{choices.text}}"
label: "{{answerKey}}"
labels: "{{choices.label}}"
form: multiple_choice
texts: "{{question}}"
metrics: [acc, acc_norm]
