# WikiText-2, raw (Merity et al., 2016). Each article is one document. The rows are the lines of the published file.
data:
  folder: wikitext2_raw
  origin: TFDS does not have it. Save the test set of Salesforce/wikitext, wikitext-2-raw-v1, as test.parquet
split: test
text: "{{text|default(' ')}}"  # the published file's empty lines hold a space
starts_document: ' = (?!= ).* = $'
# Detokenizes the corpus as lm-evaluation-harness does. Published perplexities depend on this step.
replace:
  - ["s '", "s'"]
  - [' @-@ ', '-']
  - [' @,@ ', ',']
  - [' @\.@ ', '.']
  - [' : ', ': ']
  - [' ; ', '; ']
  - [' \. ', '. ']
  - [' ! ', '! ']
  - [' \? ', '? ']
  - [' , ', ', ']
  - ['\(\s*([^)]*?)\s*\)', '(\1)']
  - ['\[\s*([^]]*?)\s*\]', '[\1]']
  - ['\{\s*([^}]*?)\s*\}', '{\1}']
  - ['"\s*([^"]*?)\s*"', '"\1"']
  - ["'\\s*([^']*?)\\s*'", "'\\1'"]
  - ['= = = =', '====']
  - ['= = =', '===']
  - ['= =', '==']
  - [' ° ', '°']
  - [' \n', '\n']
  - ['\n ', '\n']
  - [' N ', ' 1 ']
  - [" 's", "'s"]
metrics: [word_perplexity, byte_perplexity, bits_per_byte]
