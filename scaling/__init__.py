"""Scaling research on GPT-style decoders: from raw text to fitted laws."""
