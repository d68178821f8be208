"""The decoder, as pure functions of a flat dictionary of parameters. Read decoder.py first. Flax stays inside."""

from scaling.model.decoder import gelu, merge_heads, queries_keys_values, residual, softmax, swiglu, transformer
from scaling.model.layers import Block, Params, normal
from scaling.model.stack import Model

__all__ = [
    "Block",
    "Model",
    "Params",
    "gelu",
    "merge_heads",
    "normal",
    "queries_keys_values",
    "residual",
    "softmax",
    "swiglu",
    "transformer",
]
