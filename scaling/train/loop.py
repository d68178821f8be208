"""The loop around the compiled step: feeding it, logging, saving, and stopping cleanly."""

import collections
import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from scaling.config import Execution, OptimizerConfig, Schedule
from scaling.devices import hosts, signals
from scaling.errors import Diverged
from scaling.io import storage
from scaling.io.progress import Progress, progress_bar
from scaling.io.threads import map_ahead
from scaling.model import Params
from scaling.optimizers import pack_hyperparameters
from scaling.runs import checkpoint
from scaling.runs.records import REPORT_SECONDS, Record, RunFolder
from scaling.train.metrics_log import MetricsLog
from scaling.train.step import State, StepReport, Trainer

log = logging.getLogger(__name__)

# Each host's request to save or stop is reduced inside the training step, so all hosts act at the same step.
CARRY_ON, FLUSH, SAVE, STOP = range(4)
_LAG = 2  # steps in flight before the oldest one's loss is read, so that the devices never wait for the host
_PREFETCH = 4


@dataclass(frozen=True)
class Origin:
    """Another run's checkpoint, which holds the very state that this run would have at that step."""

    run: RunFolder
    step: int
    checkpoint: str


@dataclass(frozen=True)
class Job:
    """What is trained: all that the loop needs to know about it."""

    title: str
    trainer: Trainer
    optimizer: OptimizerConfig
    schedule: Schedule
    init: Callable[[], State]
    batch: Callable[[int], Any]  # of a step, on the devices
    batch_tokens: int
    validate: Callable[[Params], Record]  # numbers to log
    diverged_above: float  # a training loss
    peak_rate: float  # tokens per second at an MFU of 100%
    kept_steps: Collection[int] = ()  # saved, and never pruned
    origin: Origin | None = None  # where to start, in place of `init`
    ends_with_optimizer: bool = True  # without it, the last checkpoint is a third of the size, and no Loop opens it


class Loop:
    def __init__(self, job: Job, run: RunFolder, claim: int, execution: Execution) -> None:
        self.job, self.run, self.claim, self.execution = job, run, claim, execution
        self.step, restored = checkpoint.restore_newest(run, job.trainer.abstract_state)
        if restored is not None:
            log.info("%s: resuming at step %d", job.title, self.step)
        elif job.origin:
            self.step, restored = self._branch(job.origin)
        self.state: State = job.init() if restored is None else restored
        self.metrics = MetricsLog(run, self.step, hosts.is_leader())
        self.saver = checkpoint.Saver(run, claim, execution.keep_last, self.stays)
        self._log_every = execution.log_every or -(-job.schedule.steps // 500)
        self._in_flight: collections.deque[tuple[int, StepReport]] = collections.deque()
        self._flushed_at = self._saved_at = time.monotonic()
        self._started = self._saved_at - (self.metrics.rows[-1]["seconds"] if self.metrics.rows else 0)
        self.tokens_per_second = 0.0

    def _branch(self, origin: Origin) -> tuple[int, State | None]:
        step, state = checkpoint.restore_first(
            origin.run, [(origin.step, origin.checkpoint)], self.job.trainer.abstract_state
        )
        hosts.from_leader(lambda: self.run.write_metrics([row for row in origin.run.metrics() if row["step"] <= step]))
        return step, state

    def stays(self, step: int) -> bool:
        """Whether this step's checkpoint is kept for good."""
        every = self.execution.keep_every
        return step in self.job.kept_steps or bool(every and step % every == 0)

    @property
    def seconds(self) -> float:
        """Spent on the steps that count: not on those lost to a kill."""
        return time.monotonic() - self._started

    def _request(self) -> int:
        now = time.monotonic()
        if signals.stop_requested():
            return STOP
        if now - self._saved_at > self.execution.save_seconds:
            return SAVE
        return FLUSH if now - self._flushed_at > REPORT_SECONDS else CARRY_ON

    def _settle(self, leave: int, progress: Progress) -> int:
        """Reads the results of all but the last few steps, and gives the highest request among them."""
        job, request = self.job, CARRY_ON
        while len(self._in_flight) > leave:
            step, report = self._in_flight.popleft()
            values = report.read()
            loss, norm, asked = values["loss"], values["gradient_norm"], values.pop("request")
            if not (loss < job.diverged_above and math.isfinite(norm)):
                raise Diverged(f"at step {step} the loss was {loss:.4g} and the gradient norm {norm:.4g}")
            request = max(request, int(asked))
            progress.advance(job.batch_tokens)
            if step % self._log_every == 0 or step == job.schedule.steps or self._validates_at(step):
                self.tokens_per_second, progress.note = progress.rate, f"loss {loss:.3f}"
                self.metrics.add(
                    {
                        "step": step,
                        "tokens": step * job.batch_tokens,
                        **{name: value for name, value in values.items() if math.isfinite(value)},
                        "rate": job.optimizer.rate * job.schedule.factor(step - 1),
                        "seconds": round(self.seconds, 3),
                        "mfu": round(self.tokens_per_second / job.peak_rate, 4),
                    }
                )
        return request

    def _validates_at(self, step: int) -> bool:
        every = self.execution.validate_every
        return bool(every and step % every == 0 and step < self.job.schedule.steps)

    def flush(self, stopped: bool = False) -> None:
        def write() -> None:
            mfu = self.tokens_per_second / self.job.peak_rate
            # For each file, since a worker may be suspended between two of them while a newer one ends the run.
            with storage.guarded(lambda: self.run.check_claim(self.claim)):
                self.metrics.flush()
                self.run.report_progress({"step": self.step, "time": time.time(), "mfu": mfu, "stopped": stopped})

        hosts.from_leader(write)
        self._flushed_at = time.monotonic()

    def _save(self) -> None:
        self.flush()  # first, so that no checkpoint is ahead of the metrics
        is_whole = self.job.ends_with_optimizer or self.step < self.job.schedule.steps
        self.saver.save(self.step, self.state if is_whole else self.state._replace(optimizer={}))
        self._saved_at = time.monotonic()

    def train(self) -> None:
        """Returns once the last step is taken and its checkpoint is whole."""
        job, steps = self.job, self.job.schedule.steps
        save_every = self.execution.save_every or steps
        self.flush()
        with (
            contextlib.closing(self.saver),
            progress_bar(
                job.title, steps * job.batch_tokens, "tokens", self.step * job.batch_tokens, job.peak_rate
            ) as bar,
        ):
            for batch in map_ahead(job.batch, range(self.step, steps), _PREFETCH):
                hyperparameters = pack_hyperparameters(job.optimizer, job.schedule.factor(self.step))
                asking = job.trainer.request(self._request())
                self.state, report = job.trainer.step(self.state, batch, hyperparameters, asking)
                self.step += 1
                report.values.copy_to_host_async()
                self._in_flight.append((self.step, report))
                request = self._settle(_LAG, bar)
                if self.step == steps or self.step % save_every == 0 or self.stays(self.step):
                    request = max(request, SAVE)
                if request or self._validates_at(self.step):
                    request = max(request, self._settle(0, bar))
                if self._validates_at(self.step):
                    self.metrics.amend(job.validate(self.state.params))
                if request >= SAVE:
                    self._save()
                elif request == FLUSH:
                    self.flush()
                if request == STOP:
                    break
            self.saver.wait()
        if self.step < steps:
            self.flush(stopped=True)
            log.info("%s: saved at step %d", job.title, self.step)
            raise signals.interruption()
