data: {sources: text, validation: {valid: text/valid.txt}, tokenizer: {vocab: 280}}
model: {preset: modern, context: 16, width: 4, layers: 1}
tokens: 1280
train: {batch_tokens: 128, precision: float32}
compare: {tasks: continuation, limit: 4, finetune: {examples: 32, epochs: 1, batch: 8, precision: float32}}
