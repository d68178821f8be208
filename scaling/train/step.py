"""The compiled programs of a run: initialize, take a step, score a batch. All three are pure and sharded."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from scaling.mesh import AnyMesh, sharding
from scaling.model import UNSCORED, Model, Params, summed_loss, token_losses
from scaling.train.optimizer import Optimizer


class State(NamedTuple):
    params: Params
    optimizer: dict[str, Any]


# A row's inputs and its targets travel as one array: one transfer a step.
Batch = Int[Array, "micro_batches rows 2 time"]
BATCH_AXES = (None, "batch", None, None)


class Trainer:
    def __init__(self, model: Model, optimizer: str, mesh: AnyMesh) -> None:
        self.model, self.mesh = model, mesh
        self.optimizer = Optimizer(optimizer, {name: axes for name, (_, axes) in model.layout.items()}, model.backend)
        self._replicated = sharding([], [], mesh)
        params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, (shape, _) in model.layout.items()}
        shapes = State(params, jax.eval_shape(self.optimizer.init, params))
        self.abstract_state: State = jax.tree.map_with_path(self._with_sharding, shapes)
        self._shardings: State = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self.init = self._compile(self._init, out_shardings=self._shardings)
        self.step = self._compile(self._step, out_shardings=(self._shardings, self._replicated), donate_argnums=0)
        self.gradients = self._compile(self._gradients)
        self.score = self._compile(self._score, out_shardings=self._replicated)

    def _with_sharding(self, path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """The optimizer's moments are split like the parameter that they are named after."""
        layout = self.model.layout.get(getattr(path[-1], "key", ""))
        placed = sharding(layout[1], leaf.shape, self.mesh) if layout else self._replicated
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placed)

    def _compile(self, function: Callable[..., Any], **options: Any) -> Any:
        @functools.wraps(function)
        def on_mesh(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh), self.model.backend.products():
                return function(*arguments)

        return jax.jit(on_mesh, **options)

    def _init(self, seed: Int[Array, ""]) -> State:
        params = self.model.init(jax.random.key(seed))
        return State(params, self.optimizer.init(params))

    def _gradients(self, params: Params, batch: Batch) -> tuple[Float[Array, ""], Params]:
        """The mean loss over the whole batch's scored tokens, however they fall into micro-batches."""
        model = self.model
        scored = jnp.maximum(1, (batch[:, :, 1] != UNSCORED).sum())

        def share(params: Params, rows: Int[Array, "rows 2 time"]) -> Float[Array, ""]:
            return summed_loss(model.hidden(params, rows[:, 0]), model.head(params), rows[:, 1], model.backend) / scored

        def accumulate(total: tuple[Array, Params], rows: Array) -> tuple[tuple[Array, Params], None]:
            loss, gradients = jax.tree.map(jnp.add, total, jax.value_and_grad(share)(params, rows))
            return (loss, jax.lax.with_sharding_constraint(gradients, self._shardings.params)), None

        return jax.lax.scan(accumulate, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)), batch)[0]

    def _step(self, state: State, batch: Batch, hyperparameters: Array) -> tuple[State, Float[Array, "2"]]:
        """Gives the next state, and the loss and gradient norm."""
        loss, gradients = self._gradients(state.params, batch)
        params, optimizer, norm = self.optimizer.update(state.params, gradients, state.optimizer, hyperparameters)
        return State(params, optimizer), jnp.stack([loss, norm])

    def _score(self, params: Params, batch: Batch) -> Float[Array, "micro_batches time"]:
        """The summed loss at each position."""
        model = self.model

        def micro_batch(rows: Int[Array, "rows 2 time"]) -> Float[Array, " time"]:
            return token_losses(model.hidden(params, rows[:, 0]), model.head(params), rows[:, 1], model.backend).sum(0)

        return jax.lax.map(micro_batch, batch)

    def place(self, read_rows: Callable[[np.ndarray], np.ndarray], rows: int, micro_rows: int) -> Batch:
        """Makes a batch from `read_rows(row numbers) -> [rows, 2, time]`. Each host reads only its devices' rows."""
        numbers = np.arange(rows).reshape(-1, micro_rows)
        shape = (*numbers.shape, 2, self.model.config.context)

        def read(index: Any) -> np.ndarray:
            mine = numbers[index[:2]]
            return read_rows(mine.ravel()).reshape(*mine.shape, *shape[2:])

        return jax.make_array_from_callback(shape, sharding(BATCH_AXES, shape, self.mesh), read)


# Runs of one shape share a trainer, and with it the compiled programs.
shared_trainer = functools.lru_cache(maxsize=16)(Trainer)
