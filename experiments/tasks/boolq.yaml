# BoolQ (Clark et al., 2019): yes-or-no questions about a passage.
data: {tfds: super_glue/boolq}
prompt: "{{passage}}\nQuestion: {{question}}?\nAnswer:"
choices: [no, yes]
label: "{{label}}"
labels: [false, true]
form: entailment
texts: ["{{passage}}", "{{question}}"]
metrics: [acc]
