"""Rows that hold several sequences side by side, and dropout that does not depend on where a sequence lies."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32


def _scramble(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


class Dropout(NamedTuple):
    """Each token brings its own seed, so the masks are the same however the batch is packed, split or sharded."""

    rate: float | Float[Array, ""]
    seeds: UInt32[Array, "batch time"]

    def at(self, site: int | Int[Array, ""]) -> Dropout:
        return self._replace(seeds=_scramble(self.seeds + jnp.uint32(site)))

    def scale(self, x: Array, draws: UInt32[Array, "*shape"]) -> Array:
        """`draws` has a number for each entry of `x`: its token's seed, plus an offset of the entry's own."""
        kept = (_scramble(draws) >> 8).astype(jnp.float32) >= self.rate * 2**24
        return jnp.where(kept, x / (1 - self.rate), 0).astype(x.dtype)


def drop(x: Float[Array, "batch time features"], dropout: Dropout | None, site: int) -> Array:
    if dropout is None:
        return x
    return dropout.scale(x, dropout.at(site).seeds[..., None] + jnp.arange(x.shape[-1], dtype=jnp.uint32))


class Packing(NamedTuple):
    positions: Int[Array, "batch time"]  # from 0 in each sequence, so also how far back a token sees
    dropout: Dropout | None = None


def one_sequence_per_row(
    forward: Callable[[Array, Packing], Array],
    tokens: Int[Array, "batch time"],
    packing: Packing,
    most: int,
    context: int,
) -> Array:
    """`forward(tokens, packing)` for a model that would let a row's sequences, `most` at most, see each other."""
    batch, time = tokens.shape
    numbers = jnp.minimum(jnp.cumsum(packing.positions == 0, 1), most) - 1  # of each token's sequence
    starts = (numbers[:, None] < jnp.arange(most)[:, None]).sum(2, keepdims=True)
    places = jnp.minimum(starts + jnp.arange(min(time, context)), time - 1)

    def spread(x: Array) -> Array:
        return jnp.take_along_axis(x[:, None], places, 2).reshape(batch * most, -1)

    dropout = packing.dropout and packing.dropout._replace(seeds=spread(packing.dropout.seeds))
    states = forward(spread(tokens), Packing(jnp.arange(places.shape[2])[None], dropout))
    return states.reshape(*places.shape, -1)[jnp.arange(batch)[:, None], numbers, packing.positions]
