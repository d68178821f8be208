# HellaSwag (Zellers et al., 2019): choose the continuation of a scene or a how-to article.
data:
  tfds: hellaswag
  # TFDS joins the two parts of the context. The second part is the text after the last full sentence.
  tfds_fields:
    ctx_a: "{{context[:context.rfind('. ') + 1] if '. ' in context and 'activitynet' in source_id else context}}"
    ctx_b: "{{context[ctx_a|length + 1:]}}"
prompt: "{{(activity_label ~ ': ' ~ ctx_a ~ ' ' ~ (ctx_b|default('')).capitalize())|trim}}"
choices: "{{endings|map('trim') if endings is not string else endings}}"
label: "{{label}}"
replace: [[' \[title\]', '. '], ['\[.*?\]', ''], ['  ', ' ']]  # removes wikiHow's markup
metrics: [acc, acc_norm]
