# The perplexity of any text. `--stride` sets how many tokens are scored in each sliding window.
data:
  origin: a text file, or a table with a document in each row's `text`
split: test
text: "{{text}}"
metrics: [perplexity, bits_per_byte]
