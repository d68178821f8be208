"""From raw text to batches: sources, tokenizers, the token store and its loader."""
