"""The built-in laws. They are registered with `plugins.law`, as a user's own are."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from scaling import plugins
from scaling.errors import InputError
from scaling.laws import selection
from scaling.laws.law import Array, Law, Starts

SIZE_DRIFT = 0.12  # of a best size, learning rate or batch size: what an error of 0.05 in its exponent causes
_EXPONENTS = (0.15, 0.5)
_TWO_TERMS = {"A": {"params": "alpha"}, "B": {"tokens": "beta"}}
_TIED = {"divided_by": {"A": {"params": "alpha"}, "B": {"tokens": "alpha"}}, "same": {"beta": "alpha"}}


def find_law(name: str) -> Law:
    if name.lower() not in (known := plugins.defined("law")):
        raise InputError(
            f"there is no law {name!r}: --law is one of {', '.join(known)}. If a plug-in defines it, name that file "
            "with --plugin FILE"
        )
    return Law.of(known[name.lower()].function, **known[name.lower()].options)


def _built_in(formula: str, start: Callable[[Mapping[str, float]], Starts], **method: Any) -> Any:
    options: dict[str, Any] = {"objective": "huber", "signed": ()}
    options |= {key: method.pop(key) for key in ("name", "target", "objective", "signed") if key in method}
    return plugins.law(formula=formula, start=start, method={"select": selection.fresh_and_tuned} | method, **options)


def _terms(typical: Mapping[str, float], **others: float | tuple[float, ...]) -> Starts:
    loss = typical["loss"]
    return {"E": (0.2 * loss, 0.6 * loss), "A": 0.25 * loss, "B": 0.25 * loss, "alpha": _EXPONENTS, **others}


def _over(top: Array, base: Array, exponent: Array) -> Array:
    """top / base**exponent. Nearly all of a fit's time goes here, and this form is much faster."""
    return np.exp(np.log(top) - exponent * np.log(base))


@_built_in("L = E + A/N^alpha + B/D^beta", partial(_terms, beta=_EXPONENTS), divided_by=_TWO_TERMS)
def chinchilla(params: Array, tokens: Array, *, E: Array, A: Array, B: Array, alpha: Array, beta: Array) -> Array:
    return E + _over(A, params, alpha) + _over(B, tokens, beta)


@_built_in("L = E + A/N^alpha + B/D^alpha", _terms, **_TIED)
def tied(params: Array, tokens: Array, *, E: Array, A: Array, B: Array, alpha: Array) -> Array:
    return chinchilla(params, tokens, E=E, A=A, B=B, alpha=alpha, beta=alpha)


@_built_in(
    "L = E + (A/N^alpha + B/D^beta)^kappa",
    partial(_terms, beta=_EXPONENTS, kappa=0.7),
    divided_by=_TWO_TERMS,
    weights="frontier",
)
def coupled(
    params: Array, tokens: Array, *, E: Array, A: Array, B: Array, alpha: Array, beta: Array, kappa: Array
) -> Array:
    return E + (_over(A, params, alpha) + _over(B, tokens, beta)) ** kappa


def _kaplan_starts(typical: Mapping[str, float]) -> Starts:
    scales = {"N_c": "params", "D_c": "tokens", "C_c": "flops"}
    starts = {name: typical[column] * typical["loss"] ** 10 for name, column in scales.items() if column in typical}
    if len(starts) > 1:
        return {**starts, "alpha_N": (0.07, 0.1), "alpha_D": (0.1, 0.13)}
    return starts | dict.fromkeys(("alpha_N", "alpha_D", "alpha_C"), 0.1)


# A law with no irreducible loss goes wrong sooner when it is extrapolated.
_kaplan = partial(_built_in, start=_kaplan_starts, drift=0.025)


@_kaplan("L = ((N_c/N)^(alpha_N/alpha_D) + D_c/D)^alpha_D")
def kaplan(params: Array, tokens: Array, *, N_c: Array, D_c: Array, alpha_N: Array, alpha_D: Array) -> Array:
    return ((N_c / params) ** (alpha_N / alpha_D) + D_c / tokens) ** alpha_D


@_kaplan("L = (N_c/N)^alpha_N", name="kaplan-n", objective="log-squares", select=selection.limited_by("params"))
def kaplan_n(params: Array, *, N_c: Array, alpha_N: Array) -> Array:
    return (N_c / params) ** alpha_N


