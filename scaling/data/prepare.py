"""Builds a token store: samples the text for a tokenizer and a validation set, then tokenizes it part by part.

Each finished part leaves a record, so the work can resume, and several jobs can share it without changing the result.
"""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from scaling.config import HELD_OUT, DataConfig, Source
from scaling.data.copies import find_copies
from scaling.data.exclusion import BOILERPLATE_WITHIN, Exclusion
from scaling.data.held_out import hold_out, read_named_set
from scaling.data.overlap import PASSAGE_BYTES
from scaling.data.sources import SourcePart, open_source
from scaling.data.store import Shard, TokenStore, token_dtype
from scaling.data.text_sample import Document, fill, groups_of, head, size_of, survey
from scaling.data.token_files import Tokenized
from scaling.data.tokenizer import Tokenizer, find_tokenizer, load_tokenizer, train_tokenizer
from scaling.errors import Damaged, InputError
from scaling.io import storage
from scaling.io.numbers import format_count
from scaling.io.progress import Progress, progress_bar
from scaling.io.settings import digest_of
from scaling.io.threads import map_ahead

log = logging.getLogger(__name__)

SHARD_TOKENS = 2**25
SURVEYED_BYTES = 4e9  # a larger corpus is sampled only from the start of each part
_LARGE_SURVEY = 60  # such a corpus is read for this many times the bytes that the held-out text is chosen from
_GROUP_BYTES = 2**21  # of text, handed to the tokenizer at once
_MOST_THREADS = 8  # more threads would only wait for the one that reads the files
_GIVEN_TOKENIZER = "the tokenizer"
Tally = collections.Counter[str]


def _documents(
    parts: Iterable[SourcePart], progress: Progress, each: float = math.inf, tally: Tally | None = None
) -> Iterator[Document]:
    def with_text(part: SourcePart) -> Iterator[Document]:
        for text in part.read():
            if text and not text.isspace():
                yield Document.of(text)
            elif tally is not None:
                tally["empty"] += 1

    for part in parts:
        for document in head(with_text(part), each):
            progress.advance(document.size)
            yield document


