"""What the real model tells about itself when JAX traces it. No array is made."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from scaling import plugins
from scaling.config import ModelConfig, Part
from scaling.devices.axes import Parameter
from scaling.devices.backend import PLAIN
from scaling.devices.jaxpr_digest import program_digest
from scaling.errors import InputError
from scaling.model import Block, Model, Params
from scaling.model.layers import Heads
from scaling.model.packing import Dropout, Packing
from scaling.optimizers import Optimizer


class _CountedBlock(Block):
    def attend(self, query: Heads, key: Heads, value: Heads) -> Heads:
        """Every pair of tokens, and, as in the fused kernels, no weight kept for the backward pass."""

        def products(query: Heads, key: Heads, value: Heads) -> Heads:
            key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
            return jnp.einsum("bhqk,bkhd->bqhd", jnp.einsum("bqhd,bkhd->bhqk", query, key), value)

        return jax.checkpoint(products)(query, key, value)


def _block(config: ModelConfig, declare: Any, time: int) -> Callable[[jax.Array], jax.Array]:
    return _CountedBlock(config, PLAIN, declare, jnp.int32(0), jnp.arange(time)[None])


@plugins.cache(4096)
def block_parameters(config: ModelConfig) -> dict[str, Parameter]:
    """Of one layer."""
    found = {}

    def declare(name: str, parameter: Parameter, _: Any) -> jax.Array:
        found[name] = parameter
        return jnp.zeros(parameter.shape)

    jax.eval_shape(lambda: _block(config, declare, 1)(jnp.zeros((1, 1, config.width))))
    return found


def _trace(config: ModelConfig, batch: int, time: int, transform: Callable[..., Any]) -> Any:
    """The program of `transform(block, params, x)`."""

    def block(params: Params, x: jax.Array) -> jax.Array:
        return _block(config, lambda name, *_: params[name], time)(x)

    params = {name: jax.ShapeDtypeStruct(each.shape, "float32") for name, each in block_parameters(config).items()}
    x = jax.ShapeDtypeStruct((batch, time, config.width), "float32")
    return jax.make_jaxpr(lambda *arguments: transform(block, *arguments))(params, x)


def _product_flops(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        shapes, inner = [x.aval.shape for x in equation.invars], list(map(_product_flops, jaxprs_in_params(settings)))
        if name in ("dot_general", "ragged_dot_general"):
            numbers = (
                settings.get("dimension_numbers") or settings["ragged_dot_dimension_numbers"].dot_dimension_numbers
            )
            total += 2 * equation.outvars[0].aval.size * math.prod(shapes[0][axis] for axis in numbers[0][0])
        elif name == "conv_general_dilated":
            outputs = shapes[1][settings["dimension_numbers"].rhs_spec[0]]
            total += 2 * equation.outvars[0].aval.size * math.prod(shapes[1]) // outputs
        elif name == "pallas_call" and settings.get("cost_estimate"):
            total += settings["cost_estimate"].flops
        elif name in ("while", "pallas_call") and any(inner):
            raise InputError("FLOPs cannot be counted in a `while_loop`, or in a Pallas kernel with no `cost_estimate`")
        else:
            total += max(inner, default=0) * settings.get("length", 1)  # of a `cond`, the costlier branch
    return total


@plugins.cache(4096)
def block_flops(config: ModelConfig) -> tuple[float, float]:
    """Of one layer's forward pass: per token, and per pair of tokens. Two lengths tell the two apart."""
    long, short = config.context, max(1, config.context // 2)
    at_long, at_short = (_product_flops(_trace(config, 1, n, lambda f, *x: f(*x)).jaxpr) / n for n in (long, short))
    per_pair = min(max(0, at_long - at_short) / max(1, long - short), at_long / long)
    return at_long - per_pair * long, per_pair


@plugins.cache(4096)
def block_activations(config: ModelConfig) -> int:
    """How many numbers per token one layer keeps for the backward pass."""
    one, two = (_trace(config, n, config.context, lambda *x: jax.tree.leaves(jax.vjp(*x)[1])).out_avals for n in (1, 2))
    return (sum(x.size for x in two) - sum(x.size for x in one)) // config.context


@plugins.cache(4096)
def state_arrays(config: ModelConfig, optimizer: Part) -> list[list[tuple[Parameter, int]]]:
    """The parameters, and then the arrays of the optimizer's state, each with the bytes of one entry."""
    parameters = Model(config, PLAIN).parameters
    state = jax.tree.leaves_with_path((rules := Optimizer(optimizer, parameters)).abstract_state())
    return [
        [(parameter, 4) for parameter in parameters.values()],
        [(Parameter(x.shape, rules.axes_of(path, x.shape)), x.dtype.itemsize) for path, x in state],
    ]


@plugins.cache(64)
def forward_digest(config: ModelConfig) -> str:
    """Of the forward pass as fine-tuning runs it, with dropout."""
    model, rows = Model(config, PLAIN), jax.ShapeDtypeStruct((1, config.context), "int32")
    params = {name: jax.ShapeDtypeStruct(each.shape, "float32") for name, each in model.parameters.items()}

    def forward(params: Params, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        return model.hidden(params, tokens, Packing(tokens, Dropout(0.5, tokens.astype("uint32")))), model.head(params)

    return program_digest([jax.make_jaxpr(forward)(params, rows)], list(params))
