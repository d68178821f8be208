# COPA (Roemmele et al., 2011): choose the cause or the effect.
data: {tfds: super_glue/copa}
prompt: "{{premise.strip()[:-1]}} {{ {'cause': 'because', 'effect': 'therefore'}[question|lower] }}"
# Each choice starts with an extra space, as in lm-evaluation-harness. The scores match the harness's only with it.
choices: [" {{choice1[0]|lower}}{{choice1[1:]}}", " {{choice2[0]|lower}}{{choice2[1:]}}"]
label: "{{label}}"
labels: [choice1, choice2]
form: multiple_choice
metrics: [acc]
