"""Gives each group of parameters its own instance of the optimizer.

Every number arrives as an argument of the compiled step, so runs of one shape share that step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from scaling import plugins
from scaling.config import OptimizerConfig, Part
from scaling.devices.axes import Axes, Parameter
from scaling.errors import InputError

Params = dict[str, Array]
Hyperparameters = Float[Array | np.ndarray, " hyperparameters"]

_RATES = {"matrix": "rate", "embedding": "embedding_rate", "head": "head_rate", "vector": "vector_rate"}
_PACKED = (*_RATES.values(), "weight_decay", "momentum", "beta1", "beta2", "clip")
ANY_HYPERPARAMETERS = np.zeros(len(_PACKED), "float32")  # for tracing


def pack_hyperparameters(config: OptimizerConfig, rate_factor: float = 1) -> np.ndarray:
    """One array, which is one transfer to the devices. `rate_factor` is the schedule's."""
    values = [getattr(config, name) * (rate_factor if name in _RATES.values() else 1) for name in _PACKED]
    return np.array(values, "float32")


def _is_schedule_free(state: Any) -> bool:
    return isinstance(state, optax.contrib.ScheduleFreeState)


def _with_iterates(params: Params, state: optax.OptState, combine: Callable[[Array, Array, Array], Array]) -> Params:
    """`combine(beta, parameter, z)` wherever a schedule-free optimizer keeps the iterate z beside a parameter."""
    return params | {
        name: combine(found.b1, params[name], jnp.stack(layers).reshape(params[name].shape))
        for found in filter(_is_schedule_free, jax.tree.leaves(state, is_leaf=_is_schedule_free))
        for name in params
        if (layers := jax.tree.leaves(found.z[name]))
    }


@dataclass(frozen=True)
class Optimizer:
    part: Part
    parameters: Mapping[str, Parameter]
    precision: str = "float32"

    def _per_layer(self, inner: optax.GradientTransformation) -> optax.GradientTransformation:
        """Optax takes each array for one weight, and would pool the norms or the factors of stacked layers."""

        def unstack(tree: Any) -> Any:
            return jax.tree.map_with_path(
                lambda path, x: list(x) if self.parameters[path[0].key].is_stacked else x, tree
            )

        def update(gradients: Any, state: optax.OptState, params: Any = None, **extra: Any) -> tuple[Any, Any]:
            updates, state = optax.with_extra_args_support(inner).update(
                unstack(gradients), state, unstack(params), **extra
            )
            return jax.tree.map(lambda _, x: jnp.asarray(x), gradients, updates), state

        return optax.GradientTransformationExtraArgs(lambda params: inner.init(unstack(params)), update)

    def _of_group(self, group: str, values: Mapping[str, Array]) -> optax.GradientTransformation:
        is_left_to_adam = group != "matrix" and plugins.find("optimizer", self.part.name).options["matrices_only"]
        definition = plugins.find("optimizer", (part := Part(name="adamw") if is_left_to_adam else self.part).name)
        offered = {
            "learning_rate": values[_RATES[group]],
            "weight_decay": values["weight_decay"] if group == "matrix" else 0.0,
            **{name: values[name] for name in ("momentum", "beta1", "beta2")},
            "axes": {name: each.axes for name, each in self.parameters.items() if each.group == group},
            "precision": self.precision,
        }
        if "learning_rate" not in definition.inputs or set(definition.inputs) - set(offered):
            raise InputError(
                f"{definition} must take `learning_rate`, and may take {', '.join(list(offered)[1:])}. "
                "Settings of its own follow a `*`"
            )
        inner = plugins.call("optimizer", part, **{name: offered[name] for name in definition.inputs})
        return inner if definition.options["stacked"] else self._per_layer(inner)

    def _transformation(self, hyperparameters: Hyperparameters) -> optax.GradientTransformationExtraArgs:
        values = dict(zip(_PACKED, hyperparameters, strict=True))
        groups = {name: parameter.group for name, parameter in self.parameters.items()}
        each: Any = {group: self._of_group(group, values) for group in sorted(set(groups.values()))}
        return optax.chain(optax.clip_by_global_norm(values["clip"]), optax.partition(each, groups))

    def init(self, params: Params, hyperparameters: Hyperparameters) -> optax.OptState:
        with plugins.find("optimizer", self.part.name).blamed():
            return self._transformation(hyperparameters).init(params)

    def gradient_point(self, params: Params, state: optax.OptState) -> Params:
        """Where to take the gradient. That is `params`, unless the optimizer is schedule-free (Defazio et al., 2024).

        `params` is then the average of the iterates, so validation and checkpoints get the model that is meant for use.
        """
        return _with_iterates(params, state, lambda beta, average, z: beta * average + (1 - beta) * z)

    def update(
        self, params: Params, gradients: Params, state: optax.OptState, hyperparameters: Hyperparameters, loss: Array
    ) -> tuple[Params, optax.OptState]:
        point = self.gradient_point(params, state)
        with plugins.find("optimizer", self.part.name).blamed():
            updates, state = self._transformation(hyperparameters).update(gradients, state, point, value=loss)
        moved: Any = optax.apply_updates(point, updates)
        return _with_iterates(moved, state, lambda beta, point, z: (point - (1 - beta) * z) / beta), state

    def abstract_state(self) -> optax.OptState:
        params = {name: jax.ShapeDtypeStruct(each.shape, jnp.float32) for name, each in self.parameters.items()}
        return jax.eval_shape(self.init, params, ANY_HYPERPARAMETERS)

    def axes_of(self, path: tuple, shape: tuple[int, ...]) -> Axes:
        """Of an array of the state. A moment is sharded like its parameter; a factor or a count is not sharded."""
        for parameter in filter(None, (self.parameters.get(getattr(key, "key", "")) for key in path)):
            if shape in (parameter.shape, parameter.shape[parameter.is_stacked :]):
                return parameter.axes[len(parameter.shape) - len(shape) :]
        return [None] * len(shape)
