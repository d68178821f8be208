"""Builds a token store in two streaming passes: one checks and samples the text, and one tokenizes it."""

import hashlib
import heapq
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from scaling import storage
from scaling.config import HELD_OUT, DataConfig
from scaling.data.sources import Corpus, open_source
from scaling.data.store import MANIFEST, Shard, TokenStore
from scaling.data.tokenizer import Tokenizer, find_tokenizer, load_tokenizer, train_tokenizer
from scaling.errors import InputError
from scaling.progress import Progress, progress_bar
from scaling.units import format_count

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.05
SHARD_TOKENS = 2**25
_GROUP_BYTES = 2**21  # of text, handed to the tokenizer's threads at once


class Document(NamedTuple):
    key: int  # a hash of the text: exact duplicates share it, and its order is a random one
    size: int  # UTF-8 bytes
    text: str


def _documents(corpora: Sequence[Corpus], progress: Progress) -> Iterator[Document]:
    for corpus in corpora:
        for text in corpus.documents():
            raw = text.encode()
            progress.advance(len(raw))
            yield Document(int.from_bytes(hashlib.sha256(raw).digest()[:16]), len(raw), text)


def _survey(documents: Iterable[Document], sample_bytes: float) -> tuple[int, list[Document]]:
    """Gives the total size, and a random sample of distinct documents that their order does not affect."""
    total, sampled, keys = 0, 0, set()
    heap: list[tuple[int, Document]] = []
    for document in documents:
        total += document.size
        if document.key not in keys:
            keys.add(document.key)
            heapq.heappush(heap, (-document.key, document))
            sampled += document.size
            while len(heap) > 2 and sampled - heap[0][1].size >= sample_bytes:
                dropped = heapq.heappop(heap)[1]
                keys.remove(dropped.key)
                sampled -= dropped.size
    return total, sorted(document for _, document in heap)


def _fill(candidates: Sequence[Document], room: float) -> list[Document]:
    """The first documents that fit, or else the smallest one."""
    chosen = []
    for document in candidates:
        if document.size <= room:
            chosen.append(document)
            room -= document.size
    return chosen or [min(candidates, key=lambda document: document.size)]


