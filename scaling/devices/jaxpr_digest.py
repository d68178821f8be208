"""A digest of what traced programs compute, which does not depend on how their source code is written."""

import dataclasses
import enum
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

_CALLS = ("jit", "closed_call")
_IDENTITIES = ("sharding_constraint", "name", "optimization_barrier")
_NEUTRAL = {"mul": (1, 1), "div": (None, 1), "add": (0, 0), "sub": (None, 0)}  # as the left and the right operand
_LABELS = ("name", "debug_info", "name_and_src_info")


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _plain(value: Any) -> Any:
    """Without addresses, file names or devices."""
    if hasattr(value, "eqns"):
        inputs = [(number, x.aval.str_short(short_dtypes=True)) for number, x in enumerate(value.invars)]
        return _digest(_results(value, [(number, shape.partition("]")[0]) for number, shape in inputs]))
    if isinstance(value, jax.Array | np.ndarray | np.generic) or hasattr(value, "__array__"):
        is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        return str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()
    if isinstance(value, Mapping):
        return sorted((str(key), _plain(each)) for key, each in value.items() if key not in _LABELS)
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    if value is None or isinstance(value, int | float | str | enum.Enum | np.dtype | type):
        return repr(value)
    if dataclasses.is_dataclass(value):
        return _plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    return None


def _unchanged_operand(equation: Any) -> Any:
    """The `x` of `x * 1` or `x + 0`, which is how a setting at its neutral default often shows."""
    for side, neutral in enumerate(_NEUTRAL.get(equation.primitive.name, ())):
        constant, other = equation.invars[side], equation.invars[1 - side]
        is_neutral = isinstance(constant, Literal) and np.ndim(constant.val) == 0 and constant.val == neutral
        if is_neutral and other.aval.shape == equation.outvars[0].aval.shape:
            return other
    return None


def _results(program: Any, inputs: Sequence[Any]) -> list[Any]:
    """Each value is named by how it is computed, so the order of the equations and unused ones make no difference."""
    jaxpr, effects = getattr(program, "jaxpr", program), []
    values = dict(zip(jaxpr.constvars, map(_plain, getattr(program, "consts", ())), strict=False))
    values |= dict(zip(jaxpr.invars, inputs, strict=True))

    def read(x: Any) -> Any:
        return _plain(np.asarray(x.val, x.aval.dtype)) if hasattr(x, "val") else values.get(x)

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name in _CALLS:
            results = _results(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands)
        elif name in _IDENTITIES:
            results = operands
        elif (unchanged := _unchanged_operand(equation)) is not None:
            results = [read(unchanged)]
        else:
            key = _digest(
                name, _plain(equation.params), operands, [getattr(x.aval, "shape", ()) for x in equation.outvars]
            )
            results = [(key, number) for number in range(len(equation.outvars))]
            effects += [key] * bool(equation.effects)  # a Pallas kernel writes its results, and returns none
        values |= dict(zip(equation.outvars, results, strict=False))
    return [*map(read, jaxpr.outvars), *effects]


def program_digest(programs: Iterable[Any], *values: Any) -> str:
    """Of jaxprs, and of any arrays and numbers that they are run with."""
    return _digest(_plain([*programs, *values]))
