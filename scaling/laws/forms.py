"""The laws. To add one, write its function and give it an entry in LAWS."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np

from scaling.laws import selection

Array = np.ndarray
# Huber's loss on log residuals, squares of log residuals, or squares of plain residuals.
Objective = Literal["huber", "log-squares", "squares"]
Weights = Literal["frontier", "equal"]


@dataclass(frozen=True)
class Law:
    formula: str
    # Its plain arguments name columns of the table; its keyword-only arguments are the coefficients.
    function: Callable[..., Array]
    # Where the search starts, given a typical value of each column. A tuple is a choice: all are tried.
    start: Callable[[Mapping[str, float]], Mapping[str, float | tuple[float, ...]]]
    target: str = "loss"
    objective: Objective = "huber"
    # {"A": {"params": "alpha"}} says that A is divided by params**alpha. The search then works on the value of
    # that term at the typical run, which depends neither on the table's units nor much on alpha.
    divided_by: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    times: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # likewise, where it is multiplied
    signed: tuple[str, ...] = ()  # every other coefficient is positive
    same: Mapping[str, str] = field(default_factory=dict)  # reported coefficients that equal a fitted one
    select: selection.Rule = selection.fresh_and_tuned
    needs: tuple[str, ...] = ()  # columns that the selection reads, beyond the inputs and the target
    point: str = "runs"  # what the selection gives
    weights: Weights = "equal"
    # The error to expect for each tenfold step beyond the runs, before the table's own backtests are heard.
    drift: float = 0.012
    companion: "Law | None" = None  # fitted to the same points, if they have its target

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(inspect.getfullargspec(self.function).args)

    @cached_property
    def coefficients(self) -> tuple[str, ...]:
        return tuple(inspect.getfullargspec(self.function).kwonlyargs)


def _over(top: Array, base: Array, exponent: Array) -> Array:
    """top / base**exponent. Nearly all of a fit's time goes here, and this form is much faster."""
    return np.exp(np.log(top) - exponent * np.log(base))


def chinchilla(params: Array, tokens: Array, *, E: Array, A: Array, B: Array, alpha: Array, beta: Array) -> Array:
    return E + _over(A, params, alpha) + _over(B, tokens, beta)


def tied(params: Array, tokens: Array, *, E: Array, A: Array, B: Array, alpha: Array) -> Array:
    return chinchilla(params, tokens, E=E, A=A, B=B, alpha=alpha, beta=alpha)


def coupled(
    params: Array, tokens: Array, *, E: Array, A: Array, B: Array, alpha: Array, beta: Array, kappa: Array
) -> Array:
    return E + (_over(A, params, alpha) + _over(B, tokens, beta)) ** kappa


def kaplan(params: Array, tokens: Array, *, N_c: Array, D_c: Array, alpha_N: Array, alpha_D: Array) -> Array:
    return ((N_c / params) ** (alpha_N / alpha_D) + D_c / tokens) ** alpha_D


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

    def worth(total: Array, useful: Array, decay: Array) -> Array:
        useful = np.minimum(useful, total)
        return useful * (1 - decay * np.expm1((1 - total / useful) / decay))

    best_size = np.minimum(unique_tokens, tokens) * (A / B) ** (1 / alpha)
    return tied(worth(params, best_size, R_N), worth(tokens, unique_tokens, R_D), E=E, A=A, B=B, alpha=alpha)


def task_error(loss: Array, *, epsilon: Array, k: Array, gamma: Array) -> Array:
    return epsilon - k * np.exp(-gamma * loss)


SIZE_DRIFT = 0.12  # of a best size, rate or batch: its exponent is off by 0.05
_EXPONENTS = (0.15, 0.5)
_TWO_TERMS = {"A": {"params": "alpha"}, "B": {"tokens": "beta"}}
_TIED_TERMS = {"A": {"params": "alpha"}, "B": {"tokens": "alpha"}}


def _terms(typical: Mapping[str, float]) -> dict[str, float | tuple[float, ...]]:
    loss = typical["loss"]
    return {"E": (0.2 * loss, 0.6 * loss), "A": 0.25 * loss, "B": 0.25 * loss, "alpha": _EXPONENTS}


def _kaplan_scale(typical: Mapping[str, float], column: str) -> float:
    return typical[column] * typical["loss"] ** 10


def _one_variable(formula: str, function: Callable[..., Array]) -> Law:
    signature = inspect.getfullargspec(function)
    (column,), (scale, exponent) = signature.args, signature.kwonlyargs
    return Law(
        formula,
        function,
        lambda typical: {scale: _kaplan_scale(typical, column), exponent: 0.1},
        objective="log-squares",
        select=partial(selection.limited_by, column),
        drift=0.025,  # a law with no floor bends away sooner
    )


