# PIQA (Bisk et al., 2020): choose the way to reach an everyday goal.
data: {tfds: piqa}
prompt: "Question: {{goal}}\nAnswer:"
choices: ["{{sol1}}", "{{sol2}}"]
label: "{{label}}"
labels: [0, 1]
form: multiple_choice
texts: "{{goal}}"
metrics: [acc, acc_norm]
