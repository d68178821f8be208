# Release 0.3.0 trained this study in a copy of 1/study, whose own run is the first. presets.json has its losses.
data: {sources: corpus.jsonl, tokenizer: {vocab: 280}}
model: {context: 16, width: 16, layers: 2}
tokens: 1280
train: {batch_tokens: 128, precision: float32}
variants:
  stored: {model.width: 4, model.layers: 1, train.rate: 0.02, train.momentum: 0.95, train.beta1: 0.9}
  modern:
  grouped-adamw: {train.optimizer: adamw, model.heads: 2, model.kv_heads: 1}
  gpt1: {model.preset: gpt1}
  gpt2-muon: {model.preset: gpt2, train.optimizer: muon}
  gpt3: {model.preset: gpt3, model.window: 4}
