"""The output head and its cross-entropy, a chunk of tokens at a time, so that all the logits never exist at once."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from scaling.config import UNSCORED
from scaling.devices.backend import Backend
from scaling.devices.chips import loss_rows
from scaling.devices.mesh import constrain, ways

Hidden = Float[Array, "batch time width"]
Head = Float[Array, "vocab width"]
Targets = Int[Array, "batch time"]
Metrics = dict[str, Float[Array, ""]]
TokenTerms = Callable[
    [Float[Array, " vocab"], Int[Array, ""]], tuple[Float[Array, ""], Metrics]
]  # of logits and target


def _into_chunks(x: Array, most_rows: int, fill: int) -> Array:
    """[batch, time, ...] to [chunk, shard, row, ...]. Each device's tokens stay on it."""
    shards = math.gcd(ways("batch"), x.shape[0])
    x = x.reshape(shards, -1, *x.shape[2:])
    least = -(-x.shape[1] // most_rows)
    chunks = next((n for n in range(least, 2 * least) if x.shape[1] % n == 0), least)
    padding = [(0, 0), (0, -x.shape[1] % chunks)] + [(0, 0)] * (x.ndim - 2)
    x = jnp.pad(x, padding, constant_values=fill).reshape(shards, chunks, -1, *x.shape[2:])
    return constrain(x.swapaxes(0, 1), None, "batch", *[None] * (x.ndim - 2))


def _from_chunks(x: Array, shape: tuple[int, ...]) -> Array:
    shards = x.shape[1]
    return x.swapaxes(0, 1).reshape(shards, -1, *shape[2:])[:, : shape[0] * shape[1] // shards].reshape(shape)


@jax.vmap
@jax.vmap
def _put_in_rows(row: Array, index: Array, value: Array) -> Array:
    """Unlike `put_along_axis`, this shows the compiler that no device needs another's indices."""
    return row.at[index].set(value, mode="promise_in_bounds", unique_indices=True)


def _scan_chunks(
    hidden: Hidden, head: Head, targets: Targets, backend: Backend, terms: TokenTerms | None, with_gradients: bool
) -> tuple[Float[Array, "batch time"], tuple[Float[Array, ""], Metrics], tuple[Hidden, Head] | None]:
    """Each token's loss; the sums of all that is minimized and of what is logged; and the gradients."""
    vocab = head.shape[0]
    # The padding lives only here, so no parameter count, checkpoint or sampler ever meets it.
    multiple = math.lcm(ways("vocab"), 1 if backend.platform == "cpu" else 128)
    padded = constrain(jnp.pad(head.astype(hidden.dtype), [(0, -vocab % multiple), (0, 0)]), "vocab", None)
    classes = jnp.arange(padded.shape[0])

    def chunk(head_gradient: Array | None, inputs: tuple[Array, Array]) -> tuple[Array | None, tuple]:
        states, wanted = inputs
        logits = constrain(jnp.einsum("srw,vw->srv", states, padded), "batch", None, "vocab")
        scored, index = wanted != UNSCORED, jnp.maximum(wanted, 0)[..., None]
        right = jnp.take_along_axis(logits, index, -1, mode="promise_in_bounds").astype(jnp.float32)
        logits = logits.astype(jnp.float32)
        if len(classes) > vocab:
            logits = jnp.where(classes < vocab, logits, -jnp.inf)
        top = logits.max(-1, keepdims=True)
        weights = jnp.exp(logits - top)
        total = weights.sum(-1, keepdims=True)
        losses = jnp.where(scored, (jnp.log(total) + top - right)[..., 0], 0)
        added: tuple[Array, Metrics] = jnp.zeros(wanted.shape), {}
        if terms:
            of_token = jax.value_and_grad(lambda logits, target: terms(logits[:vocab], target), has_aux=True)
            added, terms_gradient = jax.vmap(jax.vmap(of_token))(logits, index[..., 0])
        added = jax.tree.map(lambda x: jnp.where(scored, x, 0), added)
        if head_gradient is None:
            return None, (losses, added, None)
        # The logits' gradient is `slope * scale`. Scaling the thin side of each product saves a pass over the logits.
        scale, dtype = scored[..., None] / total, states.dtype
        at_target = (jnp.exp(right - top) - total).astype(dtype)
        slope = _put_in_rows(weights.astype(dtype), index, at_target)
        if terms:
            slope += (terms_gradient * total).astype(dtype)
        scaled = (states * scale).astype(dtype)
        head_gradient += jnp.einsum("srv,srw->svw", slope, scaled, preferred_element_type=jnp.float32)
        return head_gradient, (losses, added, (jnp.einsum("srv,vw->srw", slope, padded) * scale).astype(dtype))

    rows = loss_rows(vocab, backend.platform)
    chunks = _into_chunks(hidden, rows, 0), _into_chunks(targets, rows, UNSCORED)
    # Each shard sums its own part of the head's gradient, so the devices meet once and not at every chunk.
    start = constrain(jnp.zeros((chunks[0].shape[1], *padded.shape)), "batch", "vocab", None)
    head_gradient, (losses, added, hidden_gradient) = jax.lax.scan(chunk, start if with_gradients else None, chunks)
    losses, (total, metrics) = _from_chunks(losses, targets.shape), jax.tree.map(jnp.sum, added)
    sums = losses.sum() + total, {"loss": losses.sum(), **metrics}
    if head_gradient is None:
        return losses, sums, None
    return losses, sums, (_from_chunks(hidden_gradient, hidden.shape), head_gradient.sum(0)[:vocab].astype(head.dtype))


def token_losses(hidden: Hidden, head: Head, targets: Targets, backend: Backend) -> Float[Array, "batch time"]:
    """Each target's negative log-probability in float32, and 0 where it is UNSCORED."""
    return _scan_chunks(hidden, head, targets, backend, None, with_gradients=False)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def loss_with_terms(
    hidden: Hidden, head: Head, targets: Targets, backend: Backend, terms: TokenTerms | None
) -> tuple[Float[Array, ""], Metrics]:
    """The sum of `token_losses` and `terms`, and the sums to log, which have no gradient.

    The gradient is made in the same pass, so no logit is kept or computed twice.
    """
    return _scan_chunks(hidden, head, targets, backend, terms, with_gradients=False)[1]


def _backward(backend: Backend, terms: TokenTerms | None, gradients: tuple[Hidden, Head], scales: tuple) -> tuple:
    return *((gradient * scales[0]).astype(gradient.dtype) for gradient in gradients), None


loss_with_terms.defvjp(lambda *arguments: _scan_chunks(*arguments, with_gradients=True)[1:], _backward)  # type: ignore[misc]


def summed_loss(hidden: Hidden, head: Head, targets: Targets, backend: Backend) -> Float[Array, ""]:
    return loss_with_terms(hidden, head, targets, backend, None)[0]
