"""Puts rows of tokens on the devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from scaling.config import UNSCORED
from scaling.data.batches import TrainingRows
from scaling.spec.placement import Placement
from scaling.train.objective import Batch
from scaling.train.step import Trainer


def place_rows(
    trainer: Trainer, read_rows: Callable[[np.ndarray], np.ndarray], numbers: Int[np.ndarray, "micro_batches rows"]
) -> Batch:
    """Makes a batch from `read_rows(numbers) -> [rows, 2, time]`. Each host reads only its devices' rows."""
    shape, placed = (like := trainer.abstract_batch(*numbers.shape)).shape, like.sharding

    def rows_of(index: Any) -> np.ndarray:
        return numbers[index[:2]]

    # Devices along the tensor axis hold the same rows. One read serves all, which matters in a bucket.
    wanted = np.unique([rows_of(index) for index in placed.addressable_devices_indices_map(shape).values()])
    rows = read_rows(wanted)
    return jax.make_array_from_callback(shape, placed, lambda index: rows[wanted.searchsorted(rows_of(index))])


def training_batch(rows: TrainingRows, step: int, batch: int, trainer: Trainer, placement: Placement) -> Batch:
    def read(numbers: np.ndarray) -> np.ndarray:
        found = rows.read(step * batch + np.minimum(numbers, batch - 1))
        found[numbers >= batch, 1] = UNSCORED
        return found

    return place_rows(trainer, read, np.arange(placement.rows).reshape(placement.micro_batches, -1))
