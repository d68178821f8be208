# CoLA (Warstadt et al., 2018): whether a sentence is grammatical.
data: {tfds: glue/cola}
prompt: "{{sentence}}\nQuestion: Does this sentence make sense?\nAnswer:"
choices: [no, yes]
label: "{{label}}"
labels: [unacceptable, acceptable]
form: classification
texts: "{{sentence}}"
metrics: [mcc, acc]
