"""`fit`, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, get_args

import numpy as np
import pandas as pd

from scaling import plugins
from scaling.errors import InputError
from scaling.laws import forecast
from scaling.laws.allocation import Allocation, Allocator, FlopCount, perplexities
from scaling.laws.forecast import Backtest, Candidate, FittedLaw
from scaling.laws.forms import find_law
from scaling.laws.law import FitObjective, Law, Weights
from scaling.laws.reading import Reading, Runs, TableSource, read_arguments, read_queries, read_runs
from scaling.laws.search import search
from scaling.laws.selection import AtEdge, check_count
from scaling.laws.support import Unsupported, describe_pooling, objection
from scaling.laws.user_function import UserFunction

MAX_SAMPLES = 100_000


@dataclass(frozen=True, eq=False)
class Fit:
    law: str
    models: tuple[FittedLaw, ...]  # the law's, then its companion's
    candidates: list[Candidate]  # what was compared, if no law was named
    table: Runs
    reading: Reading
    left_out: pd.DataFrame  # row, run, reason
    at_edge: Sequence[int] = ()  # the rows left out because their IsoFLOP curve has no interior minimum
    warnings: Sequence[str] = ()

    @property
    def model(self) -> FittedLaw:
        return self.models[0]

    @property
    def formula(self) -> str:
        return "; ".join(model.law.formula for model in self.models)

    @property
    def points(self) -> pd.DataFrame:
        """What the law was fitted to: runs, or the best point of each budget or grid."""
        return self.model.problem.runs

    @cached_property
    def coefficients(self) -> dict[str, float]:
        return {name: float(value) for m in self.models for name, value in m.coefficients(m.points[0]).items()}

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """90% bootstrap intervals."""
        return {
            name: forecast.interval_with(model.coefficients(model.plausible)[name], draws)
            for model in self.models
            for name, draws in model.coefficients(model.draws).items()
        }

    @property
    def backtests(self) -> list[Backtest]:
        return self.model.backtests

    @property
    def backtest(self) -> Backtest | None:
        """The backtest that is nearest to a tenfold extrapolation, if the smaller runs alone can support the law."""
        return min(self.backtests, key=lambda test: abs(np.log(test.reach / 10)), default=None)

    @property
    def outliers(self) -> pd.Series:
        """The errors, by row, of runs that count in the fit and yet lie far from it. They are often typos."""
        errors, weights = self.model.errors[0], self.model.weights[0]
        far = np.abs(errors) > max(0.05, 10 * np.median(np.abs(errors)))
        far &= (weights >= np.median(weights) / 3) & ("run" in self.points)
        return pd.Series(self.model.as_fraction(-errors[far]), index=self.points.index[far])

    @cached_property
    def _flop_count(self) -> FlopCount:
        return FlopCount(self.table.frame)

    def predict(self, table: TableSource) -> pd.DataFrame:
        """For each row of inputs, in order: the prediction, and `low` and `high`, the ends of its 90% interval."""
        at = read_queries(table, self.reading, self.table, self.model.law.inputs)
        given = {"params", "tokens", "flops"}.intersection(at)
        if len(given) == 2 and "tokens" in self.table.frame and "params" in self.table.frame:
            if "params" not in given:
                at["params"] = self._flop_count.params((at["flops"] / at["tokens"]).to_numpy())
            per_token = self._flop_count.per_token(at["params"].to_numpy())
            at["tokens"] = at["tokens"] if "tokens" in given else at["flops"] / per_token
            at["flops"] = at["flops"] if "flops" in given else at["tokens"] * per_token
        answer = at.copy()
        for model in self.models:
            target, prefix = model.law.target, "" if model is self.model else f"{model.law.target}_"
            values = np.array(model.predict(at))
            for row in at.index[~(np.isfinite(values).all(axis=0) & ((values[0] > 0) | (not model.law.relative)))]:
                raise InputError(f"row {row} is outside the range where this law gives a valid {target}")
            answer[[target, f"{prefix}low", f"{prefix}high"]] = values.T
            if target == "loss" and self.table.loss_is_nats:
                answer[["perplexity", "perplexity_low", "perplexity_high"]] = perplexities(values).T
            if target == "error" and not model.law.is_generic:
                answer["high"] = answer["high"].clip(upper=1)
                answer[["accuracy", "accuracy_low", "accuracy_high"]] = 1 - answer[["error", "high", "low"]].to_numpy()
        return answer.reset_index(drop=True).rename(columns=self.table.arguments)

    @property
    def can_plan(self) -> bool:
        return self.model.law.can_plan

    @cached_property
    def size_exponent(self) -> tuple[float, float, float] | None:
        """The power of compute by which the best size grows across the table, and the ends of its interval."""
        if not self.can_plan:
            return None
        allocator, points = Allocator(self.model, self._flop_count), np.vstack([self.model.plausible, self.model.draws])
        least, most = self.points["flops"].min(), self.points["flops"].max()
        slopes = np.log(allocator.best_params(points, most) / allocator.best_params(points, least)) / np.log(
            most / least
        )
        return float(slopes[0]), *forecast.interval_with(*np.split(slopes, [len(self.model.plausible)]))

    def _allocator(self, served: float, unique_tokens: float | None) -> Allocator:
        if not self.can_plan:
            raise InputError(
                f"--law {self.law} does not give the loss from parameters and tokens alone; "
                "leave --law out to size a run"
            )
        if unique_tokens is not None and not ("unique_tokens" in self.model.law.inputs and unique_tokens > 0):
            raise InputError("--unique-tokens must be above 0, and needs --law repeated")
        if not served >= 0:
            raise InputError("the tokens to be served cannot be negative")
        for name, least in (("params", 1e3), ("tokens", 1e4)):
            if self.points[name].median() < least:
                raise InputError(
                    f"the {name} are too small to be plain counts ({self.points[name].median():g}), so FLOPs cannot "
                    f"be worked out. Write the unit in the header, as in '{name} (M)'"
                )
        return Allocator(self.model, self._flop_count, self.table.loss_is_nats, served, unique_tokens or np.inf)

    def for_budget(self, flops: float, *, served: float = 0, unique_tokens: float | None = None) -> Allocation:
        """The run with the lowest loss for these FLOPs, which also pay for serving `served` tokens."""
        return self._allocator(served, unique_tokens).for_budget(float(flops))

    def for_loss(self, loss: float, *, served: float = 0, unique_tokens: float | None = None) -> Allocation:
        """The run that reaches this loss for the fewest FLOPs, those of serving `served` tokens included."""
        allocator = self._allocator(served, unique_tokens)
        flops, low, high = allocator.budgets_for(loss)
        if flops is None:
            raise InputError(
                f"by this law, even a billion times the compute of the largest run does not reach a loss of {loss:g}"
            )
        return replace(allocator.for_budget(flops), flops_range=(low, high))

    def to_dict(self) -> dict[str, Any]:
        return {
            "law": self.law,
            "formula": self.formula,
            "objective": self.model.law.objective,
            "weights": self.model.law.weights,
            "candidates": [asdict(candidate) for candidate in self.candidates],
            "coefficients": self.coefficients,
            "intervals": self.intervals,
            "size_exponent": self.size_exponent,
            "level": forecast.LEVEL,
            "samples": self.model.samples,
            "params_count": self.table.count,
            "columns": self.table.origins,
            "runs": len(self.table.names) - len(self.left_out),
            "mean_error": self.model.mean_error,
            "r_squared": self.model.r_squared,
            "errors": "relative" if self.model.law.relative else "standard deviations",
            "warnings": list(self.warnings),
            "backtest": asdict(self.backtest) if self.backtest else None,
            "backtests": [asdict(test) for test in self.backtests],
            "outliers": [{"row": row, "off_by": error} for row, error in self.outliers.items()],
            "left_out": self.left_out.to_dict("records"),
        }


def fit(
    table: TableSource,
    law: str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, Any] | None = None,
    params: str | None = None,
    flops: str | None = None,
    objective: str | None = None,
    weights: str | None = None,
    samples: int = 1000,
    seed: int = 0,
) -> Fit:
    """Fits a scaling law to a DataFrame, a file or a study's folder. Raises InputError if the runs cannot support it.

    With no `law`, it uses the form of L(N, D) that forecasts this table best. `columns` maps quantities, or the
    arguments of your own law, to headers, as in {"loss": "val/c4"}. `where` keeps the rows with given values. `params`
    (total, nonembed, with_head) and `flops` (exact, 6nd) choose how those are counted. `objective` and `weights`
    override the law's own.
    """
    if not (20 <= samples <= MAX_SAMPLES and seed >= 0):
        raise InputError(f"--samples must be from 20 to {MAX_SAMPLES:,}, and --seed at least 0")
    laws = _laws(law, objective, weights)
    name, simplest = next(iter(laws.items()))
    reading = Reading(columns or {}, {key: str(value) for key, value in (where or {}).items()}, params, flops)
    if simplest.select is None:
        return _fit_generic(name, simplest, table, reading, samples, seed)
    runs = read_runs(table, reading, (*simplest.inputs, simplest.target, *simplest.needs))
    points, reasons = simplest.select(runs.frame) if len(runs.frame) else (runs.frame, pd.Series(dtype=object))
    left_out = runs.listing(reasons)
    _check_support(law or "a law", simplest, points, left_out)

    # In a fixed order, so that the order of the table's rows changes nothing.
    points = points.sort_values([*simplest.inputs, simplest.target])
    if law is None:
        weightings = [each for each in get_args(Weights) if weights in (None, each)]
        name, model, candidates = forecast.choose(laws, weightings, points, samples, seed)
    else:
        model, candidates = forecast.fit_law(simplest, points, samples, seed), []
    if model.law.target in ("loss", "error") and not _explains_runs(model):
        raise Unsupported(
            "a law",
            f"the {model.law.target} does not fall with scale, or falls by less than it scatters. Check the columns, "
            "or add runs over a wider range of compute",
        )
    models = [model]
    if simplest.companion and simplest.companion.target in points:
        models.append(forecast.fit_law(simplest.companion, points, samples, seed))
    at_edge = [row for row, reason in reasons.items() if isinstance(reason, AtEdge)]
    return Fit(name, tuple(models), candidates, runs, reading, left_out, at_edge)


def _fit_generic(name: str, law: Law, table: TableSource, reading: Reading, samples: int, seed: int) -> Fit:
    function, arguments = UserFunction(plugins.find("law", name)), [*law.inputs, law.target]
    if not (law.inputs and law.coefficients) or len({*arguments, "run", "low", "high"}) < len(arguments) + 3:
        raise InputError(
            f"the law {name!r} needs columns as its plain arguments, then `*`, then its coefficients, as in "
            "`def law(params, *, A, alpha)`. No column may be its target, or be called run, low or high"
        )
    runs = read_arguments(table, reading, arguments)
    *inputs, target = runs.arguments
    formula = law.formula or f"{law.target} = {function.expression()}"
    law = replace(law, inputs=tuple(inputs), target=target, formula=formula)
    points, left_out = runs.frame.sort_values([*inputs, target]), runs.listing()
    _check_support(name, law, points, left_out)
    if points[target].nunique() == 1:
        raise Unsupported(name, f"the {target} is the same in every row")
    law, residuals, warnings = search(law, function, points)
    pooling = describe_pooling(runs.unread, points[inputs], residuals)
    _check_support(name, law, points, left_out, pooling)
    model = forecast.fit_law(law, points, samples, seed)
    explained = f"the law explains {max(0, model.r_squared):.0%} of the variance of the {target}"
    if not _explains_runs(model):
        raise Unsupported(name, " ".join([f"at best, {explained}. Check its form and its columns.", *pooling]))
    if model.r_squared < 0.9:
        warnings.append(f"The fit is loose: {explained}.")
    return Fit(name, (model,), [], runs, reading, left_out, warnings=pooling + warnings)


def _laws(law: str | None, objective: str | None, weights: str | None) -> dict[str, Law]:
    changes: dict[str, Any] = {"objective": objective, "weights": weights}
    changes = {key: value for key, value in changes.items() if value is not None}
    names = chain(*forecast.CANDIDATES.values()) if law is None else [law]
    laws = {name.lower(): replace(find_law(name), **changes) for name in names}
    for each in laws.values():
        for option, choices in (("objective", get_args(FitObjective)), ("weights", get_args(Weights))):
            if getattr(each, option) not in (None, *choices):
                raise InputError(f"--{option} is one of {', '.join(choices)}, not {getattr(each, option)!r}")
    return laws


def _check_support(
    name: str, law: Law, points: pd.DataFrame, left_out: pd.DataFrame, notes: Sequence[str] = ()
) -> None:
    check_count(points)
    if law.weights == "frontier" and not law.can_plan:
        raise InputError(f"--weights frontier is for laws of the loss in parameters and tokens, which {name} is not")
    if problem := objection(law, points):
        raise Unsupported(name, "\n".join([f"{problem}.", *notes, *describe_left_out(left_out)]))


def _explains_runs(model: FittedLaw) -> bool:
    observed = model.problem.runs[model.law.target].to_numpy()
    observed = np.log(observed) if model.law.relative else observed / model.problem.target_unit
    return bool(np.median(np.abs(model.errors[0])) < 0.7 * np.abs(observed - np.median(observed)).mean())


def describe_left_out(left_out: pd.DataFrame, most: int = 12) -> list[str]:
    """A line for each reason, naming its runs."""
    lines = []
    for reason, group in left_out.groupby("reason", sort=False):
        names = list(group["run"].drop_duplicates())
        more = f" and {len(names) - most} more" if len(names) > most else ""
        lines.append(f"Left out {', '.join(names[:most])}{more}: {reason}.")
    return lines
