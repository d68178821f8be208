"""The token store: shards of tokens, and a manifest that binds them to their tokenizer and their sources."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from scaling import storage
from scaling.data.tokenizer import Tokenizer, load_tokenizer
from scaling.errors import InputError
from scaling.settings import digest_of

VERSION = 1
MANIFEST = "store.json"
MAPPED_BYTES = 16e9
_MAPPED_SHARDS = 400  # each map holds a file descriptor


def token_dtype(vocab: int) -> str:
    return "<u2" if vocab <= 2**16 else "<u4"


@dataclass(frozen=True)
class Shard:
    """Whole documents, each after a separator, as one flat array."""

    file: str
    tokens: int
    documents: int
    text_bytes: int
    sha256: str


@dataclass(frozen=True)
class TokenStore:
    folder: str
    vocab: int
    separator: int
    tokenizer_sha256: str
    train: list[list[Shard]]  # a pool for each weighted source, or one for all
    validation: dict[str, list[Shard]]
    inputs: dict[str, dict[str, str]]  # the stamp and sha256 of each file that was read
    sources: dict[str, dict[str, int]] = field(default_factory=dict)  # the `tokens` and `text_bytes` of each

    @staticmethod
    def exists(folder: str) -> bool:
        return storage.exists(storage.join(folder, MANIFEST))

    @classmethod
    def open(cls, folder: str) -> "TokenStore":
        record = storage.read_versioned(storage.join(folder, MANIFEST), VERSION)
        del record["version"]
        record["train"] = [[Shard(**shard) for shard in pool] for pool in record["train"]]
        record["validation"] = {name: [Shard(**s) for s in shards] for name, shards in record["validation"].items()}
        return cls(folder, **record)

    def _record(self, *without: str) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key not in ("folder", *without)}

    def commit(self, tokenizer: Tokenizer) -> None:
        """The manifest makes the store, and replaces an older one at a stroke. Then that one's shards can go."""
        tokenizer.save(storage.join(self.folder, "tokenizers", tokenizer.digest[:20]))
        storage.write_json(storage.join(self.folder, MANIFEST), {"version": VERSION, **self._record()})
        used = {shard.file for shard in self._shards}
        for name in storage.names_in(storage.join(self.folder, "shards")):
            if f"shards/{name}" not in used:
                storage.remove(storage.join(self.folder, "shards", name))

    @property
    def _shards(self) -> list[Shard]:
        return [shard for pool in (*self.train, *self.validation.values()) for shard in pool]

    @property
    def dtype(self) -> str:
        return token_dtype(self.vocab)

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self._record("inputs", "sources"))

    @property
    def train_tokens(self) -> list[int]:
        return [sum(shard.tokens for shard in pool) for pool in self.train]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(storage.join(self.folder, "tokenizers", self.tokenizer_sha256[:20]))
        if tokenizer.digest != self.tokenizer_sha256:
            raise InputError(f"the tokenizer in {self.folder} is not the one that made its tokens")
        return tokenizer

    @functools.cached_property
    def _is_small(self) -> bool:
        return (
            len(self._shards) <= _MAPPED_SHARDS
            and sum(self.train_tokens) * np.dtype(self.dtype).itemsize <= MAPPED_BYTES
        )

    def read(self, places: Sequence[tuple[Shard, int]], length: int) -> np.ndarray:
        """`length` tokens from each place, with separators past a shard's end.

        A small store is mapped, from a local copy if it lies in a bucket. A large one would not fit a pod's disks.
        """
        tokens = np.full((len(places), length), self.separator, np.int32)
        if self._is_small or not places:
            parts = [_map(self.folder, shard, self.dtype)[start : start + length] for shard, start in places]
        else:
            paths, size = [storage.join(self.folder, shard.file) for shard, _ in places], np.dtype(self.dtype).itemsize
            ranges = storage.read_ranges(paths, [start * size for _, start in places], length * size)
            parts = [np.frombuffer(content, self.dtype) for content in ranges]
        for row, part, (shard, start) in zip(tokens, parts, places, strict=True):
            if len(part) != min(length, shard.tokens - start):
                raise _damaged(self.folder, shard)
            row[: len(part)] = part
        return tokens


def _damaged(folder: str, shard: Shard) -> InputError:
    return InputError(f"{shard.file} is missing or cut short; remove {folder} to prepare the corpus again")


@functools.lru_cache(maxsize=_MAPPED_SHARDS)
def _map(folder: str, shard: Shard, dtype: str) -> np.ndarray:
    path = storage.join(folder, shard.file)
    if not storage.exists(path) or storage.size(path) != shard.tokens * np.dtype(dtype).itemsize:
        raise _damaged(folder, shard)
    return np.frombuffer(storage.map_bytes(path, shard.sha256), dtype)
