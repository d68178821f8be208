"""Builds a token store: samples the text for a tokenizer and a validation set, then tokenizes it part by part.

Each finished part leaves a record, so the work resumes, and several jobs can share it. The store is the same
however it was shared.
"""

import collections
import dataclasses
import hashlib
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from scaling import storage
from scaling.config import HELD_OUT, DataConfig, Source
from scaling.data.sampling import Document, fill, head, survey
from scaling.data.sources import Part, open_source
from scaling.data.store import Shard, TokenStore, token_dtype
from scaling.data.token_files import Tokenized
from scaling.data.tokenizer import Tokenizer, find_tokenizer, load_tokenizer, train_tokenizer
from scaling.errors import InputError
from scaling.progress import Progress, progress_bar
from scaling.settings import digest_of
from scaling.threads import map_ahead
from scaling.units import format_count

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.05
SHARD_TOKENS = 2**25
SURVEYED_BYTES = 4e9  # of files; past this, samples come from the start of every part
_GROUP_BYTES = 2**21  # of text, handed to the tokenizer at once
_MOST_THREADS = 8  # more would wait for the one that reads
_GIVEN_TOKENIZER = "the tokenizer"


def _documents(parts: Iterable[Part], progress: Progress, each: float = math.inf) -> Iterator[Document]:
    for part in parts:
        for document in head((Document.of(text) for text in part.read() if text and not text.isspace()), each):
            progress.advance(document.size)
            yield document


