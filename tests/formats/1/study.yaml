data: {sources: corpus.jsonl, tokenizer: {vocab: 280}}
model: {preset: modern, context: 16, width: 4, layers: 1}
tokens: 1280
train: {batch_tokens: 128, precision: float32, rate: 0.02, momentum: 0.95, beta1: 0.9}
