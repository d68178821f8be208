"""A base model and its examples as a job for the pretraining loop."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from scaling.config import Execution, ModelConfig, OptimizerConfig
from scaling.devices import hosts, signals
from scaling.devices.backend import choose_backend, peak_flops
from scaling.devices.mesh import abstract_params, make_mesh
from scaling.errors import Diverged
from scaling.evaluate.task import Task
from scaling.finetuning.examples import Encoded
from scaling.finetuning.options import Finetuning
from scaling.finetuning.packed_batches import Batches, Packed
from scaling.finetuning.sharding import costs_for, place
from scaling.finetuning.task_head import TaskObjective, with_head
from scaling.inference.stored import StoredModel
from scaling.model import Model, Params
from scaling.optimizers import pack_hyperparameters
from scaling.runs import checkpoint
from scaling.runs.records import RunFolder
from scaling.spec.counts import flops_per_token
from scaling.spec.placement import choose_placement
from scaling.train.loop import Job, Loop
from scaling.train.setup import this_machine
from scaling.train.step import State, shared_trainer


def _first_params(model: Model, pretrained: Params | None, seed: Array, draws: Array | None) -> Params:
    if pretrained is not None:
        return pretrained if draws is None else with_head(model, pretrained, draws)
    params = model.init(jax.random.key(seed))
    # Of these the head alone is new: a fresh model has rows for the new tokens already.
    return params if draws is None else with_head(model, params, draws) | params


def check_ending(losses: Sequence[float], batch: int) -> None:
    """A learning rate that is far too high can wreck a model and still leave its loss finite."""
    count = -(-16 // batch)  # steps with enough examples to tell
    start, end = np.mean(losses[:count]), np.median(losses[-max(3 * count, len(losses) // 10) :])
    if len(losses) > count and end > 1.2 * start + 0.2:
        raise Diverged(f"the training loss rose from {start:.3g} to {end:.3g}")


class Training:
    """What the trials of a fine-tune share: all but the learning rate. `settings` come from `for_model`."""

    def __init__(
        self,
        base: StoredModel,
        config: ModelConfig,
        task: Task,
        examples: Sequence[Encoded],
        settings: Finetuning,
        execution: Execution,
    ) -> None:
        self.base, self.settings, self.execution = base, settings, execution
        self.objective = objective = TaskObjective.of(task, settings.aux_weight, settings.dropout or 0)
        machine, mesh = this_machine(settings.precision), execution.mesh
        shards = max(1, machine.devices // mesh.tensor) if mesh else machine.devices
        costs = costs_for(config, shards)
        self.batches = Batches(examples, settings.batch, settings.epochs, settings.seed, costs)
        optimizer = settings.optimizer_at(settings.rate[0], config).name
        as_rows = config.model_copy(update={"context": self.batches.longest_row})
        placement = choose_placement(as_rows, optimizer, self.batches.rows, execution, machine)
        # Unrolled layers take longer to compile, which only a long run wins back.
        unroll = placement.unroll and self.batches.tokens > costs.compile_tokens
        self.placement = placement = dataclasses.replace(placement, unroll=unroll)
        model = Model(config, choose_backend(settings.precision), placement.remat, placement.unroll)
        self.trainer = shared_trainer(model, optimizer, make_mesh(placement.mesh), objective)

    def first_state(self, optimizer: OptimizerConfig) -> State:
        model, seed, pretrained = self.trainer.model, self.settings.seed, None
        if not self.settings.from_scratch:
            parameters = Model(self.base.config, model.backend).parameters
            pretrained = self.base.read(abstract_params(parameters, self.trainer.mesh))
        draws = self.objective.draws(model, seed) if self.objective.outputs else None
        return self.trainer.start(_first_params, pack_hyperparameters(optimizer), pretrained, seed, draws)

    def batch(self, step: int) -> Packed:
        return place(self.batches.packed(step, self.placement.rows), self.trainer.mesh, self.placement.micro_batches)

    def job(self, title: str, rate: float) -> Job:
        model, batches = self.trainer.model, self.batches
        # Attention is left out of the count, and so is the language model's head where it does not run.
        counted = model.config.model_copy(update={"context": 1} | ({} if self.objective.aux_weight else {"vocab": 1}))
        optimizer = self.settings.optimizer_at(rate, model.config)
        return Job(
            title=title,
            trainer=self.trainer,
            optimizer=optimizer,
            schedule=self.settings.schedule(batches.steps),
            init=lambda: self.first_state(optimizer),
            batch=self.batch,
            batch_tokens=round(batches.tokens / batches.steps),
            validate=lambda params: {},
            diverged_above=4 * math.log(model.config.vocab) * (1 + self.objective.aux_weight),
            peak_rate=peak_flops(model.backend) / flops_per_token(counted),
            ends_with_optimizer=False,
        )

    def run(self, title: str, rate: float, run: RunFolder, claim: int) -> None:
        """Trains from wherever `run` stands, and leaves it with one checkpoint: the last step's parameters."""
        steps = self.batches.steps
        if steps not in dict(hosts.from_leader(lambda: checkpoint.saved(run))):
            with signals.deferred():
                Loop(self.job(title, rate), run, claim, self.execution).train()
                hosts.stop_if_asked()
        hosts.from_leader(lambda: checkpoint.prune(run, steps, 1, lambda step: False))
        check_ending([row["loss"] for row in hosts.from_leader(run.metrics)], self.settings.batch)
