"""A law with a column of its own: running P streams through the same weights acts like more parameters.

The form is that of Chen et al. (2025), "Parallel Scaling Law for Language Models". The MLP makes runs to fit:

scaling sweep parallel.yaml --plugin parallel.py --out DIR
scaling fit TABLE --plugin parallel.py --law parallel    # any table with num_params, parallel_size and loss
"""

import jax
import numpy as np

from scaling import plugins
from scaling.model import Block, normal, swiglu


# The arguments before the * are columns, and those after it are coefficients.
@plugins.law
def parallel(num_params, parallel_size, *, E, A, alpha, k):
    return E + A / (num_params * (1 + k * np.log(parallel_size))) ** alpha


@plugins.mlp(cached=True)
def parallel_streams(block: Block, x: jax.Array, *, streams: int = 1) -> jax.Array:
    """The mean of one MLP over several rescaled copies of its input."""
    gains = 1 + block.weight("stream_gains", (streams, x.shape[-1]), init=normal(0.5))
    return swiglu(block, x[:, :, None] * gains).mean(2)