@_kaplan("L = (D_c/D)^alpha_D", name="kaplan-d", objective="log-squares", select=selection.limited_by("tokens"))
def kaplan_d(tokens: Array, *, D_c: Array, alpha_D: Array) -> Array:
    return (D_c / tokens) ** alpha_D


@_kaplan("L = (C_c/C)^alpha_C", name="kaplan-c", objective="log-squares", select=selection.limited_by("flops"))
def kaplan_c(flops: Array, *, C_c: Array, alpha_C: Array) -> Array:
    return (C_c / flops) ** alpha_C


@_built_in("L = E + A/C^alpha", _terms, divided_by={"A": {"flops": "alpha"}}, select=selection.limited_by("flops"))
def compute(flops: Array, *, E: Array, A: Array, alpha: Array) -> Array:
    return E + A / flops**alpha


@_built_in(
    "L = E + A/N'^alpha + B/D'^alpha, where repeated tokens decay by R_D and excess parameters by R_N",
    partial(_terms, R_D=(5, 30), R_N=5),
    select=selection.not_overfitted,
    **_TIED,
)
def repeated(
    params: Array,
    tokens: Array,
    unique_tokens: Array,
    *,
    E: Array,
    A: Array,
    B: Array,
    alpha: Array,
    R_D: Array,
    R_N: Array,
) -> Array:
    """Repeated tokens, and parameters beyond the best size for the unique tokens, count for less and less."""

    def effective(total: Array, useful: Array, decay: Array) -> Array:
        useful = np.minimum(useful, total)
        return useful * (1 - decay * np.expm1((1 - total / useful) / decay))

    best_size = np.minimum(unique_tokens, tokens) * (A / B) ** (1 / alpha)
    return tied(effective(params, best_size, R_N), effective(tokens, unique_tokens, R_D), E=E, A=A, B=B, alpha=alpha)


@_built_in(
    "error = epsilon - k * exp(-gamma * L)",
    lambda typical: {"epsilon": 1.3 * typical["error"], "k": (0.5, 3), "gamma": (1 / typical["loss"], 0.7)},
    target="error",
    objective="squares",
    select=selection.distinct,
    drift=0.5,  # a tenfold change in loss is a very long extrapolation
)
def task(loss: Array, *, epsilon: Array, k: Array, gamma: Array) -> Array:
    return epsilon - k * np.exp(-gamma * loss)


def _power_law(formula: str, target: str, function: Callable[..., Array]) -> dict[str, Any]:
    """The options of a law whose coefficients are a factor, then an exponent for each input."""
    law = Law.of(function)
    factor, *exponents = law.coefficients
    return {
        "function": function,
        "formula": formula,
        "start": lambda typical: {factor: typical[target]} | dict.fromkeys(exponents, 0.0),
        "target": target,
        "objective": "log-squares",
        "times": {factor: dict(zip(law.inputs, exponents, strict=True))},
        "signed": exponents,
        "drift": SIZE_DRIFT,
    }


def _pair(name: str, first: dict[str, Any], second: dict[str, Any], select: selection.Selector, point: str) -> None:
    """Registers two power laws that are fitted to the same points."""
    options: dict[str, Any] = first | {"companion": Law.of(**second, select=select), "select": select, "point": point}
    function = options.pop("function")
    _built_in(name=name, needs=("loss",), **options)(function)


_SIZE = _power_law("N = k_N * C^a", "params", lambda flops, *, k_N, a: k_N * flops**a)
_TOKENS = _power_law("D = k_D * C^b", "tokens", lambda flops, *, k_D, b: k_D * flops**b)
_RATE = _power_law(
    "rate = k_rate * N^rate_N * D^rate_D",
    "learning_rate",
    lambda params, tokens, *, k_rate, rate_N, rate_D: k_rate * params**rate_N * tokens**rate_D,
)
_BATCH = _power_law(
    "batch = k_batch * D^batch_D", "batch", lambda tokens, *, k_batch, batch_D: k_batch * tokens**batch_D
)
for _name, _smooth in selection.ISOFLOP_SMOOTHERS.items():
    _pair(_name, _SIZE, _TOKENS, partial(selection.isoflop_minima, _smooth), "budgets with an interior minimum")
_pair("envelope", _SIZE, _TOKENS, selection.envelope, "sizes that beat both a smaller and a larger one at some compute")
_pair("hyperparameters", _RATE, _BATCH, selection.best_settings, "grids with an interior optimum")
