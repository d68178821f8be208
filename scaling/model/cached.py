"""The same decoder as inference runs it: a layer at a time, with a cache of what earlier tokens left behind.

One block is compiled for all layers, and no weight is sliced out of its stack at each token. No other token needs the
last block's MLP, so that is left to `logits`, which runs only where a token is scored.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from scaling import plugins
from scaling.devices.backend import Backend
from scaling.devices.mesh import constrain
from scaling.model import decoder
from scaling.model.layers import Block, Declare, Heads, Layer, Params, Positions, Stream
from scaling.model.stack import Model

Cache = list[Float[Array, "batch heads slots features"]]  # of one layer; in softmax attention, its keys and values


class Past(NamedTuple):
    """What new tokens attend to. The mask alone says which tokens form a sequence, so a row may hold a whole tree."""

    cache: Cache
    visible: Bool[Array, "batch time slots+time"]  # the cache, then the new tokens; a sequence's are in its order


def _times_transposed(x: Float[Array, "rows inputs"], weight: Array, dtype: jnp.dtype, backend: Backend) -> Array:
    if backend.platform == "cpu" and len(x) == 1:
        # For a single row XLA takes a kernel that is four times slower than that for two.
        return _times_transposed(jnp.tile(x, (2, 1)), weight, dtype, backend)[:1]
    if backend.platform == "cpu" and len(x) <= 32:
        # XLA repacks a product's right side. With few rows it is up to twice as fast to stream the weights on the left.
        return jax.lax.optimization_barrier(jnp.einsum("oi,ri->or", weight, x, preferred_element_type=dtype)).T
    return jnp.einsum("ri,oi->ro", x, weight, preferred_element_type=dtype)


def _mix(weights: Array, values: Array) -> Array:
    """In float32. With one query, as in decoding, a fused sum is faster than a batch of tiny matrix products."""
    if weights.shape[-2] == 1:
        return (weights.mT.astype(jnp.float32) * values).sum(-2, keepdims=True)
    return jnp.matmul(weights, values, preferred_element_type=jnp.float32)


def _reader(params: Params, prefix: str = "") -> Declare:
    """Gives each weight in its declared shape. XLA cancels this transpose against the one in a product."""
    return lambda name, parameter, _: params[prefix + name].mT if parameter.group == "matrix" else params[prefix + name]


class _CachedBlock(Block):
    def __init__(self, model: Model, params: Params, index: Any = 0, positions: Any = None, past: Any = None) -> None:
        super().__init__(model.config, model.backend, _reader(params, "blocks."), index, positions)
        self._past: Past = past
        self.added: Cache = []

    def _multiplier(self, rows: Array, axis: str | None, outputs: int) -> Callable[[Array], Array]:
        return lambda weight: _times_transposed(rows, weight.T, rows.dtype, self.backend)

    def _extend(self, x: Heads) -> tuple[Array, Array]:
        """The cached tokens and the new ones, heads first. Without a cache, as in `cache_shapes`, both are the new."""
        self.added.append(new := x.swapaxes(1, 2))
        return self._past.cache[len(self.added) - 1] if self._past.cache else new, new

    def _distance(self) -> Int[Array, "batch time slots+time"]:
        distance = jax.lax.cumsum(self._past.visible.astype(jnp.int32), 2, reverse=True) - 1
        return jnp.where(self._past.visible & (True if self._window is None else distance < self._window), distance, -1)

    def history(self, *arrays: Array) -> tuple[list[Array], Array]:
        joined = (jnp.concatenate(self._extend(x.reshape(*x.shape[:2], 1, -1)), 2) for x in arrays)
        return [y.reshape(len(x), -1, *x.shape[2:]) for x, y in zip(arrays, joined, strict=True)], self._distance()

    def attend(self, query: Heads, key: Heads, value: Heads) -> Heads:
        (batch, time, heads, head_dim), kv_heads, dtype = query.shape, key.shape[2], self.backend.dtype
        keys, values = self._extend(key.astype(dtype)), self._extend(value.astype(dtype))
        visible = self._past.visible if self._window is None else self._distance() >= 0
        # The heads that share keys are more rows of one product, so the cache is read once and never copied.
        query = (query.astype(dtype) * head_dim**-0.5).swapaxes(1, 2).reshape(batch, kv_heads, -1, head_dim)
        masks = jnp.split(jnp.tile(visible, (1, heads // kv_heads, 1))[:, None], [keys[0].shape[2]], -1)
        scores = [
            jnp.where(mask, jnp.einsum("bhqd,bhkd->bhqk", query, part, preferred_element_type=jnp.float32), -jnp.inf)
            for mask, part in zip(masks, keys, strict=True)
        ]
        # One softmax over both parts, without joining them, and normalized after the values are mixed.
        top = jnp.maximum(*(part.max(-1, keepdims=True) for part in scores))
        old, new = (jnp.exp(part - top) for part in scores)
        mixed = _mix(old.astype(dtype), values[0]) + _mix(new.astype(dtype), values[1])
        mixed /= old.sum(-1, keepdims=True) + new.sum(-1, keepdims=True)
        return mixed.astype(dtype).reshape(batch, heads, time, -1).swapaxes(1, 2)


def _defers_last_mlp(model: Model) -> bool:
    """A plug-in's MLP may need its token's position or history, and its block may be any function."""
    return model.is_cached and all(part.kind == "attention" for part in plugins.used(model.config.parts))


def layer_params(model: Model, params: Params, index: Int[Array, ""]) -> Params:
    """One block's parameters, with each matrix stored as [outputs, inputs]."""
    layer = {}
    for name, x in model.for_compute(params).items():
        if (parameter := model.parameters[name]).is_stacked:
            x = constrain(x[index], *parameter.axes[1:])
            layer[name] = x.mT if parameter.group == "matrix" else x
    return layer


