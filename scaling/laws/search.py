"""A global search for the coefficients of a law of which only the formula is known.

A coefficient may be 0.3 or 1e13, and of either sign. Those that enter linearly, like E and A in E + A/N^alpha, are
solved for exactly (variable projection), which removes most of that range. The others are drawn at random, and the
best draws are refined by Levenberg-Marquardt, in rounds, until several starts agree on the optimum.
"""

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.laws.engine import Problem
from scaling.laws.forecast import CHI_SQUARE_95
from scaling.laws.law import Array, Law
from scaling.laws.support import objection
from scaling.laws.user_function import UserFunction
from scaling.plugins import Definition

_MAX_ROWS = 1000  # the search sees a sample of a larger table
_DRAWS, _REFINED, _MAX_ROUNDS = 400, 16, 20  # draws in each round, and those of them that are refined
_MAX_RESTARTS = 6
_AGREEING = 3  # independent starts that must reach the optimum
_EXACT = 1e-7  # an error below this is rounding
_OUTLIER = 6  # times the median error
_HUGE = 2.0**100  # a linear coefficient of this size makes its term stand out from any other


class _Search:
    """A candidate is an array of all the coefficients."""

    def __init__(self, law: Law, function: UserFunction, runs: pd.DataFrame, given: dict[str, Array]) -> None:
        self.law, self.function, self.given, self.random = law, function, given, np.random.default_rng(0)
        runs = runs.sample(min(len(runs), _MAX_ROWS), random_state=0)
        self.inputs, self.observed = [runs[name].to_numpy(float) for name in law.inputs], runs[law.target].to_numpy()
        self.scale = self.observed if law.relative else np.full(len(runs), self.observed.std())
        self.signed = np.array([law.signed is None or name in law.signed for name in law.coefficients])
        self.linear = np.zeros(len(law.coefficients), bool)

    def predict(self, values: Array) -> Array:
        return self.function.once(self.inputs, dict(zip(self.law.coefficients, values, strict=True)))

    def draw(self, count: int) -> Array:
        """Mostly of the size of an exponent. Else that of a column, as in exp(-x/k) or k*x, or of any size at all."""
        random, shape = self.random, (count, len(self.linear))
        cells = random.choice(np.concatenate([*self.inputs, self.observed]), shape)
        powers = np.choose(random.integers(3, size=shape), [1, -1, random.uniform(-1, 1, shape)])
        like_cells = np.where(cells == 0, 1, np.abs(cells)) ** powers * 10 ** random.normal(0, 0.5, shape)
        others = [
            like_cells,
            like_cells,
            np.abs(cells),
            np.abs(np.log(like_cells)),
            10 ** random.uniform(-12, 16, shape),
        ]
        is_other = random.random(shape) < random.choice([0, 0.3, 0.6], (count, 1))
        sizes = np.where(
            is_other, np.choose(random.integers(5, size=shape), others), 10 ** random.uniform(-2, 0.7, shape)
        )
        negative = self.signed & (random.random(shape) < random.choice([0, 0.5], (count, 1)))
        return np.where(negative, -1, 1) * np.maximum(sizes, 1e-30)

    def with_given(self, draws: Array) -> Array:
        for name, choices in self.given.items():
            draws[:, self.law.coefficients.index(name)] = self.random.choice(choices, len(draws))
        return draws

    def find_linear(self) -> None:
        """A function is linear in some coefficients if, between any two values of them, it gives the mean."""
        draws = np.vstack([self.with_given(self.draw(_DRAWS)), self.draw(5 * _DRAWS)])
        defined = (values for values in draws if np.isfinite(self.predict(values)).all())
        if not (bases := [values for _, values in zip(range(8), defined, strict=False)]):
            self._refuse(draws)
        for index in range(len(self.linear)):
            self.linear[index] = True
            self.linear[index] = all(self._is_linear(base, size) for base in bases for size in (1e-9, 1, 1e9, 1e18))

    def _is_linear(self, base: Array, size: float) -> bool:
        one, other = np.where(self.linear, size * self.random.normal(size=(2, len(base))), base)
        first, middle, last = map(self.predict, (one, (one + other) / 2, other))
        return bool((np.abs(first + last - 2 * middle) <= 1e-9 * (np.abs(first) + np.abs(last))).all())

    def _refuse(self, draws: Array) -> None:
        if self.function.last_error:
            with self.function.definition.blamed():
                raise self.function.last_error
        row = np.mean([~np.isfinite(self.predict(values)) for values in draws[::20]], axis=0).argmax()
        place = ", ".join(
            f"{name} = {column[row]:g}" for name, column in zip(self.law.inputs, self.inputs, strict=True)
        )
        raise InputError(
            f"{self.function.definition} gives NaN or infinity at {place} for all the coefficients that were tried. "
            "Look for a logarithm or a power of a number that is not positive, or give the coefficients default values"
        )

    def project(self, values: Array) -> tuple[Array, Array]:
        """The candidate with the best linear coefficients for its other ones, and its residuals."""
        values = np.where(self.linear, 0, values)
        predicted, free = self.predict(values), np.flatnonzero(self.linear)
        terms = (
            np.array([self.predict(values + _HUGE * step) - predicted for step in np.eye(len(values))[free]]) / _HUGE
        )
        while len(free) and np.isfinite(sizes := np.linalg.norm(terms / self.scale, axis=1) + 1e-300).all():
            wanted = (self.observed - predicted) / self.scale
            solved = np.linalg.lstsq((terms / self.scale).T / sizes, wanted, rcond=1e-9)[0] / sizes
            if (allowed := self.signed[free] | (solved > 0)).all():
                values[free], predicted = solved, predicted + solved @ terms
                break
            free, terms = free[allowed], terms[allowed]
        residuals = np.log(predicted / self.observed) if self.law.relative else (predicted - self.observed) / self.scale
        return values, np.where(np.abs(residuals) < 1e30, residuals, 1e30)

    def error(self, values: Array) -> float:
        return float(np.sqrt(np.mean(self.project(values)[1] ** 2))) + _EXACT

    def refine(self, start: Array) -> Array:
        from scipy.optimize import leastsq

        def values(steps: Array) -> Array:
            """Steps multiply a coefficient, so that its size does not matter. A signed one can still cross zero."""
            factors = np.ones(len(start))
            factors[moved] = np.where(self.signed[moved], np.sinh(steps) / np.sinh(2), np.exp(steps - 2))
            return np.where(start == 0, 1e-3, start) * factors

        ones = np.ones((moved := ~self.linear).sum())
        options = {"diag": ones, "factor": 0.3, "maxfev": 60 * (len(ones) + 1), "full_output": True}
        steps = leastsq(lambda steps: self.project(values(steps))[1], 2 * ones, **options)[0] if len(ones) else ones
        return self.project(values(steps))[0]

    def optima(self) -> tuple[list[Array], bool]:
        """The best distinct local optima, and whether enough independent starts reached the best of them."""
        self.find_linear()
        found: list[tuple[float, bool, Array]] = []  # its error, whether its start was independent, and the candidate

        def explore(draws: Array, count: int, independent: bool = True) -> None:
            # The best draws often lie in one basin, so some that are merely good are refined too.
            order = np.argsort([self.error(values) for values in draws])
            for start in draws[order[np.geomspace(1, len(draws) / 2, count).astype(int) - 1 + np.arange(count)]]:
                found.append((self.error(optimum := self.refine(start)), independent, optimum))

        if self.given:  # first, so that it wins a tie
            explore(self.with_given(self.draw(_DRAWS)), _REFINED)
        history: list[float] = []
        while len(history) < _MAX_ROUNDS:
            explore(self.draw(_DRAWS), _REFINED)
            best, draws = min(found, key=lambda each: each[0])[2], self.draw(_DRAWS)
            explore(np.where(self.random.random(draws.shape) < 0.5, best, draws), _REFINED // 2, independent=False)
            history.append(min(error for error, _, _ in found))
            agreeing = sum(independent and error < 1.001 * history[-1] + _EXACT for error, independent, _ in found)
            patience = 1 + (~self.linear).sum() // 2
            if agreeing >= _AGREEING and len(history) > patience and history[-1 - patience] < 1.001 * history[-1]:
                break
        distinct: dict[tuple[float, int], Array] = {}
        for error, _, values in found:
            distinct.setdefault((round(np.log(error), 1), int((values < 0).sum())), values)
        best = min(found, key=lambda each: each[0])[2]
        self.function.check(self.inputs, dict(zip(self.law.coefficients, best, strict=True)))
        is_confirmed = agreeing >= _AGREEING or history[-1] < 10 * _EXACT
        return [*(distinct[key] for key in sorted(distinct)[:5]), best], is_confirmed


def _given_starts(law: Law, definition: Definition, runs: pd.DataFrame) -> dict[str, Array]:
    starts = {**(definition.function.__kwdefaults__ or {}), **law.starts(Problem(law, runs).typical)}
    if unknown := {*starts, *(law.signed or ())} - set(law.coefficients):
        raise InputError(f"{definition} has no coefficient {min(unknown)!r}, which its `start` or `signed` names")
    for name, start in starts.items():
        least = -np.inf if law.signed is None or name in law.signed else 0
        if not all(isinstance(value, int | float) and least <= value < np.inf for value in np.ravel(start).tolist()):
            raise InputError(
                f"the coefficient {name} of {definition} cannot start at {start!r}. A start is a number, and it may "
                "be negative only if the coefficient is signed"
            )
    return {name: np.ravel(start) for name, start in starts.items()}


def _starting_at(law: Law, runs: pd.DataFrame, values: dict[str, float]) -> Law:
    units, signed = Problem(law, runs).steps(values, 1e-3), law.coefficients if law.signed is None else law.signed
    # A positive coefficient is fitted by its logarithm, and so cannot start at 0.
    at_zero = {name: units[name] for name in values if name not in signed and values[name] < units[name] / 100}
    return replace(law, start=values | at_zero, signed=signed, units=units)


class _Optimum(NamedTuple):
    score: float  # the deviance and the penalties
    law: Law  # which starts there
    residuals: Array
    negative: list[str]  # though neither `signed` nor a start said that they might be
    is_confirmed: bool


def _polish(searcher: _Search, runs: pd.DataFrame, presumed_positive: list[str]) -> _Optimum:
    """The best of the search's optima, under the law's own objective and on all the runs."""
    law, (optima, is_confirmed), results = searcher.law, searcher.optima(), []
    for values in optima:
        ready = _starting_at(law, runs, dict(zip(law.coefficients, values, strict=True)))
        for _ in range(_MAX_RESTARTS):  # along a flat, curved valley the solver can run out of steps
            problem, start = Problem(ready, runs), ready.starts({})
            point = problem.solve(np.ones((1, len(runs))))[0]
            solved = {name: float(value) for name, value in problem.coefficients(point).items()}
            residuals, ready = problem.residuals(point), _starting_at(law, runs, solved)
            if np.allclose([*start.values()], [*ready.starts({}).values()], rtol=1e-3, atol=0):
                break
        error = np.abs(residuals).mean() if law.objective == "huber" else np.sqrt((residuals**2).mean())
        if np.isfinite(error):
            # An optimum with unexpected signs, or a degenerate one, has to fit significantly better to be chosen.
            negative = [name for name in presumed_positive if solved[name] < 0]
            penalty = CHI_SQUARE_95 * (min(len(negative), 2) + bool(objection(ready, runs)))
            score = round(2 * len(runs) * np.log(max(error, _EXACT)) + penalty, 2)
            results.append(_Optimum(score, ready, residuals, negative, is_confirmed))
    if not results:
        raise InputError(f"{searcher.function.definition} is not positive in every row at any optimum that was found")
    return min(results, key=attrgetter("score"))


@np.errstate(all="ignore")
def search(law: Law, function: UserFunction, runs: pd.DataFrame) -> tuple[Law, Array, list[str]]:
    """The law, made ready for the solver with the optimum as its start. Also its residuals, and any warnings."""
    observed = runs[law.target]
    is_positive = bool((observed > 0).all())
    objective = law.objective or ("huber" if is_positive and law.target not in ("error", "accuracy") else "squares")
    if not (is_positive or objective == "squares"):
        raise InputError(f"the objective {objective} needs a positive {law.target}; use --objective squares")
    law = replace(law, function=function, objective=objective, relative=objective != "squares")
    if not (law.relative and law.target == "loss"):  # a loss's usual drift is about a tenth of its spread in a sweep
        law = replace(law, drift=0.1 * (np.log(observed).std() if law.relative else 1))
    given = _given_starts(law, function.definition, runs)
    positive = [name for name in law.coefficients if law.signed is None and min(given.get(name, [0])) >= 0]

    best = _polish(searcher := _Search(law, function, runs, given), runs, positive)
    # The search minimizes squares, so a typo in the table can lead it to an optimum that the Huber loss cannot leave.
    usual = runs[np.abs(best.residuals) <= max(0.05, _OUTLIER * np.median(np.abs(best.residuals)))]
    if objective == "huber" and len(law.coefficients) < len(usual) < len(runs):
        best = min(_polish(_Search(law, function, usual, given), runs, positive), best, key=attrgetter("score"))
    # With few noisy runs, E + A/N^alpha often fits slightly better with a negative E, and then extrapolates badly.
    bounded = set(positive).intersection(np.array(law.coefficients)[searcher.linear])
    if law.target == "loss" and bounded.intersection(best.negative):
        constrained = replace(law, signed=set(law.coefficients) - bounded)
        best = min(best, _polish(_Search(constrained, function, usual, given), runs, positive), key=attrgetter("score"))
    return best.law, best.residuals, list(_warnings(best))


def _warnings(best: _Optimum) -> Iterator[str]:
    law = best.law
    if not best.is_confirmed:
        yield "Few starts of the search reached this fit, so a better one may exist. Give the coefficients defaults."
    if best.negative and law.target == "loss":
        yield f"The fit has a negative {', '.join(best.negative)}. Say which may be with @plugins.law(signed=[...])."
    if at_zero := [
        name for name, start in law.starts({}).items() if start == law.units[name] and name not in (law.signed or ())
    ]:
        yield f"The fit holds {', '.join(at_zero)} at the bound 0. Allow either sign with @plugins.law(signed=[...])."
