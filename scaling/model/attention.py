"""Causal attention, through the fastest kernel that each back end has, and rotary positions."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from scaling.devices.backend import Backend
from scaling.devices.mesh import per_shard
from scaling.model.packing import Packing

Queries = Float[Array, "batch time heads head_dim"]
Keys = Float[Array, "batch time kv_heads head_dim"]
# A layer's keys and values.
Cache = tuple[Float[Array, "batch kv_heads slots head_dim"], Float[Array, "batch kv_heads slots head_dim"]]


class Past(NamedTuple):
    """What new tokens attend to. The mask alone says which tokens form a sequence, so a row may hold a whole tree."""

    cache: Cache
    visible: Bool[Array, "batch time slots+time"]  # the cache, then the new tokens; a sequence's are in its order


def rotate(x: Queries, positions: Int[Array, "#batch time"], base: float) -> Queries:
    """Turns feature i with feature i + head_dim / 2, as `transformers` does."""
    half = x.shape[-1] // 2
    angles = positions[:, :, None, None] * (base ** -(np.arange(half) / half)).astype(np.float32)
    # Without the barrier XLA computes the sines again for each sequence and head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def causal_attention(
    query: Queries, key: Keys, value: Keys, backend: Backend, window: int | None, packing: Packing | None = None
) -> Queries:
    """Each position attends to itself and those before it: at most `window` positions, if that is given."""
    _, time, _, head_dim = query.shape
    kernel: Callable[..., Queries]
    if packing:
        # No fused kernel has this dropout. Long rows' weights are computed again, since they would fill the memory.
        kernel = functools.partial(xla_attention, window=window, packing=packing)
        return (jax.checkpoint(kernel) if time > 256 else kernel)(query, key, value)
    if backend.platform == "tpu" and time % 128 == 0:
        kernel = splash_attention
    elif (
        backend.platform == "gpu"
        and query.dtype == jnp.bfloat16
        and head_dim % 8 == 0
        and head_dim <= 128
        and time % 2 == 0
    ):
        kernel = cudnn_attention
    else:
        kernel = xla_attention
    return per_shard(functools.partial(kernel, window=window), ["batch", None, "heads", None], query, key, value)


def _mix(weights: Array, values: Array) -> Array:
    """In float32. With one query, as in decoding, a fused sum is faster than a batch of tiny matrix products."""
    if weights.shape[-2] == 1:
        return (weights.mT.astype(jnp.float32) * values).sum(-2, keepdims=True)
    return jnp.matmul(weights, values, preferred_element_type=jnp.float32)


def cached_attention(query: Queries, new: Cache, past: Past, window: Int[Array, ""] | None) -> Queries:
    batch, time, heads, head_dim = query.shape
    (_, kv_heads, slots, _), visible = past.cache[0].shape, past.visible
    if window is not None:
        visible &= jax.lax.cumsum(visible.astype(jnp.int32), 2, reverse=True) <= window
    # The heads that share keys are more rows of one product, so the cache is read once and never copied.
    query = (query * head_dim**-0.5).swapaxes(1, 2).reshape(batch, kv_heads, -1, head_dim)
    masks = jnp.split(jnp.tile(visible, (1, heads // kv_heads, 1))[:, None], [slots], -1)
    scores = [
        jnp.where(mask, jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32), -jnp.inf)
        for mask, key in zip(masks, (past.cache[0], new[0]), strict=True)
    ]
    # One softmax over both parts, without joining them, and normalized after the values are mixed.
    top = jnp.maximum(*(part.max(-1, keepdims=True) for part in scores))
    old, added = (jnp.exp(part - top) for part in scores)
    mixed = _mix(old.astype(query.dtype), past.cache[1]) + _mix(added.astype(query.dtype), new[1])
    mixed /= old.sum(-1, keepdims=True) + added.sum(-1, keepdims=True)
    return mixed.astype(query.dtype).reshape(batch, heads, time, head_dim).swapaxes(1, 2)


def cudnn_attention(query: Queries, key: Keys, value: Keys, window: int | None) -> Queries:
    band = None if window is None else (window - 1, 0)
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=True, local_window_size=band, implementation="cudnn"
    )


def splash_attention(query: Queries, key: Keys, value: Keys, window: int | None, interpret: bool = False) -> Queries:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, time, heads, head_dim = query.shape
    mask = splash.CausalMask((time, time)) if window is None else splash.LocalMask((time, time), (window - 1, 0), 0)
    block = next(size for size in (512, 256, 128) if time % size == 0)
    blocks = splash.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=blocks, interpret=interpret
    )
    heads_first = (x.swapaxes(1, 2) for x in (query * head_dim**-0.5, key, value))
    return jax.vmap(kernel)(*heads_first).swapaxes(1, 2)


def xla_attention(
    query: Queries, key: Keys, value: Keys, window: int | None, packing: Packing | None = None
) -> Queries:
    """Takes the queries in a few blocks, each with only the keys that it can see, which skips most masked pairs."""
    _, time, heads, head_dim = query.shape
    key, value = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (key, value))
    query, key, value = (x.swapaxes(1, 2) for x in (query * head_dim**-0.5, key, value))
    block, mixed = max(128, time // 4), []
    for start in range(0, time, block):
        end, first = min(time, start + block), max(0, start + 1 - (window or time))
        scores = jnp.einsum(
            "bhqd,bhkd->bhqk", query[:, :, start:end], key[:, :, first:end], preferred_element_type=jnp.float32
        )
        distance = jnp.arange(start, end)[:, None] - jnp.arange(first, end)
        visible = (distance >= 0) & (distance < (window or time))
        if packing:
            visible &= distance <= packing.positions[:, None, start:end, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        if packing and packing.dropout:
            offsets = (distance * heads + jnp.arange(heads)[:, None, None]).astype(jnp.uint32)
            weights = packing.dropout.scale(weights, packing.dropout.seeds[:, None, start:end, None] + offsets)
        mixed.append(weights.astype(value.dtype) @ value[:, :, first:end])
    return jnp.concatenate(mixed, 2).swapaxes(1, 2)
