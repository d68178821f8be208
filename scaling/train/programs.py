"""The programs that a run compiles, and the fingerprint that says whether today's code would train it the same way."""

import contextlib

import jax

from scaling.config import Execution, RunSpec
from scaling.data.batches import ValidationRows
from scaling.data.store import TokenStore
from scaling.devices.backend import Backend
from scaling.devices.jaxpr_digest import program_digest
from scaling.devices.mesh import abstract_mesh
from scaling.model import Model
from scaling.optimizers import pack_hyperparameters
from scaling.runs.records import Record
from scaling.spec.placement import Placement
from scaling.train.objective import NextToken
from scaling.train.setup import set_up_run
from scaling.train.step import Trainer, shared_trainer
from scaling.train.validation import micro_batches_for

_SCHEDULE_POINTS = 1000


def _trace(spec: RunSpec, store: TokenStore, trainer: Trainer, placement: Placement) -> list[jax.stages.Traced]:
    windows = (ValidationRows(store, shards, spec.model.context) for shards in store.validation.values())
    batches = (trainer.abstract_batch(micro_batches_for(rows, placement), placement.micro_rows) for rows in windows)
    return [
        trainer.init.trace(pack_hyperparameters(spec.optimizer), spec.seed, spec.init_scale),
        trainer.trace_step(placement.micro_batches, placement.micro_rows),
        *(trainer.score.trace(trainer.abstract_state.params, batch) for batch in batches),
    ]


def compile_run(spec: RunSpec, store: TokenStore, execution: Execution) -> None:
    """Compiles what `pretrain` will call, and runs none of it."""
    for program in _trace(spec, store, *set_up_run(spec, execution)):
        program.lower().compile()


def run_digest(spec: RunSpec, store: TokenStore, trainer: Trainer, placement: Placement) -> str:
    """Of the run's programs, and of the numbers that traced files work out for them."""
    steps, warmup = spec.schedule.steps, spec.schedule.warmup_steps
    points = {*range(0, steps, -(-steps // _SCHEDULE_POINTS)), warmup // 2, warmup, spec.fork_step, steps - 1}
    schedule = [pack_hyperparameters(spec.optimizer, spec.schedule.factor(step)).tolist() for step in sorted(points)]
    programs = [program.jaxpr for program in _trace(spec, store, trainer, placement)]
    return program_digest(programs, schedule, spec.data.shares, spec.data.main_validation, spec.tokens, placement.rows)


def digest_as_started(spec: RunSpec, store: TokenStore, description: Record) -> str:
    """With today's code, for the devices that the run started on, which need not be here. Empty if that fails."""
    with contextlib.suppress(Exception):  # an earlier release did not record them, and a GPU's kernels need a GPU
        placement = Placement.from_record(description["layout"])
        model = Model(
            spec.model, Backend(description["platform"], description["precision"]), placement.remat, placement.unroll
        )
        trainer = shared_trainer(model, spec.optimizer.name, abstract_mesh(placement.mesh), NextToken(spec.loss_terms))
        return run_digest(spec, store, trainer, placement)
    return ""
