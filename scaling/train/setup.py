"""Puts a run's settings on this machine's devices."""

import jax

from scaling.config import Execution, ModelConfig, Part, Precision, RunSpec
from scaling.devices.backend import choose_backend, device_memory
from scaling.devices.mesh import make_mesh
from scaling.model import Model
from scaling.spec.placement import Machine, Placement, choose_placement
from scaling.train.objective import NextToken
from scaling.train.step import Trainer, shared_trainer


def this_machine(precision: Precision) -> Machine:
    backend = choose_backend(precision)
    return Machine(backend.platform, jax.device_count(), device_memory(), backend.dtype.itemsize)


def set_up(
    model: ModelConfig,
    optimizer: Part,
    batch: int,
    precision: Precision,
    execution: Execution,
    terms: tuple[Part, ...] = (),
) -> tuple[Trainer, Placement]:
    placement = choose_placement(model, optimizer, batch, execution, this_machine(precision))
    decoder = Model(model, choose_backend(precision), placement.remat, placement.unroll)
    return shared_trainer(decoder, optimizer, make_mesh(placement.mesh), NextToken(terms)), placement


def set_up_run(spec: RunSpec, execution: Execution) -> tuple[Trainer, Placement]:
    return set_up(spec.model, spec.optimizer.name, spec.batch, spec.precision, execution, spec.loss_terms)
