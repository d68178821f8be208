"""The compiled programs of a run: initialize, take a step, score a batch. All three are pure and sharded."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from scaling.config import UNSCORED
from scaling.devices.mesh import AXES, AnyMesh, Axes, abstract_params, constrain, sharding, summed_over_replicas
from scaling.model import Model, Params, summed_loss, token_losses
from scaling.train.optimizer import Hyperparameters, Optimizer


class State(NamedTuple):
    params: Params
    optimizer: dict[str, Any]


# A row's inputs and its targets travel as one array: one transfer a step.
Batch = Int[Array, "micro_batches rows 2 time"]
BATCH_AXES = (None, "batch", None, None)


class Objective(Protocol):
    """What a trainer minimizes. Its batch is any tree of arrays whose first axis is the micro-batches."""

    def layout(self, model: Model) -> dict[str, tuple[tuple[int, ...], Axes]]:
        """The model's parameters, and any of its own."""

    def share_of(self, model: Model, batch: Any) -> Callable[[Params, Any], Float[Array, ""]]:
        """A function of the parameters and one micro-batch, whose values add up to the whole batch's loss."""


@dataclass(frozen=True)
class NextToken:
    """The mean loss over the whole batch's scored tokens, however they fall into micro-batches."""

    def layout(self, model: Model) -> dict[str, tuple[tuple[int, ...], Axes]]:
        return model.layout

    def share_of(self, model: Model, batch: Batch) -> Callable[[Params, Any], Float[Array, ""]]:
        scored = jnp.maximum(1, (batch[:, :, 1] != UNSCORED).sum())

        def share(params: Params, rows: Int[Array, "rows 2 time"]) -> Float[Array, ""]:
            return summed_loss(model.hidden(params, rows[:, 0]), model.head(params), rows[:, 1], model.backend) / scored

        return share


class Trainer:
    def __init__(self, model: Model, optimizer: str, mesh: AnyMesh, objective: Objective | None = None) -> None:
        self.model, self.mesh, self.objective = model, mesh, objective or NextToken()
        self._layout = layout = self.objective.layout(model)
        self.optimizer = Optimizer(optimizer, {name: axes for name, (_, axes) in layout.items()}, model.backend)
        self._replicated = sharding([], [], mesh)
        params: Any = abstract_params(layout, mesh)
        shapes = State(params, jax.eval_shape(self.optimizer.init, params))
        self.abstract_state: State = jax.tree.map_with_path(self._with_sharding, shapes)
        self._shardings: State = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        jit = functools.partial(model.backend.jit, mesh=mesh)
        self.init = jit(self._init, out_shardings=self._shardings)
        self.start = jit(self._start, out_shardings=self._shardings, static_argnums=0)
        self.step = jit(self._step, out_shardings=(self._shardings, self._replicated), donate_argnums=0)
        self.gradients = jit(self._gradients, out_shardings=self._replicated)  # for checks
        self.score = jit(self._score, out_shardings=self._replicated)
        self.request = functools.cache(self._request)

    def _with_sharding(self, path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """The optimizer's moments are split like the parameter that they are named after."""
        layout = self._layout.get(getattr(path[-1], "key", ""))
        placed = sharding(layout[1], leaf.shape, self.mesh) if layout else self._replicated
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placed)

    def _init(self, seed: Int[Array, ""]) -> State:
        return self._start(lambda model: model.init(jax.random.key(seed)))

    def _start(self, make: Callable[..., Params], *arguments: Any) -> State:
        """The state before the first step, with the parameters `make(model, *arguments)`."""
        params = make(self.model, *arguments)
        return State(params, self.optimizer.init(params))

    def _gradients(self, params: Params, batch: Any) -> tuple[Float[Array, ""], Params]:
        rounded, share = self.model.for_compute(params), self.objective.share_of(self.model, batch)

        def accumulate(total: tuple[Array, Params], rows: Any) -> tuple[tuple[Array, Params], None]:
            loss, gradients = jax.tree.map(jnp.add, total, jax.value_and_grad(share)(rounded, rows))
            return (loss, {name: constrain(x, *self._layout[name][1]) for name, x in gradients.items()}), None

        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        return summed_over_replicas(lambda rows: jax.lax.scan(accumulate, zeros, rows)[0], batch)

    def _step(self, state: State, batch: Any, hyperparameters: Array, requests: Array) -> tuple[State, Array]:
        """Gives the next state, and one array of the loss, the gradient norm and the highest of the hosts' requests."""
        loss, gradients = self._gradients(state.params, batch)
        params, optimizer, norm = self.optimizer.update(state.params, gradients, state.optimizer, hyperparameters)
        return State(params, optimizer), jnp.stack([loss, norm, requests.max()])

    def _score(self, params: Params, batch: Batch) -> Float[Array, "micro_batches 2 time"]:
        """The summed loss and the count of scored tokens, at each position."""
        model = self.model

        def micro_batch(rows: Int[Array, "rows 2 time"]) -> Float[Array, "2 time"]:
            losses = token_losses(model.hidden(params, rows[:, 0]), model.head(params), rows[:, 1], model.backend)
            return jnp.stack([losses.sum(0), (rows[:, 1] != UNSCORED).sum(0)])

        return jax.lax.map(micro_batch, batch)

    def _request(self, level: int) -> Float[Array, " devices"]:
        """This host's request, as its devices' entries of one array."""
        placed = NamedSharding(self.mesh, PartitionSpec(AXES))
        return jax.make_array_from_callback((self.mesh.size,), placed, lambda _: np.full(1, level, np.float32))

    def abstract_batch(self, micro_batches: int, rows: int) -> jax.ShapeDtypeStruct:
        shape = (micro_batches, rows, 2, self.model.config.context)
        return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding(BATCH_AXES, shape, self.mesh))

    def lower_step(self, micro_batches: int, rows: int) -> jax.stages.Lowered:
        batch, hyperparameters = self.abstract_batch(micro_batches, rows), np.array(Hyperparameters(), np.float32)
        return self.step.lower(self.abstract_state, batch, hyperparameters, self.request(0))

    def place(
        self, read_rows: Callable[[np.ndarray], np.ndarray], numbers: Int[np.ndarray, "micro_batches rows"]
    ) -> Batch:
        """Makes a batch from `read_rows(numbers) -> [rows, 2, time]`. Each host reads only its devices' rows."""
        shape, placed = (like := self.abstract_batch(*numbers.shape)).shape, like.sharding

        def rows_of(index: Any) -> np.ndarray:
            return numbers[index[:2]]

        # Devices along the tensor axis hold the same rows. One read serves all, which counts in a bucket.
        wanted = np.unique([rows_of(index) for index in placed.addressable_devices_indices_map(shape).values()])
        rows = read_rows(wanted)
        return jax.make_array_from_callback(shape, placed, lambda index: rows[wanted.searchsorted(rows_of(index))])


# Runs of one shape share a trainer, and with it the compiled programs.
shared_trainer = functools.lru_cache(maxsize=16)(Trainer)
