"""The memory of the loss and its gradients at a vocabulary of 50,000, beside Optax's on all the logits at once.

The figures are the compiler's for working memory, on 8 sequences of 1,024 tokens at GPT-2's width.
"""

from collections.abc import Callable

import jax
import optax

from benchmarks import timing
from scaling.devices.backend import choose_backend
from scaling.model.loss import summed_loss


def plain(hidden: jax.Array, head: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ head.T, targets).sum()


def ours(hidden: jax.Array, head: jax.Array, targets: jax.Array) -> jax.Array:
    return summed_loss(hidden, head, targets, choose_backend("float32"))


def peak_megabytes(loss: Callable) -> float:
    """Its gradients and its working memory."""
    shapes = ((8, 1024, 768), "float32"), ((50_000, 768), "float32"), ((8, 1024), "int32")
    lowered = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*(jax.ShapeDtypeStruct(*each) for each in shapes))
    memory = lowered.compile().memory_analysis()
    return (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6


if __name__ == "__main__":
    timing.parser(__doc__).parse_args()
    timing.show("the loss", {"scaling": [peak_megabytes(ours)], "plain": [peak_megabytes(plain)]}, "MB")
