"""Times the trainer's own step on random tokens."""

import statistics
import time
from typing import Any

import jax
import numpy as np

from scaling.config import UNSCORED, Execution, ModelConfig
from scaling.devices import hosts
from scaling.devices.backend import describe_devices, peak_flops
from scaling.optimizers import pack_hyperparameters
from scaling.spec.counts import count_parameters, flops_per_token
from scaling.spec.recipe import Recipe, choose_optimizer
from scaling.train.feeding import place_rows
from scaling.train.setup import set_up


class StepTimer:
    def __init__(self, model: ModelConfig, batch: int, recipe: Recipe, execution: Execution) -> None:
        start = time.perf_counter()
        optimizer = choose_optimizer(recipe, model, batch)
        self.trainer, self.placement = set_up(
            model, optimizer.name, batch, recipe.precision, execution, recipe.loss_terms
        )
        tokens = np.random.default_rng(0).integers(0, model.vocab, (8, self.placement.rows, 2, model.context), np.int32)
        tokens[:, batch:, 1] = UNSCORED
        numbers = np.arange(self.placement.rows).reshape(self.placement.micro_batches, -1)
        self._batches = [place_rows(self.trainer, rows.__getitem__, numbers) for rows in tokens]
        # A low learning rate, so that the weights stay ordinary however long this runs.
        self._hyperparameters = pack_hyperparameters(optimizer, 0.1)
        self._state, self._steps, self._batch_tokens = (
            self.trainer.init(self._hyperparameters, 0),
            0,
            batch * model.context,
        )
        self.tokens_per_second(1)
        self.compile_seconds = time.perf_counter() - start

    def compiled(self) -> jax.stages.Compiled:
        return self.trainer.trace_step(self.placement.micro_batches, self.placement.micro_rows).lower().compile()

    def mfu(self, tokens_per_second: float) -> float:
        return tokens_per_second * flops_per_token(self.trainer.model.config) / peak_flops(self.trainer.model.backend)

    def tokens_per_second(self, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            batch = self._batches[self._steps % len(self._batches)]
            self._state, _ = self.trainer.step(self._state, batch, self._hyperparameters, self.trainer.request(0))
            self._steps += 1
        jax.block_until_ready(self._state)
        return steps * self._batch_tokens / (time.perf_counter() - start)


def bench(model: ModelConfig, batch: int, recipe: Recipe, execution: Execution, seconds: float) -> dict[str, Any]:
    """The median of five rounds that together take about `seconds`. Compiling is left out."""
    timer = StepTimer(model, batch, recipe, execution)
    first_rate = timer.tokens_per_second(2)
    steps = hosts.from_leader(lambda: max(1, round(seconds / 5 * first_rate / (batch * model.context))))
    rates = [timer.tokens_per_second(steps) for _ in range(5)]
    rate, backend = statistics.median(rates), timer.trainer.model.backend
    return {
        "tokens_per_second": rate,
        "tokens_per_second_range": [min(rates), max(rates)],
        "mfu": timer.mfu(rate),
        "mfu_counts": "every matrix product, with causal attention halved",
        "flops_per_token": flops_per_token(model),
        "peak_flops": peak_flops(backend),
        "params": count_parameters(model).total,
        "optimizer": timer.trainer.optimizer.part.name,
        "precision": backend.precision,
        "layout": timer.placement.record(),
        "compile_seconds": timer.compile_seconds,
        "hardware": describe_devices(),
        "jax": jax.__version__,
    }
