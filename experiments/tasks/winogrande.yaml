# WinoGrande (Sakaguchi et al., 2019): each option fills the blank, and the rest of the sentence is scored.
data:
  tfds: winogrande
  tfds_splits: {train: train_xl}
  tfds_fields: {answer: "{{label + 1}}"}
choices: ["{{option1}}", "{{option2}}"]
prompt: "{{sentence.split('_', 1)[0]}}{{choice}}"
target: "{{sentence.split('_', 1)[1]|trim}}"
label: "{{answer}}"
labels: [1, 2]
metrics: [acc]
