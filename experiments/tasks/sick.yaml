# SICK (Marelli et al., 2014): whether one caption entails another, contradicts it, or neither.
data:
  origin: TFDS does not have it. Each row has sentence_A, sentence_B and label, from SemEval-2014 task 1
prompt: "{{sentence_A}}\nQuestion: {{sentence_B}} True, False, or Neither?\nAnswer:"
choices: [True, Neither, False]
label: "{{label}}"
labels: [entailment, neutral, contradiction]
form: entailment
texts: ["{{sentence_A}}", "{{sentence_B}}"]
metrics: [acc]