def _groups(documents: Iterable[Document]) -> Iterator[list[Document]]:
    group, size = [], 0
    for document in documents:
        group.append(document)
        size += document.size
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _write_shards(
    documents: Iterable[Document], tokenizer: Tokenizer, dtype: str, folder: str, name: str
) -> list[Shard]:
    shards: list[Shard] = []
    content, count, text_bytes = bytearray(), 0, 0
    itemsize, separator, groups = np.dtype(dtype).itemsize, np.array([tokenizer.separator]), _groups(documents)
    with ThreadPoolExecutor(1) as reader:  # unpacks the next group while this one is tokenized
        group = next(groups, None)
        while group:
            upcoming = reader.submit(next, groups, None)
            encoded = tokenizer.encode([document.text for document in group])
            content += np.concatenate([part for tokens in encoded for part in (separator, tokens)]).astype(dtype).data
            count, text_bytes = count + len(group), text_bytes + sum(document.size for document in group)
            group = upcoming.result()
            if not group or len(content) >= SHARD_TOKENS * itemsize:
                file = f"{name}/{len(shards):05}.bin"
                storage.write_bytes(storage.join(folder, file), content)
                shards.append(
                    Shard(file, len(content) // itemsize, count, text_bytes, hashlib.sha256(content).hexdigest())
                )
                content, count, text_bytes = bytearray(), 0, 0
    return shards


class Preparation:
    """The files that a study's data settings name, with relative paths taken from `base`."""

    def __init__(self, data: DataConfig, base: str, out: str) -> None:
        self.data = data
        sources = [open_source(source, base) for source in data.sources]
        self.pools = [[corpus] for corpus in sources] if data.shares else [sources]
        self.named = {name: open_source(source, base) for name, source in data.validation.items()}
        self.files = {
            f"{corpus.label}: {name}": path
            for corpus in [*sources, *self.named.values()]
            for name, path in corpus.files.items()
        }
        for source in (*data.sources, *data.validation.values()):
            if source.path and f"{out}/".startswith(storage.resolve(source.path, base).rstrip("/") + "/"):
                raise InputError(f"the output folder {out} lies inside the corpus {source.path}; choose one outside it")
        if data.tokenizer.path:
            self.files["the tokenizer"] = find_tokenizer(storage.resolve(data.tokenizer.path, base))

    def changed_since(self, store: TokenStore) -> list[str]:
        """The files that were added, removed or edited. Only one that has been touched is read."""

        def same(name: str) -> bool:
            if name not in self.files or name not in store.inputs:
                return False
            path, before = self.files[name], store.inputs[name]
            return storage.stamp(path) == before["stamp"] or storage.sha256(path) == before["sha256"]

        return [name for name in sorted(self.files.keys() | store.inputs.keys()) if not same(name)]

    def _hold_out(self, totals: list[int], samples: list[list[Document]], shares: list[float]) -> list[Document]:
        """Draws on each pool by its share, so that validation has the mixture of training."""
        room = min(self.data.held_out_bytes, *(HELD_OUT_SHARE * n / s for n, s in zip(totals, shares, strict=True)))
        chosen = {doc for sample, share in zip(samples, shares, strict=True) for doc in _fill(sample, room * share)}
        return sorted(chosen)

    def _tokenizer(self, samples: list[list[Document]], shares: list[float]) -> Tokenizer:
        config = self.data.tokenizer
        if config.path is None:
            assert config.vocab is not None
            log.info("Training a tokenizer of %d tokens", config.vocab)
            pairs = zip(samples, shares, strict=True)
            chosen = [doc for sample, share in pairs for doc in _fill(sample, config.sample_bytes * share)]
            return train_tokenizer([document.text[: config.sample_bytes] for document in chosen], config.vocab)
        tokenizer = load_tokenizer(self.files["the tokenizer"])
        if tokenizer.vocab != config.vocab:
            raise InputError(f"data.tokenizer.vocab is {config.vocab}, but {config.path} has {tokenizer.vocab} tokens")
        texts = [document.text[:10_000] for document in samples[0][:100]]
        if texts != [tokenizer.decode(tokens.tolist()) for tokens in tokenizer.encode(texts)]:
            log.info("%s drops or changes some text, which it is not charged for in bits a byte", config.path)
        return tokenizer

    def build(self, folder: str) -> TokenStore:
        """Replaces what is in `folder`, but only once all the text has been read without a fault."""
        data, shares = self.data, self.data.shares or [1.0]
        inputs = {
            name: {"stamp": storage.stamp(path), "sha256": storage.sha256(path)} for name, path in self.files.items()
        }
        with progress_bar("Checking the text", None, "bytes") as progress:
            keys = {doc.key for corpus in self.named.values() for doc in _documents([corpus], progress)}
            totals, samples = [], []
            for pool, share in zip(self.pools, shares, strict=True):
                documents = (doc for doc in _documents(pool, progress) if doc.key not in keys)
                total, sample = _survey(documents, share * (data.tokenizer.sample_bytes + data.held_out_bytes))
                totals.append(total)
                samples.append(sample)
        held_out = [] if self.named else self._hold_out(totals, samples, shares)
        keys |= {document.key for document in held_out}
        samples = [[document for document in sample if document.key not in keys] for sample in samples]
        for pool, sample in zip(self.pools, samples, strict=True):
            if not sample:
                raise InputError(f"{pool[0].label} has no document left to train on once validation is held out")
        tokenizer = self._tokenizer(samples, shares)

        storage.remove(storage.join(folder, MANIFEST))
        storage.remove(folder)
        tokenizer.save(folder)
        dtype = "<u2" if tokenizer.vocab <= 2**16 else "<u4"
        with progress_bar("Tokenizing", progress.completed, "bytes") as progress:
            sets = {name: _documents([corpus], progress) for name, corpus in self.named.items()}
            validation = {
                name: _write_shards(documents, tokenizer, dtype, folder, f"validation/{name}")
                for name, documents in (sets or {HELD_OUT: iter(held_out)}).items()
            }
            kept = [(doc for doc in _documents(pool, progress) if doc.key not in keys) for pool in self.pools]
            train = [_write_shards(pool, tokenizer, dtype, folder, f"train/{i}") for i, pool in enumerate(kept)]
        store = TokenStore(
            folder, dtype, tokenizer.vocab, tokenizer.separator, tokenizer.digest, train, validation, inputs
        )
        store.commit()
        log.info("Stored %s training tokens", format_count(sum(store.train_tokens)))
        return store
