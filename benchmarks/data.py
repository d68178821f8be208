"""Times `scaling prepare` beside SentencePiece alone, its memory up to 1 GB of text, and the loader."""

import dataclasses
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import sentencepiece

from benchmarks import timing
from scaling.config import Source
from scaling.data import store as store_module
from scaling.data.batches import TrainingRows
from scaling.data.sources import open_source
from scaling.data.store import TokenStore
from scaling.io import storage
from tests import bucket


def documents(corpus: str) -> Iterator[str]:
    return (text for part in open_source(Source(path=corpus), ".") for text in part.read())


def prepare(corpus: object, out: Path) -> timing.Usage:
    storage.remove(out)
    (study := out.with_suffix(".yaml")).write_text("data: {tokenizer: {vocab: 8192}}\nsizes: 1M\ntokens: 1M")
    return timing.command("prepare", study, "--corpus", corpus, "--out", out)


def growth(corpus: str, scratch: Path) -> None:
    """The corpus's documents over and over, each time with another first line, as one file."""
    for name, as_line in (("one.jsonl", lambda text: json.dumps({"text": text})), ("one.txt", str)):
        with open(path := scratch / name, "w", encoding="utf-8") as file:
            texts = (f"{copy}\n{text}" for copy in range(10**6) for text in documents(corpus))
            for megabytes in (100, 1000):
                while file.tell() < megabytes * 1e6:
                    print(as_line(next(texts)), file=file, flush=True)
                seconds, peak = prepare(path, scratch / "grown")
                print(f"{name}, {megabytes} MB: {megabytes / seconds:.1f} MB/s, peak {peak:.0f} MB", flush=True)
        path.unlink()


def race(corpus: str, out: Path, rounds: int) -> TokenStore:
    texts = list(documents(corpus))
    megabytes = sum(len(text.encode()) for text in texts) / 1e6

    def store() -> TokenStore:
        return TokenStore.open(str(next((out / "tokens").iterdir())))

    def alone() -> float:
        processor = sentencepiece.SentencePieceProcessor(model_proto=store().tokenizer.content)
        return megabytes / timing.timed(
            lambda: processor.encode(texts, return_type="numpy", num_threads=os.cpu_count())
        )

    sides = {"scaling prepare": lambda: megabytes / prepare(corpus, out).seconds, "SentencePiece, from memory": alone}
    timing.show(f"{megabytes:.0f} MB of {Path(corpus).name}", timing.take_turns(sides, rounds), "MB/s")
    return store()


def load(name: str, store: TokenStore, first_step: int = 0, batch: int = 128, context: int = 2048) -> None:
    start, steps = time.perf_counter(), 0
    rows = TrainingRows(store, None, context, seed=0)
    while time.perf_counter() - start < 3:
        rows.read((first_step + steps) * batch + np.arange(batch))
        if not steps:
            first = time.perf_counter() - start
        steps += 1
    rate = steps * batch * context / (time.perf_counter() - start)
    print(f"loader, {name}: {rate / 1e6:.1f}M tokens/s, first batch after {first * 1e3:.0f} ms")


if __name__ == "__main__":
    parser = timing.parser(__doc__)
    parser.add_argument("--corpus", default="books-train-*", help="in corpus/, or a whole path")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, bucket.serve() as server:
        os.environ.update(server.environment, XDG_CACHE_HOME=f"{scratch}/cache")
        growth(corpus := str(options.data / "corpus" / options.corpus), Path(scratch))
        local = race(corpus, Path(scratch, "out"), options.rounds)
        load("disk, from step 10", local, 10)
        load("disk, from step 1,000,000", local, 10**6)
        for shard in local.train[0]:
            storage.write_bytes(f"gs://bucket/{shard.file}", Path(local.folder, shard.file).read_bytes())
        server.latency = 0.03
        load("bucket at 30 ms a request, copied to the cache", dataclasses.replace(local, folder="gs://bucket"))
        store_module.MAPPED_BYTES = 0
        load("bucket at 30 ms a request, read by ranges", dataclasses.replace(local, folder="gs://bucket"))
