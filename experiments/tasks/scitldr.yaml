# SciTLDR (Cachola et al., 2020): sum up a paper's abstract in a sentence, after GPT-2's cue.
data:
  origin: TFDS does not have it. Take SciTLDR-A's files from github.com/allenai/scitldr
split: test
prompt: "{{source if source is string else source|join(' ')}}\nTL;DR:"
target: "{{target}}"
max_tokens: 64
metrics: [rouge1, rouge2, rougeL]
