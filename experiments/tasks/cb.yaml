# CommitmentBank (de Marneffe et al., 2019): whether a speaker holds a clause to be true.
data: {tfds: super_glue/cb}
prompt: "{{premise}}\nQuestion: {{hypothesis}}. True, False, or Neither?\nAnswer:"
choices: [True, False, Neither]
label: "{{label}}"
labels: [entailment, contradiction, neutral]
form: entailment
texts: ["{{premise}}", "{{hypothesis}}"]
metrics: [acc, f1]
