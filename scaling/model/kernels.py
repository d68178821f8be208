"""Causal attention, through the fastest kernel that each back end has."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from scaling.devices.backend import Backend
from scaling.devices.mesh import per_shard
from scaling.model.packing import Packing

Queries = Float[Array, "batch time heads head_dim"]
Keys = Float[Array, "batch time kv_heads head_dim"]


def causal_attention(
    query: Queries, key: Keys, value: Keys, backend: Backend, window: int | None, packing: Packing | None = None
) -> Queries:
    """Each position attends to itself and those before it: at most `window` positions, if that is given."""
    _, time, _, head_dim = query.shape
    kernel: Callable[..., Queries]
    is_usual = value.shape == key.shape  # as the fused kernels need
    if packing:
        # No fused kernel has this dropout. Long rows' weights are computed again, since they would fill the memory.
        kernel = functools.partial(xla_attention, window=window, packing=packing)
        return (jax.checkpoint(kernel) if time > 256 else kernel)(query, key, value)
    if backend.platform == "tpu" and is_usual and time % 128 == 0:
        kernel = splash_attention
    elif (
        backend.platform == "gpu"
        and is_usual
        and query.dtype == jnp.bfloat16
        and head_dim % 8 == 0
        and head_dim <= 128
        and time % 2 == 0
    ):
        kernel = cudnn_attention
    else:
        kernel = xla_attention
    return per_shard(functools.partial(kernel, window=window), ["batch", None, "heads", None], query, key, value)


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
