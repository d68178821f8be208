"""Fine-tuning as in GPT-1: examples become packed batches, which the pretraining loop trains a task head on."""
