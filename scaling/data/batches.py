"""The data loader. A row is one sequence of tokens, and a training row is a pure function of the seed and its index."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np

from scaling.config import UNSCORED
from scaling.data.store import Shard, TokenStore
from scaling.errors import InputError

_ROUNDS = 8


def _scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def shuffled(indices: np.ndarray, size: int, key: str) -> np.ndarray:
    """Where a random permutation of `range(size)` sends these indices, at a cost that does not grow with `size`.

    It is a Feistel network over the next power of two, with cycle walking for values outside the range. It is written
    here because stored runs depend on its exact order, which no library promises to keep.
    """
    round_keys = np.frombuffer(hashlib.blake2b(key.encode(), digest_size=8 * _ROUNDS).digest(), "<u8")
    bits = max(2, (size - 1).bit_length())
    result, todo = indices.astype(np.uint64), np.arange(len(indices))
    while len(todo):
        x, low = result[todo], bits // 2
        for round_key in round_keys:
            left, right = x >> low, x & ((1 << low) - 1)
            low = bits - low
            x = (right << low) | ((left ^ _scramble(right + round_key)) & ((1 << low) - 1))
        result[todo] = x
        todo = todo[x >= size]
    return result.astype(np.int64)


def interleave(numbers: np.ndarray, shares: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Mixes the pools evenly in these proportions. Returns each row's pool, and the row's index within that pool."""
    weights = [max(1, round(share * 2**24)) for share in shares]
    pools, ranks = np.zeros_like(numbers), numbers.copy()
    for pool, weight in enumerate(weights[:-1]):
        before, after = (ranks * weight) // sum(weights[pool:]), ((ranks + 1) * weight) // sum(weights[pool:])
        undecided = pools == pool
        ranks = np.where(undecided, np.where(after > before, before, ranks - before), ranks)
        pools += undecided & (after == before)
    return pools, ranks


class TrainingRows:
    """Splits each pool of the store into rows of `context` targets, and reshuffles those rows in each epoch."""

    _BLOCK = 4096  # rows whose locations are computed together

    def __init__(
        self,
        store: TokenStore,
        shares: Sequence[float] | None,
        context: int,
        seed: int,
        unique_tokens: int | None = None,
    ) -> None:
        self._store, self._shares, self._context, self._seed = store, shares or [1.0], context, seed
        self._unique_tokens = unique_tokens
        self._starts = [np.cumsum([0] + [(shard.tokens - 1) // context for shard in pool]) for pool in store.train]
        self.pool_rows = [int(starts[-1]) for starts in self._starts]
        if not all(self.pool_rows):
            raise InputError(f"a source has {min(store.train_tokens)} tokens, too few for a context of {context}")
        self._locate_block = functools.lru_cache(16)(
            lambda block: self.locate(block * self._BLOCK + np.arange(self._BLOCK)).tolist()
        )

    def locate(self, numbers: np.ndarray) -> np.ndarray:
        """For each row, returns its pool, its shard, and its index within the shard."""
        pools, ranks = interleave(numbers, self._shares)
        places = np.empty((len(numbers), 3), np.int64)
        for pool, (size, starts) in enumerate(zip(self.pool_rows, self._starts, strict=True)):
            used = size
            if self._unique_tokens:
                used = min(size, max(1, round(self._unique_tokens * self._shares[pool] / self._context)))
            for epoch in np.unique(ranks[pools == pool] // used):
                chosen = (pools == pool) & (ranks // used == epoch)
                rows = ranks[chosen] % used
                if epoch:
                    rows = shuffled(rows, used, f"{self._seed}/{pool}/{epoch}")
                # A `unique_tokens` subset is a prefix of the first epoch's order, so the subsets are nested.
                if not epoch or used < size:
                    rows = shuffled(rows, size, f"{self._seed}/{pool}/0")
                shards = np.searchsorted(starts, rows, side="right") - 1
                places[chosen] = np.stack([np.full_like(rows, pool), shards, rows - starts[shards]], 1)
        return places

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """Inputs and targets, as [rows, 2, context]. Step s of a run reads the rows from s × batch onward."""
        found = (self._locate_block(number // self._BLOCK)[number % self._BLOCK] for number in numbers.tolist())
        places = [(self._store.train[pool][shard], row * self._context) for pool, shard, row in found]
        tokens = self._store.read(places, self._context + 1)
        return np.stack([tokens[:, :-1], tokens[:, 1:]], 1)


class ValidationRows:
    """Consecutive windows, in which each token of the text is a target once. Separators are not scored."""

    def __init__(self, store: TokenStore, shards: Sequence[Shard], context: int) -> None:
        self._store, self._shards, self._context = store, shards, context
        self._starts = np.cumsum([0] + [-(-(shard.tokens - 1) // context) for shard in shards])
        self.rows = int(self._starts[-1])

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """Like `TrainingRows.read`. Indices past the end give padding rows, which are not scored."""
        tokens = np.full((len(numbers), self._context + 1), self._store.separator, np.int32)
        real = numbers[numbers < self.rows]
        shards = np.searchsorted(self._starts, real, "right") - 1
        starts = ((real - self._starts[shards]) * self._context).tolist()
        places = [(self._shards[shard], start) for shard, start in zip(shards, starts, strict=True)]
        tokens[numbers < self.rows] = self._store.read(places, self._context + 1)
        return np.stack([tokens[:, :-1], np.where(tokens == self._store.separator, UNSCORED, tokens)[:, 1:]], 1)
