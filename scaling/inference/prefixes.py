"""Runs many sequences so that each distinct prefix is computed once, with no padding between them.

Sorted sequences spell out their prefix tree in depth-first order. That stream of nodes is cut into chunks of one size.
Whatever a chunk needs from earlier ones lies on the path to its first node, so the cache holds just that path.
"""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from scaling.inference.runner import NOWHERE, Runner, bucket
from scaling.model import Model, Params
from scaling.model.cached import Cache

_CPU_CHUNK, _ACCELERATOR_CHUNK = 256, 512  # tokens of one lane
_ACCELERATOR_LANES = 16
_LEAST_SLOTS = 64


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


def _ancestors(
    model: Model, depths: Int[Array, "lanes time"], *, slots: int
) -> tuple[Bool[Array, "lanes time slots+time"], Int[Array, "lanes time"]]:
    """What each node sees, and the slots of the nodes on the path to the last one."""
    order = jnp.arange(depths.shape[1])
    # A node's subtree ends at the next node that is no deeper.
    closes = (order[:, None] > order) & (depths[:, :, None] <= depths[:, None, :])
    ends = jnp.where(closes, order[:, None], len(order)).min(1, keepdims=True)
    in_chunk = (order[:, None] >= order) & (order[:, None] < ends)
    cached = jnp.arange(slots) < jnp.where(order[:, None] >= order, depths[:, None, :], slots).min(2, keepdims=True)
    return jnp.concatenate([cached, in_chunk], 2), jnp.where(in_chunk[:, -1], depths, NOWHERE)


class PrefixTree:
    """The stream is split into lanes, which are the rows of a batch. Each lane starts again from the root."""

    def __init__(self, runner: Runner, sequences: Sequence[np.ndarray]) -> None:
        self._runner = runner
        order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
        ordered = [sequences[index] for index in order]
        shared = np.array([0, *map(shared_length, ordered, ordered[1:], strict=False)])
        fresh = np.array([len(sequence) for sequence in ordered]) - shared
        longest, total = max(map(len, sequences)), int(fresh.sum())
        self.chunk = _CPU_CHUNK if runner.on_cpu else _ACCELERATOR_CHUNK
        # A lane pays for its copy of the shared prefix only if it is a good deal longer.
        wanted = bucket(total // (runner.shards * 4 * max(longest, self.chunk)))
        self.lanes = runner.most_rows(longest + self.chunk, 1 if runner.on_cpu else min(wanted, _ACCELERATOR_LANES))
        lanes = np.minimum((np.cumsum(fresh) - fresh) * self.lanes // total, self.lanes - 1)
        shared[1:][np.diff(lanes) > 0] = 0
        width = int(np.bincount(lanes, [len(sequence) for sequence in ordered] - shared).max())
        self.chunk = min(self.chunk, bucket(width, 16))
        # The padding at a lane's end is a row of roots, which nothing sees.
        self._tokens, self._depths = np.zeros((2, self.lanes, -(-width // self.chunk) * self.chunk), np.int32)
        self._width, filled, path = width, [0] * self.lanes, np.zeros(0, np.int64)
        self.nodes = [path] * len(sequences)  # each token's place among the outputs: chunk, then lane, then time
        for index, sequence, start, lane in zip(order, ordered, shared, lanes, strict=True):
            places = filled[lane] + np.arange(len(sequence) - start)
            self._tokens[lane, places], self._depths[lane, places] = sequence[start:], np.arange(start, len(sequence))
            filled[lane] += len(places)
            numbers = (places // self.chunk * self.lanes + lane) * self.chunk + places % self.chunk
            self.nodes[index] = path = np.concatenate([path[:start], numbers])

    @property
    def chunks(self) -> int:
        return self._tokens.shape[1] // self.chunk

    def run(self) -> Iterator[tuple[Float[Array, "lanes chunk width"], list[Cache]]]:
        """`Runner.forward` of each chunk."""
        runner, chunk, lanes = self._runner, self.chunk, np.arange(self.lanes)
        cache = runner.empty_cache(self.lanes, slots := _LEAST_SLOTS)
        for start in range(0, self._width, chunk):
            left = self._width - start
            # On a CPU, the padding of the last chunk would cost more than compiling a smaller one.
            size = min(chunk, bucket(left, 16), -(-left // 64) * 64) if runner.on_cpu and not runner.is_tiny else chunk
            tokens, depths = self._tokens[:, start : start + size], self._depths[:, start : start + size]
            visible, on_path = runner.compiled(_ancestors, static_argnames="slots")(depths, slots=slots)
            states, new = runner.forward(cache, tokens, depths, visible)
            if start + chunk < self._width:
                slots = bucket(int(self._depths[:, start + chunk].max()), _LEAST_SLOTS)
                cache = runner.store(runner.resize(cache, lanes, slots), new, on_path)
            if size < chunk:
                states, new = jnp.pad(states, [(0, 0), (0, chunk - size), (0, 0)]), runner.resize(new, lanes, chunk)
            yield states, new


def _whole(model: Model, params: Params, tokens: Int[Array, "lanes time"]) -> Float[Array, "lanes time width"]:
    return model.hidden(params, jnp.asarray(tokens))


class WholeSequences:
    """In place of `PrefixTree`, for a model with no cached form: each sequence has a row, and runs as in training."""

    def __init__(self, runner: Runner, sequences: Sequence[np.ndarray]) -> None:
        self._runner, rows = runner, dict[bytes, int]()
        numbers = [rows.setdefault(sequence.tobytes(), len(rows)) for sequence in sequences]
        self.chunk = min(runner.config.context, bucket(max(map(len, sequences)), 16))
        most = runner.shards * max(1, (_CPU_CHUNK if runner.on_cpu else _ACCELERATOR_CHUNK) * 4 // self.chunk)
        self.lanes = runner.padded_rows(min(len(rows), most))
        self.chunks = -(-len(rows) // self.lanes)
        self._tokens = np.zeros((self.chunks * self.lanes, self.chunk), np.int32)
        for row, sequence in zip(numbers, sequences, strict=True):
            self._tokens[row, : len(sequence)] = sequence
        self.nodes = [row * self.chunk + np.arange(len(each)) for row, each in zip(numbers, sequences, strict=True)]

    def run(self) -> Iterator[tuple[Float[Array, "lanes chunk width"], list[Cache]]]:
        for tokens in np.split(self._tokens, self.chunks):
            yield self._runner.compiled(_whole)(self._runner.params, tokens), []


def arrange(runner: Runner, sequences: Sequence[np.ndarray]) -> PrefixTree | WholeSequences:
    return (PrefixTree if runner.model.is_cached else WholeSequences)(runner, sequences)
