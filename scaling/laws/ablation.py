"""Does a change hold up at scale? Each variant against a baseline, as a multiplier of compute."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.io.numbers import fold, number
from scaling.laws import selection
from scaling.laws.forecast import LEVEL, t_quantile
from scaling.laws.frontier import Frontier, frontier, with_cells
from scaling.laws.reading import Reading, Runs, TableSource, read_runs

MAX_VARIANTS = 200
_FLOOR = 0.6  # of the best loss. The excess over this is nearly a power of compute, and so is easy to interpolate
_SAME_COMPUTE = np.log(1.05)
_TREND_SPAN = np.log(2.5)  # the least range of compute that shows a trend


class Estimate(NamedTuple):
    value: float
    low: float | None  # the ends of a 90% interval, if the runs show their noise
    high: float | None

    @property
    def side(self) -> int | None:
        """Whether this ratio is significantly above 1 (1) or below it (-1), or may be 1 (0)."""
        if self.low is None or self.high is None:
            return None
        return int(self.low > 1 + 1e-9) - int(self.high < 1 - 1e-9)


@dataclass(frozen=True)
class Effect:
    """One variant against the baseline."""

    variant: str
    verdict: Literal["better", "worse", "noise", "undecided"]
    loss_ratio: Estimate  # the variant's over the baseline's, at matching scales
    compute_ratio: float  # at those scales
    multiplier: Estimate | None = None  # the baseline's compute over the variant's, for the same loss
    bound: float | None = None  # where no loss is shared: the least multiplier of a lower loss, the most of a higher
    trend: Literal["grows", "shrinks", "unclear"] | None = None
    growth: Estimate | None = None  # the multiplier's factor for each tenfold of the variant's compute
    points: list[dict[str, float | None]] = field(default_factory=list)  # flops, multiplier, low, high
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {key: value._asdict() if isinstance(value, Estimate) else value for key, value in asdict(self).items()}


@dataclass(frozen=True, eq=False)
class Ablation:
    baseline: str
    effects: list[Effect]
    frontiers: dict[str, Frontier]
    table: Runs
    left_out: pd.DataFrame  # row, run, reason

    def to_dict(self) -> dict[str, Any]:
        return {
            "baseline": self.baseline,
            "level": LEVEL,
            "columns": self.table.origins,
            "effects": [effect.to_dict() for effect in self.effects],
            "left_out": self.left_out.to_dict("records"),
        }


@dataclass(frozen=True, eq=False)
class _Gaps:
    """Logarithms of ratios between two frontiers, at several scales."""

    log_flops: np.ndarray
    values: np.ndarray
    seed_effects: np.ndarray  # as in Frontier
    dof: int  # degrees of freedom of the seed effects; 0 with one seed
    interpolation_error: np.ndarray  # how far interpolation may have moved each value
    scales: float  # how many independent values they amount to
    between: float = 0.0  # 0 if they were read at measured points, and 1 if halfway between them

    @cached_property
    def _scatter(self) -> float | None:
        """The root mean square about a straight line."""
        if len(self.values) < 3 or np.ptp(self.log_flops) < _TREND_SPAN:
            return None
        line = np.polynomial.Polynomial.fit(self.log_flops, self.values, 1)
        return np.sqrt(np.mean((self.values - line(self.log_flops)) ** 2))

    def estimate(self, weights: np.ndarray) -> Estimate:
        """Of a weighted sum of the values."""
        value, count, size = weights @ self.values, len(weights), np.linalg.norm(weights)
        if self.dof:
            # A seed's effect can be shared by all scales, so the seeds are the samples. Two or three may agree by
            # chance, so the interval is never narrower than if each scale had independent noise of the pooled size.
            pooled = np.linalg.norm(self.seed_effects) / np.sqrt(count)
            noise = max(
                t_quantile(self.dof) * np.linalg.norm(weights @ self.seed_effects),
                t_quantile(self.dof * self.scales) * size * pooled,
            )
            if self._scatter:  # real curves have bumps between their points, which all seeds share
                bumps = np.sqrt(max(0, self._scatter**2 * count / (count - 2) - pooled**2))
                noise = np.hypot(noise, t_quantile(count - 1) * size * bumps * self.between)
        elif self._scatter is not None and self.scales >= 3:
            # One seed's scatter cannot show an effect that all its scales share, so allow twice its variance for that.
            share = np.hypot(np.sqrt(2) * weights.sum(), size * np.sqrt(count / self.scales))
            noise = t_quantile(self.scales - 2) * self._scatter * np.sqrt(self.scales / (self.scales - 2)) * share
        else:
            return Estimate(float(np.exp(value)), None, None)
        margin = np.hypot(noise, np.abs(weights) @ self.interpolation_error)
        return Estimate(*np.exp(np.clip([value, value - margin, value + margin], -700, 700)).tolist())

    def mean(self) -> Estimate:
        return self.estimate(np.full(len(self.values), 1 / len(self.values)))

    def growth(self) -> Estimate | None:
        if np.ptp(self.log_flops) < _TREND_SPAN:
            return None
        centred = self.log_flops - self.log_flops.mean()
        return self.estimate(np.log(10) * centred / (centred @ centred))


class _Curve(NamedTuple):
    """A frontier, with its seed effects in the same columns as those of the one that it is compared with."""

    x: np.ndarray
    y: np.ndarray
    seed_effects: np.ndarray


def _align(frontiers: tuple[Frontier, Frontier], runs: pd.DataFrame) -> tuple[_Curve, _Curve, int]:
    """The two curves, and the degrees of freedom of their seed effects."""
    cells = runs.groupby(["variant", "cell"])
    sets = {frozenset(seeds) for _, seeds in cells["seed"] if len(seeds) > 1}
    seeds = sorted(frozenset().union(*sets))
    dof = max(len(seeds) - sum(not any(own < other for other in sets) for own in sets), len(sets) > 0)
    # Where a run has no second seed, it is taken to be as noisy as those that have.
    pooled = np.sqrt(cells["log_loss"].var().mean()) if sets else 0.0
    base, variant = (
        _Curve(
            own.log_flops,
            own.log_loss,
            np.hstack(
                [own.seed_effects.reindex(columns=seeds, fill_value=0.0), np.outer(own.unreplicated * pooled, side)]
            ),
        )
        for own, side in zip(frontiers, np.eye(2), strict=True)
    )
    return base, variant, int(dof)


class _Interpolated(NamedTuple):
    own: np.ndarray  # the log compute of each loss of one curve that the other spans
    other: np.ndarray  # the other's, for the same loss
    seed_effects: np.ndarray  # of their difference
    interpolation_error: np.ndarray
    along: np.ndarray  # the fraction of the way from one of the other's points to the next


def _interpolate(own: _Curve, other: _Curve) -> _Interpolated:
    from scipy.interpolate import PchipInterpolator

    inside = (own.y <= other.y[0]) & (own.y >= other.y[-1]) & (len(other.y) > 1)
    x, y = own.x[inside], own.y[inside]
    if not inside.any():
        return _Interpolated(x, x, own.seed_effects[inside], x, x)
    floor = _FLOOR * np.exp(other.y[-1])
    height, heights = (-np.log(np.exp(each) - floor) for each in (y, other.y))
    found = np.interp(height, heights, other.x)
    alternatives = [np.interp(-y, -other.y, other.x), PchipInterpolator(heights, other.x)(height)]
    left = np.searchsorted(heights, height).clip(1, len(heights) - 1) - 1
    along = ((height - heights[left]) / np.diff(heights)[left])[:, None]
    seed_effects = (
        (1 - along) * other.seed_effects[left] + along * other.seed_effects[left + 1] - own.seed_effects[inside]
    )
    slope = (np.diff(other.x) / np.diff(heights))[left] / (1 - floor / np.exp(y))
    return _Interpolated(x, found, seed_effects * slope[:, None], np.abs(alternatives - found).max(axis=0), along[:, 0])


def _compute_gaps(base: _Curve, variant: _Curve, dof: int) -> _Gaps:
    """At every loss that one frontier measured and the other spans. Neither is extrapolated."""
    ahead, back = _interpolate(variant, base), _interpolate(base, variant)
    values, along = np.append(ahead.other - ahead.own, back.own - back.other), np.append(ahead.along, back.along)
    return _Gaps(
        np.append(ahead.own, back.other),
        values,
        np.vstack([ahead.seed_effects, -back.seed_effects]),
        dof,
        np.append(ahead.interpolation_error, back.interpolation_error),
        scales=min(len(values), len(values) / 2 + 1),  # where the frontiers lie close, each inner scale is read twice
        between=4 * along @ (1 - along) / max(1, len(along)),
    )


def _loss_gaps(base: _Curve, variant: _Curve, dof: int) -> tuple[_Gaps, float]:
    """At equal compute, or else scale by scale, or else at the nearest pair. Also gives the ratio of their compute."""
    apart = variant.x[:, None] - base.x
    own, other = np.nonzero(np.abs(apart - apart.flat[np.abs(apart).argmin()]) <= _SAME_COMPUTE)
    if np.abs(apart).min() > _SAME_COMPUTE and len(variant.x) == len(base.x):
        own = other = np.arange(len(base.x))
    values, seed_effects = variant.y[own] - base.y[other], variant.seed_effects[own] - base.seed_effects[other]
    return _Gaps(variant.x[own], values, seed_effects, dof, 0 * values, len(own)), float(
        np.exp(apart[own, other].mean())
    )


def _effect(name: str, base: _Curve, variant: _Curve, dof: int, notes: list[str]) -> Effect:
    verdicts: dict[int | None, Any] = {1: "better", -1: "worse", 0: "noise", None: "undecided"}
    losses, compute_ratio = _loss_gaps(base, variant, dof)
    gaps, loss_ratio = _compute_gaps(base, variant, dof), losses.mean()
    if not len(gaps.values):
        lower = 1 if loss_ratio.value < 1 else -1
        log_bound = base.x[-1] - variant.x[0] if lower > 0 else base.x[0] - variant.x[-1]
        side = loss_ratio.side and lower
        if side and lower * log_bound < -_SAME_COMPUTE:
            side = None  # the lower loss also cost more compute
        bound = float(np.exp(log_bound)) if side and lower * log_bound > _SAME_COMPUTE else None
        return Effect(name, verdicts[side], loss_ratio, compute_ratio, bound=bound, notes=notes)
    multiplier, growth = gaps.mean(), gaps.growth()
    trends: dict[int | None, Any] = {1: "grows", -1: "shrinks", 0: "unclear", None: "unclear"}
    points = [
        {"flops": float(np.exp(gaps.log_flops[i]))}
        | dict(zip(("multiplier", "low", "high"), gaps.estimate(np.eye(1, len(gaps.values), i)[0]), strict=True))
        for i in np.argsort(gaps.log_flops)
    ]
    if variant.x[-1] > gaps.log_flops.max() + np.log(2):
        notes = [*notes, "Its largest runs reach a loss that the baseline never does, so they have no multiplier."]
    trend = trends[growth.side] if growth else None
    return Effect(
        name, verdicts[multiplier.side], loss_ratio, compute_ratio, multiplier, None, trend, growth, points, notes
    )


def _settings(name: str, runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """A variant's runs with their cells and seeds, and the reasons for those left out."""
    data_limited = pd.Series(dtype=object)
    if {"params", "tokens", "unique_tokens"} <= set(runs):
        fewer = runs["unique_tokens"] < runs.groupby(["params", "tokens"])["unique_tokens"].transform("max")
        data_limited = pd.Series("a run of the same size and length had more unique tokens", runs.index[fewer], object)
    runs, reasons = selection.fresh_and_tuned(
        runs.drop(data_limited.index).drop(columns="unique_tokens", errors="ignore")
    )
    runs, reasons = with_cells(runs), pd.concat([data_limited, reasons])
    if "seed" not in runs:  # then nothing is paired
        runs["seed"] = [f"{name} {count}" for count in runs.groupby("cell").cumcount()]
    for _, duplicates in runs[runs.duplicated(["cell", "seed"], keep=False)].groupby(["cell", "seed"]):
        raise InputError(
            f"cannot compare the variants: {' and '.join(duplicates['run'][:2])} have the same variant, size, compute "
            "and seed. If they differ in something else, keep one kind with --where"
        )
    return runs, reasons


