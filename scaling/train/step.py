"""The compiled programs of a run: initialize, take a step, score a batch. All three are pure and sharded."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from scaling import plugins
from scaling.config import UNSCORED, Part
from scaling.devices.mesh import AnyMesh, abstract_params, constrain, sharding, summed_over_replicas
from scaling.model import Model, Params
from scaling.model.loss import Metrics, token_losses
from scaling.optimizers.groups import ANY_HYPERPARAMETERS, Hyperparameters, Optimizer
from scaling.train.objective import Batch, NextToken, Objective

BATCH_AXES = (None, "batch", None, None)


class State(NamedTuple):
    params: Params
    optimizer: optax.OptState


@functools.partial(jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["names"])
@dataclass(frozen=True)
class StepReport:
    """A step's metrics as one array, which is one transfer from the devices."""

    names: tuple[str, ...]
    values: Float[Array, " metrics"]

    def read(self) -> dict[str, float]:
        return dict(zip(self.names, np.asarray(self.values).tolist(), strict=True))


class Trainer:
    def __init__(self, model: Model, optimizer: Part, mesh: AnyMesh, objective: Objective | None = None) -> None:
        self.model, self.mesh, self.objective = model, mesh, objective or NextToken()
        self._parameters = self.objective.parameters(model)
        self.optimizer = Optimizer(optimizer, self._parameters, model.backend.precision)
        params: Any = abstract_params(self._parameters, mesh)
        self.abstract_state = State(
            params, jax.tree.map_with_path(self._with_sharding, self.optimizer.abstract_state())
        )
        shardings, replicated = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state), sharding([], [], mesh)
        jit = functools.partial(model.backend.jit, mesh=mesh)
        self.init = jit(self._init, out_shardings=shardings)
        self.start = jit(self._start, out_shardings=shardings, static_argnums=0)
        self.step = jit(self._step, out_shardings=(shardings, replicated), donate_argnums=0)
        self.gradients = jit(self._gradients, out_shardings=replicated)  # for checks
        self.score = jit(self._score, out_shardings=replicated)
        self.request = functools.cache(self._request)
        self._per_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def _with_sharding(self, path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        placed = sharding(self.optimizer.axes_of(path, leaf.shape), leaf.shape, self.mesh)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placed)

    def _init(
        self, hyperparameters: Hyperparameters, seed: Int[Array, ""], scale: Float[Array, ""] | float = 1
    ) -> State:
        def draw(model: Model) -> Params:
            drawn = model.init(jax.random.key(seed))
            return {name: x if model.parameters[name].group == "vector" else x * scale for name, x in drawn.items()}

        return self._start(draw, hyperparameters)

    def _start(self, make: Callable[..., Params], hyperparameters: Hyperparameters, *arguments: Any) -> State:
        """The state before the first step, with the parameters `make(model, *arguments)`."""
        params = make(self.model, *arguments)
        return State(params, self.optimizer.init(params, hyperparameters))

    def _gradients(self, params: Params, batch: Any) -> tuple[Metrics, Params]:
        rounded, loss = self.model.for_compute(params), self.objective.micro_batch_loss(self.model, batch)

        def accumulate(total: Params, rows: Any) -> tuple[Params, Metrics]:
            gradients, metrics = jax.grad(loss, has_aux=True)(rounded, rows)
            return {
                name: constrain(total[name] + x, *self._parameters[name].axes) for name, x in gradients.items()
            }, metrics

        def of_replica(micro_batches: Any) -> tuple[Metrics, Params]:
            gradients, metrics = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, params), micro_batches)
            return jax.tree.map(jnp.sum, metrics), gradients

        return summed_over_replicas(of_replica, batch)

    def _step(self, state: State, batch: Any, hyperparameters: Array, requests: Array) -> tuple[State, StepReport]:
        """The report has the objective's metrics, the gradient norm before clipping, and the highest request."""
        metrics, gradients = self._gradients(self.optimizer.gradient_point(*state), batch)
        state = State(
            *self.optimizer.update(state.params, gradients, state.optimizer, hyperparameters, metrics["loss"])
        )
        metrics |= {"gradient_norm": optax.tree.norm(gradients), "request": requests.max()}
        return state, StepReport(tuple(metrics), jnp.stack(list(metrics.values())))

    def _score(self, params: Params, batch: Batch) -> Float[Array, "micro_batches 2 time"]:
        """The summed loss and the count of scored tokens, at each position."""
        model = self.model

        def micro_batch(rows: Int[Array, "rows 2 time"]) -> Float[Array, "2 time"]:
            losses = token_losses(model.hidden(params, rows[:, 0]), model.head(params), rows[:, 1], model.backend)
            return jnp.stack([losses.sum(0), (rows[:, 1] != UNSCORED).sum(0)])

        return jax.lax.map(micro_batch, batch)

    def _request(self, level: int) -> Float[Array, " devices"]:
        """This host's request, as its devices' entries of one array."""
        return jax.make_array_from_callback(
            (self.mesh.size,), self._per_device, lambda _: np.full(1, level, np.float32)
        )

    def abstract_batch(self, micro_batches: int, rows: int) -> jax.ShapeDtypeStruct:
        shape = (micro_batches, rows, 2, self.model.config.context)
        return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding(BATCH_AXES, shape, self.mesh))

    def trace_step(self, micro_batches: int, rows: int) -> jax.stages.Traced:
        requests = jax.ShapeDtypeStruct((self.mesh.size,), jnp.float32, sharding=self._per_device)
        return self.step.trace(
            self.abstract_state, self.abstract_batch(micro_batches, rows), ANY_HYPERPARAMETERS, requests
        )


# Runs of one shape share a trainer, and with it the compiled programs.
shared_trainer = plugins.cache(16)(Trainer)