def embed(model: Model, params: Params, tokens: Int[Array, "batch time"], positions: Positions) -> Stream:
    x = decoder.embed(Layer(model.config, model.backend, _reader(params)), tokens, positions)
    return constrain(x.astype(model.backend.dtype), "batch", None, None)


def run_block(
    model: Model, layer: Params, index: Int[Array, ""], x: Stream, positions: Positions, past: Past, *, is_last: bool
) -> tuple[Stream, Cache]:
    """Also gives the new tokens' entries of the cache. Which of them to keep, and where, is up to the caller."""
    block = _CachedBlock(model, layer, index, positions, past)
    x = decoder.residual(block, "attention", x) if is_last and _defers_last_mlp(model) else block(x)
    added = block.added or [x[:, None, :, :1]]  # a cache is never empty, since its shape says how many slots it has
    return constrain(x, "batch", None, None), [constrain(new, "batch", "heads", None, None) for new in added]


def cache_shapes(model: Model, layer: Params) -> list[jax.ShapeDtypeStruct]:
    """Of one layer's cache, with one row and one slot."""

    def one_token(layer: Params) -> Cache:
        x, past = jnp.zeros((1, 1, model.config.width), model.backend.dtype), Past([], jnp.ones((1, 1, 2), bool))
        return run_block(model, layer, jnp.int32(0), x, jnp.zeros((1, 1), int), past, is_last=True)[1]

    return jax.eval_shape(one_token, layer)


def logits(model: Model, params: Params, x: Float[Array, "rows width"]) -> Float[Array, "rows vocab"]:
    """In float32, from the last `run_block`, whose parameters `params` holds too; or else from `Model.hidden`."""
    if _defers_last_mlp(model):
        x = decoder.residual(_CachedBlock(model, params), "mlp", x[:, None])[:, 0]
    if model.is_cached:
        x = decoder.final_norm(Layer(model.config, model.backend, _reader(params)), x)
    found = _times_transposed(x, model.head(params).astype(x.dtype), jnp.dtype("float32"), model.backend)
    return constrain(found, "batch", "vocab")
