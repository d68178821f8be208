"""Puts a run's settings on this machine's devices."""

import jax

from scaling.config import Execution, ModelConfig, Precision
from scaling.devices.backend import choose_backend, device_memory
from scaling.devices.mesh import make_mesh
from scaling.model import Model
from scaling.spec.placement import Layout, Machine, choose_layout
from scaling.train.step import Trainer, shared_trainer


def this_machine(precision: Precision) -> Machine:
    backend = choose_backend(precision)
    return Machine(backend.platform, jax.device_count(), device_memory(), backend.dtype.itemsize)


def set_up(
    model: ModelConfig, optimizer: str, batch: int, precision: Precision, execution: Execution
) -> tuple[Trainer, Layout]:
    layout = choose_layout(model, optimizer, batch, execution, this_machine(precision))
    decoder = Model(model, choose_backend(precision), layout.remat, layout.unroll)
    return shared_trainer(decoder, optimizer, make_mesh(layout.mesh)), layout
