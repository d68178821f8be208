"""One pretraining run, from wherever it stands to its result."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from scaling.config import UNSCORED, Execution, RunSpec
from scaling.data.batches import TrainingRows, ValidationRows
from scaling.data.store import TokenStore
from scaling.devices import hosts
from scaling.devices.backend import describe_devices, peak_flops
from scaling.model import Params
from scaling.runs import checkpoint, provenance
from scaling.runs.records import Record, RunFolder
from scaling.spec.counts import flops_per_token
from scaling.spec.placement import Layout
from scaling.train.loop import Diverged, Job, Loop, Origin
from scaling.train.setup import set_up
from scaling.train.step import Batch, State, Trainer
from scaling.train.validation import micro_batches_for, validate_on


def training_batch(rows: TrainingRows, step: int, batch: int, trainer: Trainer, layout: Layout) -> Batch:
    def read(numbers: np.ndarray) -> np.ndarray:
        found = rows.read(step * batch + np.minimum(numbers, batch - 1))
        found[numbers >= batch, 1] = UNSCORED
        return found

    return trainer.place(read, np.arange(layout.rows).reshape(layout.micro_batches, -1))


def check_ending(training_losses: list[float], held_out_loss: float, vocab: int) -> None:
    """A run can blow up and still end on a finite loss, which would bend a law as much as a NaN would break it."""
    if not held_out_loss < 1.05 * math.log(vocab):
        raise Diverged(f"the held-out loss of {held_out_loss:.4g} is worse than guessing")
    if len(training_losses) >= 100:
        tenths = [float(np.median(part)) for part in np.array_split(training_losses, 10)]
        if tenths[-1] > 1.2 * min(tenths) + 0.2:
            raise Diverged(f"the training loss rose from {min(tenths):.3g} to {tenths[-1]:.3g} and did not come back")


def _origin(spec: RunSpec, store: TokenStore, siblings: Sequence[RunFolder]) -> Origin | None:
    """The latest checkpoint on this run's trunk that today's code made from today's tokens."""

    def candidates() -> list[tuple[int, str, str]]:
        return [
            (step, name, sibling.path)
            for sibling in siblings
            if (made := sibling.description())
            and (made["tokens"], made["code"]) == (store.digest, provenance.code_digests())
            for step, name in checkpoint.saved(sibling)
            if step == sibling.spec().fork_step <= min(spec.fork_step, spec.schedule.steps - 1)
        ]

    if not siblings or not (found := hosts.from_leader(candidates)):
        return None
    step, name, path = max(found)
    return Origin(RunFolder(path), step, name)


def _initial_state(spec: RunSpec, trainer: Trainer) -> State:
    state = trainer.init(spec.seed)
    if spec.init_scale == 1:
        return state
    drawn = [name for name in state.params if trainer.optimizer.rate_of(name) != "vector_rate"]
    return state._replace(params=state.params | {name: state.params[name] * spec.init_scale for name in drawn})


def compile_run(spec: RunSpec, store: TokenStore, execution: Execution) -> None:
    """Compiles what `pretrain` will call, and runs none of it."""
    trainer, layout = set_up(spec.model, spec.optimizer.name, spec.batch, spec.precision, execution)
    trainer.init.lower(spec.seed).compile()
    trainer.lower_step(layout.micro_batches, layout.micro_rows).compile()
    for shards in store.validation.values():
        micro_batches = micro_batches_for(ValidationRows(store, shards, spec.model.context), layout)
        trainer.score.lower(
            trainer.abstract_state.params, trainer.abstract_batch(micro_batches, layout.micro_rows)
        ).compile()


def pretrain(
    spec: RunSpec,
    store: TokenStore,
    run: RunFolder,
    execution: Execution,
    title: str,
    siblings: Sequence[RunFolder] | None = None,
) -> Record:
    """In a branched study, `siblings` are the other runs on this one's trunk."""
    trainer, layout = set_up(spec.model, spec.optimizer.name, spec.batch, spec.precision, execution)
    rows = TrainingRows(store, spec.data.shares, spec.model.context, spec.seed, spec.unique_tokens)

    def start() -> int:
        claim = run.claim()
        store.tokenizer.save(run.path)
        run.describe(spec, store.digest, provenance.code_digests())
        return claim

    def validate(params: Params) -> Record:
        return {name: validate_on(shards, store, trainer, params, layout) for name, shards in store.validation.items()}

    def to_log(sets: Record) -> Record:
        return {f"{key}_{name}": scores[key] for name, scores in sets.items() for key in ("loss", "bits_per_byte")}

    job = Job(
        title=title,
        trainer=trainer,
        optimizer=spec.optimizer,
        schedule=spec.schedule,
        init=lambda: _initial_state(spec, trainer),
        batch=lambda step: training_batch(rows, step, spec.batch, trainer, layout),
        batch_tokens=spec.batch_tokens,
        validate=lambda params: to_log(validate(params)),
        diverged_above=4 * math.log(spec.model.vocab),
        peak_rate=peak_flops(trainer.model.backend) / flops_per_token(spec.model),
        kept_steps=() if siblings is None else (spec.fork_step,),
        origin=_origin(spec, store, siblings or ()),
    )
    loop = Loop(job, run, hosts.from_leader(start), execution)
    try:
        loop.train()
        sets = validate(loop.state.params)
        if broken := [name for name, scores in sets.items() if not math.isfinite(scores["loss"])]:
            raise Diverged(f"the loss on {broken[0]} is not finite")
        # A sound model may be worse than guessing on a set in another language, or after learning a text by heart.
        on_own_kind = not (spec.data.validation or spec.unique_tokens)
        own_loss = sets[spec.data.main_validation]["loss"] if on_own_kind else loop.metrics.rows[-1]["loss"]
        check_ending([row["loss"] for row in loop.metrics.rows], own_loss, spec.model.vocab)
        result: Record = {"status": "done", "validation": sets}
        loop.metrics.amend(to_log(sets))
    except Diverged as error:
        result = {"status": "diverged", "reason": str(error)}
    loop.flush()
    result |= {
        "seconds": round(loop.seconds, 2),
        "tokens_per_second": round(loop.tokens_per_second),
        "mfu": round(loop.tokens_per_second / job.peak_rate, 4),
        "precision": trainer.model.backend.precision,
        "layout": dataclasses.asdict(layout),
        "hardware": describe_devices(),
        "software": provenance.software(),
    }

    def finish() -> None:
        run.finish(result)
        if result["status"] == "done":
            checkpoint.prune(run, spec.schedule.steps, 1, loop.stays)

    hosts.from_leader(finish)
    return result