def _write_shards(documents: Iterator[Document], tokenizer: Tokenizer, folder: str) -> list[Shard]:
    dtype, separator = np.dtype(token_dtype(tokenizer.vocab)), np.array([tokenizer.separator], np.int32)

    def encode(group: list[Document]) -> tuple[np.ndarray, int, int]:
        texts = [document.text for document in group]
        fresh = iter(tokenizer.encode([text for text in texts if not isinstance(text, Tokenized)]))
        encoded = [text.tokens if isinstance(text, Tokenized) else next(fresh) for text in texts]
        tokens = np.concatenate([part for each in encoded for part in (separator, each)]).astype(dtype)
        return tokens, len(group), sum(document.size for document in group)

    shards: list[Shard] = []
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    groups = map_ahead(encode, iter(lambda: list(head(documents, _GROUP_BYTES)), []), threads, threads)
    while True:
        content, count, text_bytes = bytearray(), 0, 0
        for tokens, more, size in groups:
            content += tokens.data
            count, text_bytes = count + more, text_bytes + size
            if len(content) >= SHARD_TOKENS * dtype.itemsize:
                break
        if not content:
            return shards
        # Named by their content, so that no shard in use is ever overwritten with another.
        digest = hashlib.sha256(content).hexdigest()
        shards.append(Shard(f"shards/{digest[:20]}.bin", len(content) // dtype.itemsize, count, text_bytes, digest))
        storage.write_bytes(storage.join(folder, shards[-1].file), content)


class Preparation:
    """The files that a study's data settings name, with relative paths taken from `base`."""

    def __init__(self, data: DataConfig, base: str, out: str) -> None:
        self.data, self._shares = data, data.shares or [1.0]
        self._files: dict[str, str] = {}
        self._given: Tokenizer | None = None
        if data.tokenizer.path:
            self._files[_GIVEN_TOKENIZER] = find_tokenizer(storage.resolve(data.tokenizer.path, base))
            self._given = load_tokenizer(self._files[_GIVEN_TOKENIZER])
            if self._given.vocab != data.tokenizer.vocab:
                raise InputError(
                    f"data.tokenizer.vocab is {data.tokenizer.vocab}, but that tokenizer has {self._given.vocab}"
                )
        self._sources = {source: self._open(source, base, out) for source in (*data.sources, *data.validation.values())}
        self._pools = [[source] for source in data.sources] if data.shares else [list(data.sources)]

    def _open(self, source: Source, base: str, out: str) -> list[Part]:
        if source.path and f"{out}/".startswith(storage.resolve(source.path, base).rstrip("/") + "/"):
            raise InputError(f"the output folder {out} lies inside the corpus {source.path}; choose one outside it")
        parts = []
        for part in open_source(source, base, self._given):
            files = {f"{source.label}: {name}": path for name, path in part.files.items()}
            parts.append(dataclasses.replace(part, files=files))
            self._files |= files
        return parts

    def changed_since(self, store: TokenStore) -> list[str]:
        """The files that were added, removed or edited. Only one that has been touched is read."""

        def same(name: str) -> bool:
            if name not in self._files or name not in store.inputs:
                return False
            path, before = self._files[name], store.inputs[name]
            return storage.stamp(path) == before["stamp"] or storage.sha256(path) == before["sha256"]

        return [name for name in sorted(self._files.keys() | store.inputs.keys()) if not same(name)]

    def _read(self, source: Source, progress: Progress, each: float = math.inf) -> Iterator[Document]:
        before = progress.completed
        yield from _documents(self._sources[source], progress, each)
        if progress.completed == before:
            raise InputError(f"the corpus {source.label} holds no text")

    def _sample(self, progress: Progress) -> tuple[set[int], list[Document], list[Document]]:
        """The keys of all validation documents, the documents held out, and those to train a tokenizer on."""
        data, totals, samples = self.data, [], []
        keys = {document.key for source in data.validation.values() for document in self._read(source, progress)}
        for pool, share in zip(self._pools, self._shares, strict=True):
            parts = [part for source in pool for part in self._sources[source]]
            wanted = data.tokenizer.sample_bytes + data.held_out_bytes
            large = len(parts) >= 16 and sum(part.size for part in parts) > SURVEYED_BYTES
            each = wanted / HELD_OUT_SHARE / len(parts) if large else math.inf
            documents = (doc for source in pool for doc in self._read(source, progress, each) if doc.key not in keys)
            total, sample = survey(documents, share * wanted)
            totals.append(total / share)
            samples.append(sample)
        # Each pool gives by its share, so that validation has the mixture of training.
        room = min(data.held_out_bytes, HELD_OUT_SHARE * min(totals))
        pairs = list(zip(samples, self._shares, strict=True))
        held_out = (
            [] if data.validation else sorted({doc for sample, share in pairs for doc in fill(sample, room * share)})
        )
        keys |= {document.key for document in held_out}
        for_tokenizer = []
        for pool, (sample, share) in zip(self._pools, pairs, strict=True):
            if not (rest := [document for document in sample if document.key not in keys]):
                raise InputError(f"{pool[0].label} has no document left to train on once validation is held out")
            for_tokenizer += fill(rest, data.tokenizer.sample_bytes * share)
        return keys, held_out, for_tokenizer

    def _tokenizer(self, sample: Sequence[Document]) -> Tokenizer:
        config = self.data.tokenizer
        if self._given is None:
            assert config.vocab is not None
            log.info("Training a tokenizer of %d tokens", config.vocab)
            return train_tokenizer([document.text[: config.sample_bytes] for document in sample], config.vocab)
        texts = [document.text[:10_000] for document in sample[:100]]
        if texts != [self._given.decode(tokens.tolist()) for tokens in self._given.encode(texts)]:
            log.info("%s drops or changes some text, which it is not charged for in bits a byte", config.path)
        return self._given

    def build(self, folder: str, index: int = 0, jobs: int = 1) -> None:
        """Does the share of job number `index`. Whichever job ends last commits the store."""
        stamps = {name: storage.stamp(path) for name, path in self._files.items()}
        with progress_bar("Sampling the text", None, "bytes") as progress:
            keys, held_out, sample = self._sample(progress)
        tokenizer, seen = self._tokenizer(sample), progress.completed
        # Each job has just worked these out for itself. A record counts only if it was made from the same.
        attempt = storage.join(folder, "parts", digest_of([tokenizer.digest, sorted(keys), stamps])[:16])
        parts = [
            (pool, source, part)
            for pool, sources in enumerate(self._pools)
            for source in sources
            for part in self._sources[source]
        ]
        done = set(storage.names_in(attempt))
        whole = jobs == 1 and sum(part.size for *_, part in parts) <= SURVEYED_BYTES
        with progress_bar("Tokenizing", seen if whole else None, "bytes") as progress:
            for number, (*_, part) in list(enumerate(parts))[index::jobs]:
                if f"{number}.json" not in done:
                    documents = (document for document in _documents([part], progress) if document.key not in keys)
                    shards = [dataclasses.asdict(shard) for shard in _write_shards(documents, tokenizer, folder)]
                    hashes = {name: storage.sha256(path) for name, path in part.files.items()}
                    storage.write_json(storage.join(attempt, f"{number}.json"), {"shards": shards, "sha256": hashes})
            if len(storage.names_in(attempt)) < len(parts):
                return
            sets = {name: self._read(source, progress) for name, source in self.data.validation.items()}
            sets = sets or {HELD_OUT: iter(held_out)}
            validation = {name: _write_shards(documents, tokenizer, folder) for name, documents in sets.items()}
        train: list[list[Shard]] = [[] for _ in self._pools]
        hashes = {}
        sizes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for number, (pool, source, _) in enumerate(parts):
            record = storage.read_json(storage.join(attempt, f"{number}.json"))
            train[pool] += [Shard(**shard) for shard in record["shards"]]
            hashes |= record["sha256"]
            for shard in record["shards"]:
                sizes[source.label].update(tokens=shard["tokens"] - shard["documents"], text_bytes=shard["text_bytes"])
        if edited := [name for name, path in self._files.items() if storage.stamp(path) != stamps[name]]:
            raise InputError(f"{edited[0]} changed while it was being tokenized; run the command again")
        inputs = {
            name: {"stamp": stamps[name], "sha256": hashes.get(name) or storage.sha256(path)}
            for name, path in self._files.items()
        }
        counts = {label: dict(size) for label, size in sizes.items()}
        store = TokenStore(
            folder, tokenizer.vocab, tokenizer.separator, tokenizer.digest, train, validation, inputs, counts
        )
        store.commit(tokenizer)
        log.info("Stored %s training tokens", format_count(sum(store.train_tokens)))
