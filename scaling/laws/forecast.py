"""A law fitted to runs: its weights, backtests, bootstrap and intervals, and the choice between laws."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np
import pandas as pd

from scaling.laws.engine import Problem
from scaling.laws.forms import find_law
from scaling.laws.law import Array, Law, Weights
from scaling.laws.reading import PARAM_COUNTS
from scaling.laws.selection import SAME_SIZE, budgets, clusters, on_frontier
from scaling.laws.support import objection

LEVEL = 0.9
Z = NormalDist().inv_cdf((1 + LEVEL) / 2)
_CUTS = (1.5, 3, 10, 30)  # a backtest keeps the runs that are at least this many times smaller than the largest
# The laws that are compared by default, by the fewest runs that allow it. The tied law is a last resort, since it
# assumes the very thing that a sweep is run to measure: how to split compute between size and tokens.
CANDIDATES = {5: ("tied",), 8: ("chinchilla",), 12: ("chinchilla", "coupled")}
_USUAL_FLOOR, _FLOOR_SPREAD = 0.7, 0.1  # the prior on E over the best loss, which is 0.67 to 0.77 on eight tables
_FLOORS_TRIED = 8
_CORRELATED_RUNS = 5  # a wrong form gives neighbouring runs similar errors, so this many count as one observation
CHI_SQUARE_95 = 3.84  # for one coefficient


@dataclass(frozen=True)
class Backtest:
    fitted: int  # runs
    held_out: int
    reach: float  # how many times larger the largest held-out run is than the largest fitted one
    error: float  # the weighted mean of the absolute errors
    largest_error: float  # signed, at the best of the largest runs; above zero, the forecast was too high


def run_scale(law: Law, runs: pd.DataFrame) -> Array:
    """How large each run is. All are equally large if no input of the law says."""
    if law.inputs == ("loss",):
        return runs["loss"].to_numpy() ** -20.0  # as compute, by Kaplan's L(C)
    sizes = [name for name in law.inputs if name in (*PARAM_COUNTS.values(), "tokens", "flops")]
    if "flops" not in runs or (len(sizes) < 2 and "flops" not in sizes):
        return runs[sizes].prod(axis=1).to_numpy()
    return budgets(runs).fillna(runs["flops"]).to_numpy()


def _folds(law: Law, runs: pd.DataFrame) -> Array:
    """Which runs each fit sees: first all of them, then fewer and smaller ones."""
    scale = run_scale(law, runs)
    folds = [np.ones(len(runs), bool)]
    for cut in _CUTS:
        kept = scale <= 1.05 * scale.max() / cut
        # Two sizes that vary a little with another input determine a curve in theory, but not in practice.
        has_sizes = not law.is_generic or clusters(pd.Series(scale[kept]), SAME_SIZE).nunique() >= 3
        if kept.sum() < folds[-1].sum() and has_sizes and objection(law, runs[kept]) is None:
            folds.append(kept)
    return np.array(folds)


def frontier_weights(runs: pd.DataFrame, folds: Array) -> Array:
    """Most weight goes to the runs that resemble the one to forecast: large, and nearly compute-optimal.

    A run's weight is the square root of its compute times the square of its efficiency, the share of its compute with
    which the frontier reaches the same loss. The losses come from a pilot fit, so that noise gives no run more weight.
    """
    flops = np.log(runs["flops"].to_numpy())
    scale = run_scale(find_law("coupled"), runs)
    by_compute = folds * np.exp((flops - flops.max()) / 2)
    pilot = Problem(find_law("coupled" if folds[-1].sum() > 6 else "tied"), runs)
    weights = by_compute.copy()
    for row, kept, fitted in zip(weights, folds, pilot.predict(pilot.solve(by_compute), runs), strict=True):
        x, y = flops[kept], np.log(fitted[kept])
        best = on_frontier(scale[kept], y)
        if np.ptp(x[best]) > 0.1 and (slope := -np.polyfit(x[best], y[best], 1)[0]) > 1e-3:
            order = np.argsort(x[best])
            excess = np.maximum(0, y - np.interp(x, x[best][order], y[best][order]))
            row[kept] *= np.exp(-2 * np.minimum(excess / slope, 10))
    return weights


def _effective_count(weights: Array) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum())


def _deviance(weights: Array, error: Array | float, least_error: float) -> Array | float:
    """Twice a log likelihood ratio, for Laplace errors, which the Huber loss nearly assumes."""
    return 2 * _effective_count(weights) * np.log((error + 1e-7) / (least_error + 1e-7))


def _refit_with_floors(problem: Problem, point: Array, weights: Array, floors: Array) -> Array:
    """For each value of the irreducible loss E, the best point that has it."""
    starts = np.tile(point, (len(floors), 1))
    starts[:, problem.law.coefficients.index("E")] = np.log(floors)
    return replace(problem, fixed=["E"]).descend(starts, np.tile(weights, (len(floors), 1)))[0]


def _with_floor_prior(problem: Problem, point: Array, weights: Array) -> Array:
    """A forecast depends strongly on the irreducible loss E, which a short sweep barely constrains.

    This gives the posterior mode under a prior on E, then the points at the ends of the range that it leaves open.
    """
    least = problem.predict(point, problem.runs).min()  # by the law, since the table's lowest may be a typo
    shares = np.linspace(problem.coefficients(point)["E"] / least, _USUAL_FLOOR, _FLOORS_TRIED + 1)
    tried = np.vstack([point, _refit_with_floors(problem, point, weights, shares[1:] * least)])
    errors = np.average(np.abs(problem.residuals(tried)), axis=1, weights=weights)
    penalty = _deviance(weights, errors, errors[0]) / _CORRELATED_RUNS + ((shares - _USUAL_FLOOR) / _FLOOR_SPREAD) ** 2
    best = np.nanargmin(penalty)
    margin = Z * _FLOOR_SPREAD * np.sqrt(best / _FLOORS_TRIED)  # the further E moved, the more the prior decided it
    ends = np.clip(shares[best] + np.array([-margin, margin]), 1e-9, max(0.95, shares[best])) * least
    return np.vstack([tried[best], *(_refit_with_floors(problem, tried[best], weights, ends) if best else ())])


@dataclass(frozen=True, eq=False)
class FittedLaw:
    problem: Problem
    weights: Array  # a row for the whole fit, then one for each backtest
    test_weights: Array  # how much each run counts when a backtest forecasts it
    samples: int
    seed: int
    has_floor_prior: bool = False

    @property
    def law(self) -> Law:
        return self.problem.law

    @cached_property
    def _solved(self) -> Array:
        return self.problem.solve(self.weights)

    @cached_property
    def plausible(self) -> Array:
        """The full fit's point, then any others that an interval must include but that the bootstrap cannot find."""
        point = self._solved[0]
        return _with_floor_prior(self.problem, point, self.weights[0]) if self.has_floor_prior else point[None]

    @cached_property
    def points(self) -> Array:
        """The backtests measure the form's own error, so they get no prior."""
        return np.vstack([self.plausible[0], self._solved[1:]])

    @cached_property
    def errors(self) -> Array:
        """For each fit and run."""
        runs = self.problem.runs
        return self._error(self.problem.predict(self.points, runs), runs[self.law.target].to_numpy())

    @np.errstate(all="ignore")
    def _error(self, predicted: Array, observed: Array) -> Array:
        if self.law.relative:
            return np.log(np.fmax(predicted, 1e-12 * (observed if self.law.is_generic else 1)) / observed)
        return np.nan_to_num((predicted - observed) / self.problem.target_unit, nan=1e6, posinf=1e6, neginf=-1e6)

    def _shifted(self, values: Array, errors: Array) -> Array:
        return values * np.exp(errors) if self.law.relative else values + errors * self.problem.target_unit

    def as_fraction(self, errors: Array) -> Array:
        """Of the value, or, where errors are not relative, of the target's standard deviation."""
        return np.expm1(errors) if self.law.relative else errors

    @property
    def r_squared(self) -> float:
        observed = self.problem.runs[self.law.target].to_numpy()
        errors = self.problem.predict(self.points[0], self.problem.runs) - observed
        return float(1 - np.mean(errors**2) / observed.var()) if np.ptp(observed) else 0.0

    @property
    def mean_error(self) -> float:
        return float(np.average(np.abs(self.errors[0]), weights=self.weights[0]))

    @cached_property
    def backtests(self) -> list[Backtest]:
        scale = run_scale(self.law, self.problem.runs)
        largest = np.lexsort((self.problem.runs.get("loss", scale), -scale))[0]
        return [
            Backtest(
                fitted=int(kept.sum()),
                held_out=int((~kept).sum()),
                reach=float(scale.max() / scale[kept].max()),
                error=float(np.average(np.abs(errors[~kept]), weights=self.test_weights[~kept])),
                largest_error=float(errors[largest]),
            )
            for kept, errors in zip(self.weights[1:] > 0, self.as_fraction(self.errors[1:]), strict=True)
        ]

    @property
    def backtest_error(self) -> float | None:
        """Over all backtests. One that kept more of the runs is more like the real fit, and counts for more."""
        if not self.backtests:
            return None
        return float(np.average([test.error for test in self.backtests], weights=[t.fitted for t in self.backtests]))

    @cached_property
    def draws(self) -> Array:
        """The bootstrap's points."""
        random = np.random.default_rng(self.seed)
        count, size = len(self.problem.runs), len(self.law.coefficients)
        residuals, start = self.problem.residuals(self.points[0]), self.problem.restarted(self.points[0])
        blocks = []
        for block in np.array_split(np.arange(self.samples), 1 + self.samples * count // 1_000_000):
            shape = (len(block), count)
            weights, shifts = np.broadcast_to(self.weights[0], shape), np.zeros(shape)
            if self.law.objective == "huber" and _effective_count(self.weights[0]) >= 1.5 * size and count >= 3 * size:
                # Rubin's Bayesian bootstrap: unlike resampling rows, it never drops a size that the law needs.
                weights = weights * random.exponential(size=shape)
            else:
                # Reweighting so few runs understates their scatter. This is a parametric bootstrap instead.
                noise_factor = np.sqrt((count - size) / random.chisquare(count - size, (len(block), 1)))
                shifts = residuals + self._scatter(residuals) * noise_factor * random.normal(size=shape)
            blocks.append(self.problem.descend(np.tile(start, (len(block), 1)), weights, shifts, 1e-6)[0])
        return np.concatenate(blocks)

    def coefficients(self, points: Array) -> dict[str, Array]:
        values = self.problem.coefficients(points)
        if "E" in values and not self.law.is_generic:  # the solver works on its logarithm, which never reaches 0
            values["E"] = np.where(values["E"] < 1e-4 * self.problem.runs[self.law.target].min(), 0.0, values["E"])
        return values | {name: values[other] for name, other in self.law.same.items()}

    def _coordinates(self, at: Mapping[str, Array] | pd.DataFrame) -> Array:
        """A unit is a factor of ten, or the whole range of the runs in an input that is not always positive."""
        coordinates = []
        for name in self.law.inputs:
            seen, asked = self.problem.runs[name].to_numpy(), np.asarray(at[name], float)
            logs = np.log10(np.where(asked > 0, asked, seen.min() / 100)) if seen.min() > 0 else None
            coordinates.append(asked / (np.ptp(seen) or 1) if logs is None else logs)
        return np.column_stack(coordinates)

    def distance(self, at: Mapping[str, Array] | pd.DataFrame, kept: Array | slice = slice(None)) -> Array:
        """How many factors of ten a row lies beyond the runs: in any input, or in the product or ratio of two."""
        axes = np.eye(len(self.law.inputs))
        pairs = [first + sign * second for first, second in itertools.combinations(axes, 2) for sign in (1, -1)]
        directions = np.array([*axes, *pairs]).T
        seen, asked = self._coordinates(self.problem.runs)[kept] @ directions, self._coordinates(at) @ directions
        return np.maximum(asked - seen.max(axis=0), seen.min(axis=0) - asked).max(axis=1).clip(0)

    @cached_property
    def noise(self) -> float:
        return self._scatter(self.errors[0])

    def _scatter(self, residuals: Array) -> float:
        """The standard deviation of runs about the law, corrected for the fitted coefficients."""
        size = len(self.law.coefficients)
        if self.law.objective != "huber":
            return float(np.sqrt(np.average(residuals**2, weights=self.weights[0]) / (1 - size / len(residuals))))
        # A Huber fit passes through about as many runs as it has coefficients. For the rest, take the mean absolute
        # error, which an outlier affects less than the mean square.
        free = np.argsort(np.abs(residuals))[size:]
        return float(np.sqrt(np.pi / 2) * np.average(np.abs(residuals[free]), weights=self.weights[0][free]))

    @cached_property
    def drift(self) -> float:
        """The error of each tenfold extrapolation: the law's prior, pooled with this table's backtests."""
        squared_errors = squared_distances = 0.0
        for kept, errors in zip(self.weights[1:] > 0, self.errors[1:], strict=True):
            weights = self.test_weights[~kept] / self.test_weights[~kept].sum() * kept.mean() ** 2
            squared_errors += weights @ np.maximum(errors[~kept] ** 2 - self.noise**2, 0)
            squared_distances += weights @ self.distance(self.problem.runs, kept)[~kept] ** 2
        usual = 0.046**2 if self.law.inputs == ("loss",) else 1.0  # it counts as one backtest of tenfold compute
        return float(np.sqrt((usual * self.law.drift**2 + squared_errors) / (usual + squared_distances)))

    def _local_noise(self, at: Mapping[str, Array] | pd.DataFrame) -> Array:
        """Where the law misses the nearest runs, as it does badly undertrained ones, it will miss a new one too."""
        gaps = ((self._coordinates(at)[:, None] - self._coordinates(self.problem.runs)) ** 2).sum(axis=2)
        nearest = np.argpartition(gaps, 2, axis=1)[:, :3]
        return np.maximum(self.noise, np.sqrt((self.errors[0][nearest] ** 2).mean(axis=1)))

    @cached_property
    def _with_low_floor(self) -> Array | None:
        """A short sweep can underestimate E badly, and no bootstrap of its runs will show that."""
        floor = (_USUAL_FLOOR - _FLOOR_SPREAD) * self.problem.runs[self.law.target].min()
        if self.law.is_generic or self.coefficients(self.points[0]).get("E", floor) >= floor:
            return None
        return _refit_with_floors(self.problem, self.points[0], self.weights[0], np.array([floor]))[0]

    @np.errstate(all="ignore")
    def predict(self, at: Mapping[str, Array] | pd.DataFrame) -> tuple[Array, Array, Array]:
        """The value and the two ends of its interval, which combines noise, the bootstrap and drift."""
        at = pd.DataFrame({name: np.asarray(at[name], float) for name in self.law.inputs})
        value = self.problem.predict(self.points[0], at)
        blocks = [at[i : i + 200] for i in range(0, len(at), 200)]
        draws = (self.problem.predict(self.draws, block) for block in blocks)
        # A law of the user's may be undefined here under some of the bootstrap's coefficients.
        ends = np.hstack(
            [interval(np.where(np.isnan(own), value[rows.index], own)) for own, rows in zip(draws, blocks, strict=True)]
        )
        below, above = self._error(ends, value)
        rest = Z * np.hypot(np.hstack([self._local_noise(block) for block in blocks]), self.drift * self.distance(at))
        low, high = self._shifted(value, np.array([-np.hypot(below.clip(max=0), rest), np.hypot(above.clip(0), rest)]))
        if (point := self._with_low_floor) is not None:
            high = np.where(self.distance(at) > 0, np.maximum(high, self.problem.predict(point, at)), high)
        return value, low, high


def t_quantile(degrees_of_freedom: float) -> float:
    """The counterpart of `Z` in Student's t distribution."""
    from scipy.special import stdtrit

    return stdtrit(degrees_of_freedom, (1 + LEVEL) / 2)


def interval(draws: Array) -> Array:
    return np.quantile(np.nan_to_num(draws, posinf=1e300), [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0, method="weibull")


def interval_with(values: Array, draws: Array) -> tuple[float, float]:
    low, high = interval(draws).tolist()
    return min(low, float(values.min())), max(high, float(values.max()))


def fit_law(law: Law, runs: pd.DataFrame, samples: int, seed: int) -> FittedLaw:
    folds = _folds(law, runs)
    weights = frontier_weights(runs, folds) if law.weights == "frontier" else folds.astype(float)
    return FittedLaw(Problem(law, runs), weights, weights[0], samples, seed)


@dataclass(frozen=True)
class Candidate:
    law: str
    weights: Weights
    backtest_error: float | None
    ruled_out: bool  # the runs fit a more general law significantly better


def choose(
    laws: Mapping[str, Law], weightings: Sequence[Weights], runs: pd.DataFrame, samples: int, seed: int
) -> tuple[str, FittedLaw, list[Candidate]]:
    """The law and weights with the best backtests, among those that the runs do not rule out.

    Backtests alone favour a law that is too simple, since they see fewer runs than the real fit does.
    """
    count = len(runs.drop_duplicates(["params", "tokens"]))
    names = CANDIDATES[max(fewest for fewest in CANDIDATES if fewest <= count)]
    folds = _folds(laws[names[-1]], runs)
    weights = {"frontier": frontier_weights(runs, folds), "equal": folds.astype(float)}
    models = {}
    for weighting in weightings:
        problems = [Problem(replace(laws[name], weights=weighting), runs) for name in names]
        nested = [FittedLaw(problem, weights[weighting], weights["frontier"][0], samples, seed) for problem in problems]
        for name, model in zip(names, nested, strict=True):
            ruled_out = bool(_deviance(model.weights[0], model.mean_error, nested[-1].mean_error) > CHI_SQUARE_95)
            models[Candidate(name, weighting, model.backtest_error, ruled_out)] = model
    # A tie goes to the earlier candidate.
    best = min(models, key=lambda candidate: (candidate.ruled_out, round(candidate.backtest_error or 0, 6)))
    return best.law, replace(models[best], has_floor_prior=True), list(models)
