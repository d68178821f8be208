# RTE (Dagan et al., 2006, and later challenges): whether one text entails another.
data: {tfds: glue/rte}
prompt: "{{sentence1}}\nQuestion: {{sentence2}} True or False?\nAnswer:"
choices: [True, False]
label: "{{label}}"
labels: [entailment, not_entailment]
form: entailment
texts: ["{{sentence1}}", "{{sentence2}}"]
metrics: [acc]