def _write_shards(
    documents: Iterator[Document], tokenizer: Tokenizer, folder: str, keep: Callable[[list[Document]], list[Document]]
) -> list[Shard]:
    dtype, separator = np.dtype(token_dtype(tokenizer.vocab)), np.array([tokenizer.separator], np.int32)

    def encode(group: list[Document]) -> tuple[np.ndarray, int, int]:
        group = keep(group)
        texts = [document.text for document in group]
        fresh = iter(tokenizer.encode([text for text in texts if not isinstance(text, Tokenized)]))
        encoded = [text.tokens if isinstance(text, Tokenized) else next(fresh) for text in texts]
        tokens = np.concatenate([separator[:0], *(part for each in encoded for part in (separator, each))])
        return tokens.astype(dtype), len(group), size_of(group)

    shards: list[Shard] = []
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    groups = map_ahead(encode, groups_of(documents, _GROUP_BYTES), threads, threads)
    while True:
        content, count, text_bytes = bytearray(), 0, 0
        for tokens, more, size in groups:
            content += tokens.data
            count, text_bytes = count + more, text_bytes + size
            if len(content) >= SHARD_TOKENS * dtype.itemsize:
                break
        if not content:
            return shards
        # Shards are named by their hash, so that a shard in use is never overwritten with different content.
        digest = hashlib.sha256(content).hexdigest()
        shards.append(Shard(f"shards/{digest[:20]}.bin", len(content) // dtype.itemsize, count, text_bytes, digest))
        storage.write_bytes(storage.join(folder, shards[-1].file), content)


def _finished_parts(attempt: str, folder: str) -> dict[str, dict[str, Any]]:
    """The records of those parts whose shards are still there."""
    records, shards = {}, {f"shards/{name}" for name in storage.names_in(storage.join(folder, "shards"))}
    for name in storage.names_in(attempt):
        with contextlib.suppress(Damaged):
            record = storage.read_json(storage.join(attempt, name))
            if shards >= {shard["file"] for shard in record["shards"]}:
                records[name] = record
    return records


def _all_sources(data: DataConfig) -> list[Source]:
    return [*data.sources, *data.validation.values()]


class Preparation:
    """The files that a study's data settings name, with relative paths taken from `base`.

    If the corpus has moved since it was tokenized, `moved` holds the same settings with the new paths.
    """

    def __init__(self, data: DataConfig, base: str, out: str, moved: DataConfig | None = None) -> None:
        self.data, self._shares, places = data, data.shares or [1.0], moved or data
        self._files: dict[str, str] = {}
        self._given: Tokenizer | None = None
        if places.tokenizer.path:
            self._files[_GIVEN_TOKENIZER] = find_tokenizer(storage.resolve(places.tokenizer.path, base))
            self._given = load_tokenizer(self._files[_GIVEN_TOKENIZER])
            if self._given.vocab != data.tokenizer.vocab:
                raise InputError(
                    f"data.tokenizer.vocab is {data.tokenizer.vocab}, but that tokenizer has {self._given.vocab}"
                )
        # These two lists hold the training sources, and then the validation sets.
        self._sources, self._parts = _all_sources(data), list[list[SourcePart]]()
        for source, place in zip(self._sources, _all_sources(places), strict=True):
            self._parts.append([self._named(part, source) for part in open_source(place, base, self._given, out)])
        training = range(len(data.sources))
        self._pools = [[number] for number in training] if data.shares else [list(training)]
        self._sets = dict(zip(data.validation, itertools.count(len(training))))

    def _named(self, part: SourcePart, source: Source) -> SourcePart:
        files = {f"{source.label}: {name}": path for name, path in part.files.items()}
        self._files |= files
        return dataclasses.replace(part, files=files)

    def stamps(self) -> dict[str, str]:
        return {name: storage.stamp(path) for name, path in self._files.items()}

    def changed_since(self, store: TokenStore) -> list[str]:
        """The files that were added, removed or edited. Only files whose stamp has changed are hashed."""
        stamps = self.stamps()
        touched = [name for name in stamps if stamps[name] != store.inputs.get(name, {}).get("stamp")]
        now = {}
        if touched:
            key = [[name, self._files[name], stamps[name]] for name in touched]
            now = storage.remembered(key, lambda: {name: storage.sha256(self._files[name]) for name in touched})
        before = {name: found["sha256"] for name, found in store.inputs.items() if name in now or name not in stamps}
        changed = {name for name in now.keys() | before.keys() if now.get(name) != before.get(name)}
        for source in self._sources:  # a file that was only renamed holds the same text
            own = {name for name in changed if name.startswith(f"{source.label}: ")}
            if sorted(now[name] for name in own & now.keys()) == sorted(before[name] for name in own & before.keys()):
                changed -= own
        if self._given and (self._given.digest, self._given.separator) != (store.tokenizer_sha256, store.separator):
            changed.add(_GIVEN_TOKENIZER)
        return sorted(changed)

    def _drop_copies(self) -> None:
        """Removes duplicate files. If two sources share a file, the one with fewer files keeps it."""
        streams = [[stream for part in parts for stream in part.streams] for parts in self._parts]
        training = sorted(streams[: len(self.data.sources)], key=len)
        copies = find_copies([stream for own in training for stream in own])
        copies = copies.union(*(find_copies(streams[number]) for number in self._sets.values()))
        for pool in self._pools:
            if all(stream in copies for number in pool for stream in streams[number]):
                raise InputError(
                    f"{self._sources[pool[0]].label} has a weight, but all of its files are in another source too"
                )
        self._parts = [
            [dataclasses.replace(part, streams=[s for s in part.streams if s not in copies]) for part in parts]
            for parts in self._parts
        ]

    def _read(self, numbers: Iterable[int], progress: Progress, each: float = math.inf) -> Iterator[Document]:
        for number in numbers:
            before = progress.completed
            yield from _documents(self._parts[number], progress, each)
            if progress.completed == before and any(part.streams for part in self._parts[number]):
                raise InputError(f"the corpus {self._sources[number].label} holds no text")

    def _sample(self, progress: Progress) -> tuple[Exclusion, dict[str, list[Document]], list[Document]]:
        """Returns the filter for the training text, the validation sets, and the documents to train a tokenizer on."""
        data, totals, samples, starts = self.data, [], [], []
        named = {name: read_named_set(name, self._read([number], progress)) for name, number in self._sets.items()}
        exclusion = Exclusion(list(named.values()), b"")  # the corpus may hold a set's lines as one text
        validation = {
            name: [text for group in groups_of(documents, _GROUP_BYTES) for text in template.cut_from(group)]
            for name, (documents, template) in named.items()
        }
        # The held-out text must not depend on the tokenizer's settings, or variants would be scored on different text.
        for_held_out = max(2 * data.held_out_bytes, BOILERPLATE_WITHIN)
        for pool, share in zip(self._pools, self._shares, strict=True):
            parts = [part for number in pool for part in self._parts[number]]
            large = len(parts) >= 16 and sum(part.size for part in parts) > SURVEYED_BYTES
            to_read = max(_LARGE_SURVEY * for_held_out, 2 * data.tokenizer.sample_bytes) if large else math.inf
            documents = (d for d in self._read(pool, progress, to_read / len(parts)) if d.key not in exclusion.keys)
            total, sample, copies = survey(documents, share * (data.tokenizer.sample_bytes + for_held_out))
            starts.append(start := list(head(sample, share * for_held_out)))
            copied = sum(copies[document.key] for document in start) / max(1, size_of(start))
            if copied >= 0.01:  # duplicates stay, because they may be what the study is about
                percent = 100 * copied / (1 + copied)
                log.warning("About %.0f%% of the text is exact copies of other documents, and is kept.", percent)
            totals.append(total / (1 + copied) / share)
            samples.append(sample)
        if not named:
            validation[HELD_OUT], exclusion = hold_out(starts, self._shares, min(totals), data.held_out_bytes)
        for_tokenizer = []
        for pool, sample, share in zip(self._pools, samples, self._shares, strict=True):
            if not (rest := exclusion.rest_of(sample)):
                label = self._sources[pool[0]].label
                raise InputError(f"{label} has no document left to train on once the validation text is taken out")
            for_tokenizer += fill(rest, data.tokenizer.sample_bytes * share)
        return exclusion, validation, for_tokenizer

    def _tokenizer(self, sample: Sequence[Document]) -> Tokenizer:
        config = self.data.tokenizer
        if self._given is None:
            assert config.vocab is not None
            log.info("Training a tokenizer of %d tokens", config.vocab)
            return train_tokenizer([document.text[: config.sample_bytes] for document in sample], config.vocab)
        texts = [document.text[:10_000] for document in sample[:100]]
        if texts != [self._given.decode(tokens.tolist()) for tokens in self._given.encode(texts)]:
            log.info("The tokenizer %s drops or changes some text, which makes its bits per byte too low.", config.path)
        return self._given

    def build(self, folder: str, index: int = 0, jobs: int = 1) -> None:
        """Tokenizes the parts that fall to job `index` of `jobs`. The job that finishes last commits the store."""
        stamps = self.stamps()
        self._drop_copies()
        with progress_bar("Sampling the text", None, "bytes") as progress:
            exclusion, sets, sample = self._sample(progress)
        tokenizer, seen = self._tokenizer(sample), progress.completed
        # Each job computes these inputs independently. A part's record is reused only if it came from the same inputs.
        made_from = [tokenizer.digest, tokenizer.separator, sorted(exclusion.keys), stamps, PASSAGE_BYTES]
        attempt = storage.join(folder, "parts", digest_of(made_from)[:16])
        parts = [
            (pool, self._sources[number], part)
            for pool, numbers in enumerate(self._pools)
            for number in numbers
            for part in self._parts[number]
        ]
        done = _finished_parts(attempt, folder)
        whole = jobs == 1 and sum(part.size for *_, part in parts) <= SURVEYED_BYTES
        with progress_bar("Tokenizing", seen if whole else None, "bytes") as progress:
            for number, (*_, part) in list(enumerate(parts))[index::jobs]:
                if f"{number}.json" not in done:
                    tally, before = Tally(), progress.completed
                    documents = _documents([part], progress, tally=tally)
                    shards = _write_shards(documents, tokenizer, folder, exclusion.apply)
                    tally["validation"] = int(progress.completed - before) - sum(shard.text_bytes for shard in shards)
                    hashes = {name: storage.sha256(path) for name, path in part.files.items()}
                    written = {"shards": list(map(dataclasses.asdict, shards)), "sha256": hashes, "left_out": tally}
                    storage.write_json(storage.join(attempt, f"{number}.json"), written)
            if len(done := _finished_parts(attempt, folder)) < len(parts):
                return
            validation = {name: _write_shards(iter(own), tokenizer, folder, list) for name, own in sets.items()}
        train: list[list[Shard]] = [[] for _ in self._pools]
        hashes, tally, sizes = {}, Tally(), collections.defaultdict[str, Tally](Tally)
        for number, (pool, source, _) in enumerate(parts):
            record = done[f"{number}.json"]
            train[pool] += [Shard(**shard) for shard in record["shards"]]
            hashes |= record["sha256"]
            tally.update(record["left_out"])
            for shard in record["shards"]:
                sizes[source.label].update(tokens=shard["tokens"] - shard["documents"], text_bytes=shard["text_bytes"])
        if edited := [name for name, path in self._files.items() if storage.stamp(path) != stamps[name]]:
            raise InputError(f"{edited[0]} changed while it was being tokenized; run the command again")
        inputs = {
            name: {"stamp": stamps[name], "sha256": hashes.get(name) or storage.sha256(path)}
            for name, path in self._files.items()
        }
        counts = {label: dict(size) for label, size in sizes.items()}
        vocab, separator = tokenizer.vocab, tokenizer.separator
        store = TokenStore(folder, vocab, separator, tokenizer.digest, train, validation, inputs, counts, PASSAGE_BYTES)
        store.commit(tokenizer)
        _log_summary(store, tally, exclusion.size)


def _log_summary(store: TokenStore, left_out: Tally, validation_bytes: int) -> None:
    log.info("Stored %s training tokens", format_count(sum(store.train_tokens)))
    if size := left_out["validation"]:
        share = size / (size + sum(source["text_bytes"] for source in store.sources.values()))
        log.info(
            "Removed %s bytes of validation text from training (%.1f%% of the corpus)", format_count(size), 100 * share
        )
    if size > 1.5 * validation_bytes:
        log.warning(
            "The validation text occurs %.1f times in the corpus. If the rest is repeated as often, runs really take "
            "that many times the epochs in results.csv.",
            size / validation_bytes,
        )
    if left_out["empty"]:
        log.info("Skipped %d documents whose text is empty or null", left_out["empty"])
