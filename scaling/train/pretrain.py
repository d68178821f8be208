"""One pretraining run, from wherever it stands to its result."""

import dataclasses
import math

import numpy as np

from scaling import checkpoint, hosts, provenance
from scaling.accounting import flops_per_token
from scaling.backend import describe_devices, peak_flops
from scaling.config import UNSCORED, Execution, RunSpec
from scaling.data.batches import TrainingRows
from scaling.data.store import TokenStore
from scaling.layout import Layout
from scaling.model import Params
from scaling.records import Record, RunFolder
from scaling.train.loop import Diverged, Job, Loop
from scaling.train.setup import set_up
from scaling.train.step import Batch, Trainer
from scaling.train.validation import validate_on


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


def pretrain(spec: RunSpec, store: TokenStore, run: RunFolder, execution: Execution, title: str) -> Record:
    trainer, layout = set_up(spec.model, spec.optimizer.name, spec.batch, spec.precision, execution)
    rows = TrainingRows(store, spec.data.shares, spec.model.context, spec.seed)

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
        init=lambda: trainer.init(spec.seed),
        batch=lambda step: training_batch(rows, step, spec.batch, trainer, layout),
        batch_tokens=spec.batch_tokens,
        validate=lambda params: to_log(validate(params)),
        diverged_above=4 * math.log(spec.model.vocab),
        peak_rate=peak_flops(trainer.model.backend) / flops_per_token(spec.model),
    )
    loop = Loop(job, run, hosts.from_leader(start), execution)
    try:
        loop.train()
        sets = validate(loop.state.params)
        if broken := [name for name, scores in sets.items() if not math.isfinite(scores["loss"])]:
            raise Diverged(f"the loss on {broken[0]} is not finite")
        # A named set may be of another language, where a sound model is worse than guessing.
        own_loss = loop.metrics.rows[-1]["loss"] if spec.data.validation else sets[spec.data.main_validation]["loss"]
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
