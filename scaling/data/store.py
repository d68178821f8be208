"""The token store: shards of tokens, and a manifest that records their tokenizer and their source files."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from scaling.data.tokenizer import Tokenizer, saved_tokenizer
from scaling.errors import Damaged, InputError
from scaling.io import storage
from scaling.io.settings import digest_of
from scaling.io.threads import map_ahead

VERSION = 1
MANIFEST = "store.json"
MAPPED_BYTES = 16e9
_MAPPED_SHARDS = 400  # each memory map holds a file descriptor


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
    train: list[list[Shard]]  # the pools that batches are mixed from: one per weighted source, or one for all sources
    validation: dict[str, list[Shard]]
    inputs: dict[str, dict[str, str]]  # the stamp and sha256 of each file that was read
    sources: dict[str, dict[str, int]] = field(default_factory=dict)  # the `tokens` and `text_bytes` of each
    passage_bytes: int | None = (
        None  # validation passages of this length were removed from training; None in old stores
    )

    @staticmethod
    def exists(folder: str) -> bool:
        return storage.exists(storage.join(folder, MANIFEST))

    @classmethod
    def open(cls, folder: str) -> TokenStore:
        record = storage.read_versioned(storage.join(folder, MANIFEST), VERSION, remedy=_remedy(folder))
        del record["version"]
        try:
            record["train"] = [[Shard(**shard) for shard in pool] for pool in record["train"]]
            record["validation"] = {name: [Shard(**s) for s in shards] for name, shards in record["validation"].items()}
            return cls(folder, **record)
        except (KeyError, TypeError, AttributeError) as error:
            raise _damaged(folder, MANIFEST) from error

    def _record(self, *without: str) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key not in ("folder", *without)}

    def commit(self, tokenizer: Tokenizer) -> None:
        """Writes the manifest, which makes the store valid, and then removes the shards of unfinished attempts."""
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
        return digest_of(self._record("inputs", "sources", "passage_bytes"))

    @property
    def train_tokens(self) -> list[int]:
        return [sum(shard.tokens for shard in pool) for pool in self.train]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        name = f"tokenizers/{self.tokenizer_sha256[:20]}"
        with contextlib.suppress(InputError):
            tokenizer = saved_tokenizer(storage.join(self.folder, name))
            if (tokenizer.digest, tokenizer.separator) == (self.tokenizer_sha256, self.separator):
                return tokenizer
        raise Damaged(f"{name} in {self.folder} is not the one that made its tokens. {_remedy(self.folder)}")

    def content(self, shard: Shard) -> bytes:
        return storage.read_bytes(storage.join(self.folder, shard.file))

    def check(self) -> None:
        """Refuses an incomplete or damaged store. Local shards are hashed once, and again if one has been touched.

        A bucket verifies each object on upload, so there it is enough to check the sizes.
        """
        self.tokenizer  # noqa: B018
        sizes = storage.files_under(storage.join(self.folder, "shards"))
        for shard in self._shards:
            if sizes.get(shard.file.removeprefix("shards/")) != shard.tokens * np.dtype(self.dtype).itemsize:
                raise _damaged(self.folder, shard.file)
        paths = {storage.join(self.folder, shard.file): shard for shard in self._shards}

        def compare_digests() -> None:
            for shard, digest in zip(paths.values(), map_ahead(storage.sha256, paths, 8, 8), strict=True):
                if digest != shard.sha256:
                    raise _damaged(self.folder, shard.file)

        if storage.is_local(self.folder):
            storage.remembered([self.digest, {path: storage.stamp(path) for path in paths}], compare_digests)

    @functools.cached_property
    def _is_small(self) -> bool:
        size = sum(self.train_tokens) * np.dtype(self.dtype).itemsize
        return len(self._shards) <= _MAPPED_SHARDS and size <= MAPPED_BYTES

    def read(self, places: Sequence[tuple[Shard, int]], length: int) -> np.ndarray:
        """Reads `length` tokens at each (shard, offset), padded with separators past a shard's end.

        A small store is memory-mapped from local files. A large one would not fit a pod's disks, so is read by ranges.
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
                raise _damaged(self.folder, shard.file)
            row[: len(part)] = part
        return tokens


def _remedy(folder: str) -> str:
    return f"Restore it from a copy, or remove {folder} to tokenize the corpus again."


def _damaged(folder: str, name: str) -> Damaged:
    return Damaged(f"{storage.join(folder, name)} is missing, cut short or damaged. {_remedy(folder)}")


@functools.lru_cache(maxsize=_MAPPED_SHARDS)
def _map(folder: str, shard: Shard, dtype: str) -> np.ndarray:
    path = storage.join(folder, shard.file)
    is_whole = storage.exists(path) and storage.size(path) == shard.tokens * np.dtype(dtype).itemsize
    if not is_whole or (content := storage.map_bytes(path, shard.sha256)) is None:
        raise _damaged(folder, shard.file)
    return np.frombuffer(content, dtype)
