"""Held-out loss and bits per byte."""

import math
from collections.abc import Sequence

import numpy as np

from scaling.data.batches import ValidationRows
from scaling.data.store import Shard, TokenStore
from scaling.model import Params
from scaling.runs.records import Record
from scaling.spec.placement import Placement
from scaling.train.feeding import place_rows
from scaling.train.step import Trainer

_MICRO_BATCHES = 16  # per dispatch


def micro_batches_for(windows: ValidationRows, placement: Placement) -> int:
    return min(_MICRO_BATCHES, -(-windows.rows // placement.micro_rows))


def validate_on(
    shards: Sequence[Shard], store: TokenStore, trainer: Trainer, params: Params, placement: Placement
) -> Record:
    windows = ValidationRows(store, shards, trainer.model.config.context)
    numbers = np.arange(micro_batches_for(windows, placement) * placement.micro_rows).reshape(-1, placement.micro_rows)
    sums = [
        trainer.score(params, place_rows(trainer, windows.read, start + numbers))
        for start in range(0, windows.rows, numbers.size)
    ]
    nats, counts = sum(np.asarray(part, np.float64).sum(0) for part in sums)  # type: ignore[misc]
    text_bytes = sum(shard.text_bytes for shard in shards)
    return {
        "loss": float(nats.sum() / counts.sum()),
        "bits_per_byte": float(nats.sum() / math.log(2) / text_bytes),
        "tokens": int(counts.sum()),
        "bytes": text_bytes,
        "loss_by_position": [
            round(float(n / count), 5) if count else None for n, count in zip(nats, counts, strict=True)
        ],
    }
