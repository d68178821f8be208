data: {sources: corpus.jsonl, tokenizer: {vocab: 280}, held_out_bytes: 3K}
model: {preset: modern, context: 16, width: 4, layers: 1}
tokens: 1280
train: {batch_tokens: 128, precision: float32}
compare: {tasks: continuation, limit: 4, finetune: {examples: 32, epochs: 1, batch: 8, precision: float32}}
