# SciTLDR (Cachola et al., 2020): summarize a paper's abstract in one sentence, with GPT-2's "TL;DR" prompt.
data:
  origin: TFDS does not have it. Take SciTLDR-A's files from github.com/allenai/scitldr
split: test
prompt: "{{source if source is string else source|join(' ')}}\nTL;DR:"
target: "{{target}}"
max_tokens: 64
metrics: [rouge1, rouge2, rougeL]
