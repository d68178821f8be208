"""One pretraining run, from wherever it stands to its result."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scaling import plugins
from scaling.config import Execution, RunSpec
from scaling.data.batches import TrainingRows
from scaling.data.store import TokenStore
from scaling.devices import hosts
from scaling.devices.backend import peak_flops
from scaling.errors import Diverged
from scaling.model import Params
from scaling.optimizers import pack_hyperparameters
from scaling.runs import checkpoint, provenance
from scaling.runs.comparability import made_from
from scaling.runs.life_cycle import carry_out, environment
from scaling.runs.planned import count_model
from scaling.runs.records import Record, RunFolder
from scaling.spec.counts import check_counts, flops_per_token
from scaling.spec.placement import Placement
from scaling.train.feeding import training_batch
from scaling.train.fingerprint import run_fingerprint
from scaling.train.loop import Job, Loop, Origin
from scaling.train.programs import run_digest
from scaling.train.setup import set_up_run
from scaling.train.step import Trainer
from scaling.train.validation import validate_on


def check_ending(training_losses: list[float], held_out_loss: float, vocab: int) -> None:
    """A run can blow up and still end on a finite loss, which would bend a law as much as a NaN would break it."""
    if not held_out_loss < 1.05 * math.log(vocab):
        raise Diverged(f"the held-out loss of {held_out_loss:.4g} is worse than guessing")
    if len(training_losses) >= 100:
        tenths = [float(np.median(part)) for part in np.array_split(training_losses, 10)]
        if tenths[-1] > 1.2 * min(tenths) + 0.2:
            raise Diverged(f"the training loss rose from {min(tenths):.3g} to {tenths[-1]:.3g} and did not come back")


def _to_log(sets: Record) -> Record:
    return {f"{key}_{name}": scores[key] for name, scores in sets.items() for key in ("loss", "bits_per_byte")}


@dataclass
class _Pretraining:
    spec: RunSpec
    store: TokenStore
    run: RunFolder
    execution: Execution
    title: str
    siblings: Sequence[RunFolder] | None

    @functools.cached_property
    def _on_devices(self) -> tuple[Trainer, Placement]:
        return set_up_run(self.spec, self.execution)

    def describe(self) -> None:
        spec, store, (trainer, placement) = self.spec, self.store, self._on_devices
        check_counts(spec.model, trainer.model.parameters)
        code = provenance.Fingerprint(
            {}, provenance.TRAINING, spec.parts, lambda: run_digest(spec, store, trainer, placement)
        )
        store.tokenizer.save(self.run.path)
        self.run.keep_plugins(spec.parts)
        self.run.describe(
            {"id": spec.id, "spec": spec.model_dump(mode="json"), "tokens": store.digest, "code": code.record()}
            | {
                "counts": count_model(spec.model),
                "platform": trainer.model.backend.platform,
                "layout": placement.record(),
            }
            | ({"model_code": provenance.of_model(spec.model).record()} if plugins.used(spec.model.parts) else {})
            | environment(spec.precision)
        )

    def _origin(self) -> Origin | None:
        """The latest checkpoint on this run's trunk that today's code would make again from today's tokens."""

        def candidates() -> list[tuple[int, str, str]]:
            return [
                (step, name, sibling.path)
                for sibling in self.siblings or ()
                if (made := sibling.description())
                for step, name in checkpoint.saved(sibling)
                if step == sibling.spec().fork_step <= min(self.spec.fork_step, self.spec.schedule.steps - 1)
                and not run_fingerprint(sibling.spec(), self.store, made).changes_since(made_from(made))
            ]

        if not self.siblings or not (found := hosts.from_leader(candidates)):
            return None
        step, name, path = max(found)
        return Origin(RunFolder(path), step, name)

    def _validate(self, params: Params) -> Record:
        trainer, placement = self._on_devices
        sets = self.store.validation.items()
        return {name: validate_on(shards, self.store, trainer, params, placement) for name, shards in sets}

    def _job(self) -> Job:
        spec, (trainer, placement) = self.spec, self._on_devices
        rows = TrainingRows(self.store, spec.data.shares, spec.model.context, spec.seed, spec.unique_tokens)
        return Job(
            title=self.title,
            trainer=trainer,
            optimizer=spec.optimizer,
            schedule=spec.schedule,
            init=lambda: trainer.init(pack_hyperparameters(spec.optimizer), spec.seed, spec.init_scale),
            batch=lambda step: training_batch(rows, step, spec.batch, trainer, placement),
            batch_tokens=spec.batch_tokens,
            validate=lambda params: _to_log(self._validate(params)),
            diverged_above=4 * math.log(spec.model.vocab),
            peak_rate=peak_flops(trainer.model.backend) / flops_per_token(spec.model),
            kept_steps=() if self.siblings is None else (spec.fork_step,),
            origin=self._origin(),
        )

    def train(self, claim: int) -> Record:
        spec = self.spec
        self._loop = loop = Loop(self._job(), self.run, claim, self.execution)
        try:
            loop.train()
            sets = self._validate(loop.state.params)
            if broken := [name for name, scores in sets.items() if not math.isfinite(scores["loss"])]:
                raise Diverged(f"the loss on {broken[0]} is not finite")
            # A sound model may be worse than guessing on a set in another language, or after learning a text by heart.
            on_own_kind = not (spec.data.validation or spec.unique_tokens)
            own_loss = sets[spec.data.main_validation]["loss"] if on_own_kind else loop.metrics.rows[-1]["loss"]
            check_ending([row["loss"] for row in loop.metrics.rows], own_loss, spec.model.vocab)
            result: Record = {"status": "done", "validation": sets}
            loop.metrics.amend(_to_log(sets))
        except Diverged as error:
            result = {"status": "diverged", "reason": str(error)}
        loop.flush()
        return result | {
            "seconds": round(loop.seconds, 2),
            "tokens_per_second": round(loop.tokens_per_second),
            "mfu": round(loop.tokens_per_second / loop.job.peak_rate, 4),
            "layout": self._on_devices[1].record(),
        }

    def clean_up(self, result: Record) -> None:
        if result["status"] == "done":
            checkpoint.prune(self.run, self.spec.schedule.steps, 1, self._loop.stays)


def pretrain(
    spec: RunSpec,
    store: TokenStore,
    run: RunFolder,
    execution: Execution,
    title: str,
    siblings: Sequence[RunFolder] | None = None,
) -> Record:
    """In a branched study, `siblings` are the other runs on this one's trunk."""
    work = _Pretraining(spec, store, run, execution, title, siblings)
    return carry_out(run, spec.precision, work.describe, work.train, work.clean_up)
