"""Puts a fine-tune's batches on this machine's devices."""

import jax
import numpy as np

from scaling.config import ModelConfig
from scaling.devices.axes import Axes
from scaling.devices.backend import PLAIN
from scaling.devices.mesh import AnyMesh, sharding
from scaling.finetuning.packed_batches import Costs, Packed
from scaling.model import Model
from scaling.spec.counts import flops_per_token


def costs_for(config: ModelConfig, shards: int) -> Costs:
    # What a device computes while a step compiles: some ten seconds of a CPU, or of an accelerator.
    flops = 1e12 if jax.default_backend() == "cpu" else 1e15 * jax.device_count()
    return Costs(shards, config.width, flops / flops_per_token(config), Model(config, PLAIN).is_cached)


def place(batch: Packed, mesh: AnyMesh, micro_batches: int | None = None) -> Packed:
    """Splits the rows over the devices, after a first axis of micro-batches if there are any."""

    def put(x: np.ndarray) -> jax.Array:
        axes: Axes = ["batch", *[None] * (x.ndim - 1)]
        if micro_batches:
            x, axes = x.reshape(micro_batches, -1, *x.shape[1:]), [None, *axes]
        return jax.make_array_from_callback(x.shape, sharding(axes, x.shape, mesh), x.__getitem__)

    return Packed(*map(put, batch))
