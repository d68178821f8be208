"""The token store: shards of tokens, and a manifest that binds them to their tokenizer and their sources."""

import functools
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from scaling import storage
from scaling.data.tokenizer import Tokenizer, load_tokenizer
from scaling.errors import InputError
from scaling.settings import digest_of

VERSION = 1
MANIFEST = "store.json"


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
    dtype: str
    vocab: int
    separator: int
    tokenizer_sha256: str
    train: list[list[Shard]]  # a pool for each weighted source, or one for all
    validation: dict[str, list[Shard]]
    inputs: dict[str, dict[str, str]]  # the stamp and sha256 of each file that was read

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

    def commit(self) -> None:
        """A store without its manifest does not exist, so this comes last."""
        storage.write_json(storage.join(self.folder, MANIFEST), {"version": VERSION, **self._record()})

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self._record("inputs"))

    @property
    def train_tokens(self) -> list[int]:
        return [sum(shard.tokens for shard in pool) for pool in self.train]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.folder)
        if tokenizer.digest != self.tokenizer_sha256:
            raise InputError(f"the tokenizer in {self.folder} is not the one that made its tokens")
        return tokenizer

    def read(self, shard: Shard) -> np.ndarray:
        return _map(storage.join(self.folder, shard.file), shard, self.dtype)


@functools.lru_cache(maxsize=512)  # each map holds a file descriptor
def _map(path: str, shard: Shard, dtype: str) -> np.ndarray:
    if not storage.exists(path) or storage.size(path) != shard.tokens * np.dtype(dtype).itemsize:
        raise InputError(f"{path} is missing or cut short; remove the store's {MANIFEST} to prepare it again")
    return np.frombuffer(storage.map_bytes(path, shard.sha256), dtype)
