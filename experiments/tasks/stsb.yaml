# STS-B (Cer et al., 2017): how similar two sentences are in meaning, from 0 to 5.
data: {tfds: glue/stsb}
prompt: "Sentence 1: {{sentence1}}\nSentence 2: {{sentence2}}\nSimilarity from 0 to 5:"
choices: [0, 1, 2, 3, 4, 5]
values: [0, 1, 2, 3, 4, 5]
label: "{{label}}"
form: similarity
texts: ["{{sentence1}}", "{{sentence2}}"]
metrics: [pearson]
