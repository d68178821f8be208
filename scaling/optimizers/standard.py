"""AdamW (Loshchilov and Hutter, 2019) and Muon (Jordan et al., 2024)."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from scaling import plugins
from scaling.devices.axes import Axes
from scaling.devices.mesh import per_matrix

Stack = Float[Array, "matrices rows columns"]


@plugins.optimizer(stacked=True)
def adamw(learning_rate: Array, weight_decay: Array, beta1: Array, beta2: Array) -> optax.GradientTransformation:
    return optax.adamw(learning_rate, beta1, beta2, eps=1e-10, weight_decay=weight_decay)


@plugins.optimizer(matrices_only=True, stacked=True)
def muon(
    learning_rate: Array, weight_decay: Array, momentum: Array, axes: Mapping[str, Axes], precision: str
) -> optax.GradientTransformation:
    return optax.chain(
        _scale_by_muon(beta=momentum, ns_steps=0),  # the momentum alone
        optax.stateless(lambda updates, _: updates | _orthogonalize(updates, axes, precision)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def _scale_by_muon(**options: Any) -> optax.GradientTransformation:
    last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return optax.contrib.scale_by_muon(
        weight_dimension_numbers=functools.partial(jax.tree.map, lambda _: last_two), **options
    )


def _newton_schulz(stack: Stack) -> Stack:
    iteration = _scale_by_muon(beta=0, nesterov=False)
    return iteration.update(stack, iteration.init(stack))[0]


def _orthogonalize(updates: Any, axes: Mapping[str, Axes], precision: str) -> dict[str, Array]:
    """Matrices of one shape go through the iteration together: it compiles once, and more devices share it."""

    def turned(name: str, x: Array) -> Array:
        return x.mT if axes[name][-1] == "embed" else x

    stacks = {name: turned(name, updates[name].reshape(-1, *updates[name].shape[-2:])) for name in axes}
    alike, directions = collections.defaultdict(list), {}
    for name in sorted(stacks):
        alike[stacks[name].shape].append(name)
    for names in alike.values():
        sides = axes[names[0]][-2:][:: -1 if axes[names[0]][-1] == "embed" else 1]
        # The iteration does not need more than bfloat16, and is twice as fast in it.
        with jax.default_matmul_precision("BF16_BF16_F32" if precision == "bfloat16" else "highest"):
            done = per_matrix(_newton_schulz, (None, *sides), jnp.concatenate([stacks[name] for name in names]))
        for name, part in zip(names, jnp.split(done, len(names)), strict=True):
            *_, inputs, outputs = shape = updates[name].shape
            directions[name] = turned(name, part).reshape(shape) * max(1, outputs / inputs) ** 0.5
    return directions
