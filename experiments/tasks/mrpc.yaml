# MRPC (Dolan and Brockett, 2005): whether two sentences are paraphrases.
data: {tfds: glue/mrpc}
prompt: "Sentence 1: {{sentence1}}\nSentence 2: {{sentence2}}\nQuestion: Do both sentences mean the same thing?\nAnswer:"
choices: [no, yes]
label: "{{label}}"
labels: [not_equivalent, equivalent]
form: similarity
texts: ["{{sentence1}}", "{{sentence2}}"]
metrics: [acc, f1]
