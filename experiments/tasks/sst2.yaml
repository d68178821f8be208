# SST-2 (Socher et al., 2013): the sentiment of a film review.
data: {tfds: glue/sst2}
prompt: "{{sentence}}\nQuestion: Is this sentence positive or negative?\nAnswer:"
choices: [negative, positive]
label: "{{label}}"
form: classification
texts: "{{sentence}}"
metrics: [acc]
