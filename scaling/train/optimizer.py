"""Muon for the blocks' matrices with Adam for the rest, or AdamW for all.

Every number arrives as an argument of the compiled step, so runs of one shape share that step.
"""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from scaling.config import OptimizerConfig
from scaling.devices.backend import Backend
from scaling.devices.mesh import Axes, per_matrix
from scaling.model import Params


class Hyperparameters(NamedTuple):
    rate: Any = 0.0
    embedding_rate: Any = 0.0
    head_rate: Any = 0.0
    vector_rate: Any = 0.0
    weight_decay: Any = 0.0
    momentum: Any = 0.0
    beta1: Any = 0.0
    beta2: Any = 0.0
    clip: Any = 0.0


def pack_hyperparameters(config: OptimizerConfig, rate_factor: float) -> np.ndarray:
    """One array, which is one transfer to the devices."""
    names = Hyperparameters._fields
    return np.array(
        [getattr(config, name) * (rate_factor if name.endswith("rate") else 1) for name in names], "float32"
    )


def _muon(**options: Any) -> optax.GradientTransformation:
    stacked = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return optax.contrib.scale_by_muon(
        weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: stacked, tree), **options
    )


def _newton_schulz(stack: Float[Array, "matrices rows columns"]) -> Float[Array, "matrices rows columns"]:
    iteration = _muon(beta=0, nesterov=False)
    return iteration.update(stack, iteration.init(stack))[0]


@dataclass(frozen=True)
class Optimizer:
    name: str
    axes: Mapping[str, Axes]
    backend: Backend

    def rate_of(self, parameter: str) -> str:
        """Goes by what a parameter is. Its rank would mislead: stacked gains and the embedding both have two axes."""
        axes = self.axes[parameter]
        if len([axis for axis in axes if axis != "layer"]) < 2:
            return "vector_rate"
        if "layer" in axes:
            return "rate"
        return "head_rate" if parameter.endswith("head") else "embedding_rate"

    def method_of(self, parameter: str) -> str:
        return "muon" if self.name == "muon" and self.rate_of(parameter) == "rate" else "adam"

    def _groups(self, hyper: Hyperparameters) -> dict[str, tuple[optax.GradientTransformation, list[str]]]:
        methods = {
            "adam": optax.scale_by_adam(hyper.beta1, hyper.beta2, eps=1e-10),
            "muon": _muon(beta=hyper.momentum, ns_steps=0),  # the momentum alone; `_orthogonalized` does the rest
        }
        members = {method: [name for name in self.axes if self.method_of(name) == method] for method in methods}
        return {method: (methods[method], names) for method, names in members.items() if names}

    def _orthogonalized(self, stacks: Params) -> Params:
        """Matrices of one shape go through the iteration together: it compiles once, and more devices share it."""

        def turned(name: str, x: Array) -> Array:
            return x if self.axes[name][1] == "embed" else x.mT

        alike = collections.defaultdict(list)
        for name, x in stacks.items():
            alike[turned(name, x).shape].append(name)
        directions = {}
        for names in alike.values():
            layer, first, second = self.axes[names[0]]
            axes = (layer, first, second) if first == "embed" else (layer, second, first)
            # The iteration does not need more than bfloat16, and is twice as fast in it.
            with jax.default_matmul_precision("BF16_BF16_F32" if self.backend.precision == "bfloat16" else "highest"):
                done = per_matrix(_newton_schulz, axes, jnp.concatenate([turned(name, stacks[name]) for name in names]))
            for name, part in zip(names, jnp.split(done, len(names)), strict=True):
                inputs, outputs = stacks[name].shape[-2:]
                directions[name] = turned(name, part) * max(1, outputs / inputs) ** 0.5
        return directions

    def init(self, params: Params) -> dict[str, Any]:
        groups = self._groups(Hyperparameters())
        return {key: method.init({name: params[name] for name in names}) for key, (method, names) in groups.items()}

    def update(
        self, params: Params, gradients: Params, state: dict[str, Any], packed: Float[Array, " hyperparameters"]
    ) -> tuple[Params, dict[str, Any], Float[Array, ""]]:
        """Gives the new parameters, the new state, and the gradient's norm before clipping."""
        hyper = Hyperparameters(*packed)
        norm = optax.tree.norm(gradients)
        clipping = jnp.minimum(1, hyper.clip / norm)
        new_params, new_state = {}, {}
        for key, (method, names) in self._groups(hyper).items():
            directions, new_state[key] = method.update({name: gradients[name] * clipping for name in names}, state[key])
            for name, direction in (self._orthogonalized(directions) if key == "muon" else directions).items():
                if self.rate_of(name) == "rate":
                    direction += hyper.weight_decay * params[name]
                new_params[name] = params[name] - getattr(hyper, self.rate_of(name)) * direction
        return new_params, new_state, norm
