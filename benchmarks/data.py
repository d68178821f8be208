"""Times preparing a corpus beside SentencePiece alone, and the loader on a disk and in a slow bucket.

python -m benchmarks.data CORPUS
"""

import argparse
import dataclasses
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import sentencepiece

from scaling import storage
from scaling.config import DataConfig, Source
from scaling.data import store as store_module
from scaling.data.batches import TrainingRows
from scaling.data.prepare import Preparation
from scaling.data.sources import open_source
from scaling.data.store import TokenStore
from tests import bucket


def prepare(corpus: str, folder: str) -> TokenStore:
    start = time.perf_counter()
    Preparation(DataConfig(sources=corpus, tokenizer={"vocab": 8192}), ".", folder).build(folder)
    seconds, store = time.perf_counter() - start, TokenStore.open(folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    texts = [text for part in open_source(Source(path=corpus), ".") for text in part.read()]
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    start = time.perf_counter()
    sentencepiece.SentencePieceProcessor(model_proto=store.tokenizer.content).encode(texts, num_threads=os.cpu_count())
    alone = megabytes / (time.perf_counter() - start)
    print(f"prepare, with reading and training the tokenizer: {megabytes / seconds:.1f} MB/s, peak {peak:.0f} MB")
    print(f"SentencePiece encoding the same {megabytes:.0f} MB from memory: {alone:.1f} MB/s")
    return store


def load(name: str, store: TokenStore, first_step: int = 0, batch: int = 128, context: int = 2048) -> None:
    start, steps = time.perf_counter(), 0
    rows = TrainingRows(store, None, context, seed=0)
    while time.perf_counter() - start < 5:
        rows.read((first_step + steps) * batch + np.arange(batch))
        if not steps:
            first = time.perf_counter() - start
        steps += 1
    rate = steps * batch * context / (time.perf_counter() - start)
    print(f"loader, {name}: {rate / 1e6:.1f}M tokens/s, first batch after {first * 1e3:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus")
    with tempfile.TemporaryDirectory() as scratch, bucket.serve() as server:
        os.environ.update(server.environment, XDG_CACHE_HOME=f"{scratch}/cache")
        local = prepare(parser.parse_args().corpus, f"{scratch}/store")
        load("disk, from step 10", local, 10)
        load("disk, from step 1,000,000", local, 10**6)
        for shard in local.train[0]:
            storage.write_bytes(f"gs://bucket/{shard.file}", Path(local.folder, shard.file).read_bytes())
        server.latency = 0.03
        load("bucket at 30 ms a request, copied to the cache", dataclasses.replace(local, folder="gs://bucket"))
        store_module.MAPPED_BYTES = 0
        load("bucket at 30 ms a request, read by ranges", dataclasses.replace(local, folder="gs://bucket"))