def compare(
    table: TableSource,
    *,
    by: str = "variant",
    baseline: str | None = None,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, Any] | None = None,
    flops: str | None = None,
) -> Ablation:
    """Compares the variants that the column `by` names with the baseline, which by default is the table's first.

    Runs with the same `seed` are paired. The table and the other arguments are as in `fit`.
    """
    wanted = {key: str(value) for key, value in (where or {}).items()}
    runs = read_runs(table, Reading(columns or {}, wanted, flops=flops, by=by), ("flops", "loss"))
    selection.check_count(runs.frame)
    names = list(runs.variants.unique())
    if not 2 <= len(names) <= MAX_VARIANTS:
        raise InputError(f"a comparison takes 2 to {MAX_VARIANTS} variants, and the column {by!r} has {len(names)}")
    first = names[0] if baseline is None else next((name for name in names if fold(name) == fold(baseline)), None)
    if first is None:
        raise InputError(f"no variant is named {baseline!r}; the table has {', '.join(names[:20])}")
    groups = {name: _settings(name, group) for name, group in runs.frame.groupby("variant", sort=False)}
    if first not in groups or len(groups) < 2:
        waiting = first if first not in groups else next(name for name in names if name != first)
        raise InputError(f"cannot compare the variants: {waiting} has no finished run")
    frontiers = {name: frontier(groups[name][0]) for name in dict.fromkeys([first, *names]) if name in groups}
    lost = runs.variants[runs.variants.index.intersection(runs.left_out.index)].value_counts()

    effects = []
    for name in list(frontiers)[1:]:
        base, variant, dof = _align((frontiers[first], frontiers[name]), pd.concat([groups[first][0], groups[name][0]]))
        notes = [] if dof else ["With one seed, noise that all scales share cannot be estimated. Add two more seeds."]
        for each in (first, name):
            if each in lost:
                notes.append(f"{lost[each]} of the runs of {each} did not finish, which may bias its result.")
            if edges := frontiers[each].at_edge if selection.is_isoflop_sweep(runs.frame) else None:
                budgets = ", ".join(number(budget, 2) for budget in edges[:4])
                notes.append(f"At {budgets} FLOPs, the best size of {each} is the smallest or largest one tried.")
        effects.append(_effect(name, base, variant, dof, notes))
    return Ablation(first, effects, frontiers, runs, runs.listing(*(reasons for _, reasons in groups.values())))
