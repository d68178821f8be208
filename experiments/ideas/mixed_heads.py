"""An attention with a new parameter: each head's output takes in some of the other heads'.

scaling sweep mixed_heads.yaml --plugin mixed_heads.py --out DIR
"""

import jax
import jax.numpy as jnp

from scaling import plugins
from scaling.model import Block, merge_heads, queries_keys_values


# cached=True, since tokens meet only in `block.attend`.
@plugins.attention(cached=True)
def mixed_heads(block: Block, x: jax.Array, *, strength: float = 1.0) -> jax.Array:
    query, key, value = queries_keys_values(block, x)
    heads = block.attend(query, key, value)  # [batch, time, heads, head_dim]
    # It starts at zero, so training starts from plain attention.
    mixing = block.weight("head_mixing", (block.config.heads, block.config.heads), init=0.0)
    heads = heads + strength * jnp.einsum("bthd,hg->btgd", heads, mixing)
    return merge_heads(block, heads)
