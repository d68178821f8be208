data: rows.csv
prompt: "{{text}}"
choices: [a, b]
label: "{{label}}"