def _power_law(formula: str, function: Callable[..., Array], target: str) -> Law:
    """A factor, then an exponent for each input."""
    signature = inspect.getfullargspec(function)
    factor, *exponents = signature.kwonlyargs
    return Law(
        formula,
        function,
        lambda typical: {factor: typical[target]} | dict.fromkeys(exponents, 0.0),
        target=target,
        objective="log-squares",
        times={factor: dict(zip(signature.args, exponents, strict=True))},
        signed=tuple(exponents),
        drift=SIZE_DRIFT,
    )


def _best_sizes(select: selection.Rule, point: str) -> Law:
    return replace(
        _power_law("N = k_N * C^a", lambda flops, *, k_N, a: k_N * flops**a, "params"),
        companion=_power_law("D = k_D * C^b", lambda flops, *, k_D, b: k_D * flops**b, "tokens"),
        select=select,
        needs=("loss",),
        point=point,
    )


LAWS: dict[str, Law] = {
    "chinchilla": Law(
        "L = E + A/N^alpha + B/D^beta",
        chinchilla,
        lambda typical: _terms(typical) | {"beta": _EXPONENTS},
        divided_by=_TWO_TERMS,
    ),
    "tied": Law("L = E + A/N^alpha + B/D^alpha", tied, _terms, divided_by=_TIED_TERMS, same={"beta": "alpha"}),
    "coupled": Law(
        "L = E + (A/N^alpha + B/D^beta)^kappa",
        coupled,
        lambda typical: _terms(typical) | {"beta": _EXPONENTS, "kappa": 0.7},
        divided_by=_TWO_TERMS,
        weights="frontier",
    ),
    "kaplan": Law(
        "L = ((N_c/N)^(alpha_N/alpha_D) + D_c/D)^alpha_D",
        kaplan,
        lambda typical: {
            "N_c": _kaplan_scale(typical, "params"),
            "D_c": _kaplan_scale(typical, "tokens"),
            "alpha_N": (0.07, 0.1),
            "alpha_D": (0.1, 0.13),
        },
        drift=0.025,
    ),
    "kaplan-n": _one_variable("L = (N_c/N)^alpha_N", lambda params, *, N_c, alpha_N: (N_c / params) ** alpha_N),
    "kaplan-d": _one_variable("L = (D_c/D)^alpha_D", lambda tokens, *, D_c, alpha_D: (D_c / tokens) ** alpha_D),
    "kaplan-c": _one_variable("L = (C_c/C)^alpha_C", lambda flops, *, C_c, alpha_C: (C_c / flops) ** alpha_C),
    "compute": Law(
        "L = E + A/C^alpha",
        lambda flops, *, E, A, alpha: E + A / flops**alpha,
        _terms,
        divided_by={"A": {"flops": "alpha"}},
        select=partial(selection.limited_by, "flops"),
    ),
    "repeated": Law(
        "L = E + A/N'^alpha + B/D'^alpha, where repeats decay by R_D and excess size by R_N",
        repeated,
        lambda typical: _terms(typical) | {"R_D": (5, 30), "R_N": 5},
        divided_by=_TIED_TERMS,
        same={"beta": "alpha"},
        select=selection.not_overfitted,
    ),
    "isoflop": _best_sizes(partial(selection.isoflop_minima, selection.parabola), "budgets with an inner minimum"),
    "isoflop-akima": _best_sizes(partial(selection.isoflop_minima, selection.akima), "budgets with an inner minimum"),
    "envelope": _best_sizes(selection.envelope, "sizes that beat both a smaller and a larger one at some compute"),
    "task": Law(
        "error = epsilon - k * exp(-gamma * L)",
        task_error,
        lambda typical: {"epsilon": 1.3 * typical["error"], "k": (0.5, 3), "gamma": (1 / typical["loss"], 0.7)},
        target="error",
        objective="squares",
        select=selection.distinct,
        drift=0.5,  # a tenfold step in loss is a very long one
    ),
    "hyperparameters": replace(
        _power_law(
            "rate = k_rate * N^rate_N * D^rate_D",
            lambda params, tokens, *, k_rate, rate_N, rate_D: k_rate * params**rate_N * tokens**rate_D,
            "learning_rate",
        ),
        companion=_power_law(
            "batch = k_batch * D^batch_D", lambda tokens, *, k_batch, batch_D: k_batch * tokens**batch_D, "batch"
        ),
        select=selection.best_settings,
        needs=("loss",),
        point="grids with an inner best run",
    ),
}
