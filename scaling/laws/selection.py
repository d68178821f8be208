"""What each law is fitted to. A selector gives the points to fit, and the reason for each run that it left out."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.io.numbers import format_count, number

Selected = tuple[pd.DataFrame, pd.Series]
Selector = Callable[[pd.DataFrame], Selected]

MAX_RUNS = 10_000
FRESH_EPOCHS = 4  # up to here, repeated tokens are nearly as good as new ones (Muennighoff et al.)
NEAR_BEST = 0.0025  # settings within this share of the best loss count as best (Li et al., Step Law)
_PARABOLA_RANGE = 0.07  # an IsoFLOP curve is a parabola only this near to its lowest loss
_SAME_BUDGET = 1.05
SAME_SIZE = 1.02
COPY = "it is an exact copy of an earlier row, and would make the intervals too narrow"


class AtEdge(str):
    """The reason for leaving out an IsoFLOP curve whose minimum lies at one end, which further runs can remedy."""


def check_count(runs: pd.DataFrame) -> None:
    if len(runs) > MAX_RUNS:
        raise InputError(f"the table has {len(runs):,} runs to fit, and the limit is {MAX_RUNS:,}")


def clusters(values: pd.Series, ratio: float) -> pd.Series:
    """Each value's group, named by its median. A group spans at most `ratio`."""
    starts: list[float] = []
    for value in np.unique(values):
        if not starts or value > starts[-1] * ratio:
            starts.append(value)
    return values.groupby(np.searchsorted(starts, values, side="right")).transform("median")


def budgets(runs: pd.DataFrame) -> pd.Series:
    """Each run's IsoFLOP budget: as declared, or else shared with the runs of nearly equal compute."""
    declared = runs.get("budget")
    return declared if declared is not None and declared.notna().any() else clusters(runs["flops"], _SAME_BUDGET)


def _setting(runs: pd.DataFrame) -> list[str]:
    sizes = [name for name in ("params", "tokens", "unique_tokens") if name in runs]
    return sizes or [name for name in ("flops", "loss") if name in runs]


def _apply(runs: pd.DataFrame, *tests: Callable[[pd.DataFrame], tuple[pd.Series, str]]) -> Selected:
    reasons = pd.Series(dtype=object)
    for test in tests:
        rejected, reason = test(runs)
        reasons = pd.concat([reasons, pd.Series(reason, index=runs.index[rejected], dtype=object)])
        runs = runs[~rejected]
    return runs, reasons


def _none(runs: pd.DataFrame) -> pd.Series:
    return pd.Series(False, index=runs.index)


def _copies(runs: pd.DataFrame) -> tuple[pd.Series, str]:
    return runs.drop(columns="run").duplicated(), COPY


def _checkpoints(runs: pd.DataFrame) -> tuple[pd.Series, str]:
    early = runs["step"] < runs.groupby("run")["step"].transform("max") if "step" in runs else _none(runs)
    return early, "it is an intermediate checkpoint of a run (--law envelope uses those)"


def _repeats(runs: pd.DataFrame) -> tuple[pd.Series, str]:
    known = {"tokens", "unique_tokens"} <= set(runs)
    many = runs["tokens"] > FRESH_EPOCHS * runs["unique_tokens"] if known else _none(runs)
    return many, f"it trained for more than {FRESH_EPOCHS} epochs (--law repeated covers that)"


def _mistuned(runs: pd.DataFrame) -> tuple[pd.Series, str]:
    tuned = [name for name in ("learning_rate", "batch") if name in runs]
    worse = _none(runs)
    if tuned and {"params", "tokens"} <= set(runs):
        loss = runs.groupby(_setting(runs) + tuned, dropna=False)["loss"].transform("mean")
        worse = loss > loss.groupby([runs[name] for name in _setting(runs)], dropna=False).transform("min")
    return worse, "another learning rate or batch size did better with the same parameters and tokens"


def on_frontier(size: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Which runs are on the Pareto frontier of size and loss."""
    order = np.lexsort((loss, size))
    best = np.empty(len(loss))
    best[order] = np.minimum.accumulate(loss[order])
    return loss <= best


def _beaten(runs: pd.DataFrame, column: str) -> tuple[pd.Series, str]:
    # Seeds are judged by their mean. Keeping only the best seed would bias the loss downwards.
    loss = runs.groupby(_setting(runs), dropna=False)["loss"].transform("mean")
    size = clusters(runs[column], SAME_SIZE)
    if column == "flops":
        size = budgets(runs).fillna(size)
    beaten = pd.Series(~on_frontier(size.to_numpy(), loss.to_numpy()), index=runs.index)
    return beaten, f"another run reached a lower loss with no more {column}"


def _overfitted(runs: pd.DataFrame) -> tuple[pd.Series, str]:
    check_count(runs)  # before each is compared with all the others
    overfitted = _none(runs)
    for _, group in runs.groupby("unique_tokens"):
        params, tokens, loss = group[["params", "tokens", "loss"]].to_numpy().T
        best_smaller = [loss[(params <= n) & (tokens <= d)].min() for n, d in zip(params, tokens, strict=True)]
        overfitted[group.index] = loss > 1.02 * np.array(best_smaller)
    return overfitted, "a smaller or shorter run on the same data did over 2% better, which the law cannot describe"


def not_overfitted(runs: pd.DataFrame) -> Selected:
    return _apply(runs, _copies, _checkpoints, _mistuned, _overfitted)


def distinct(runs: pd.DataFrame) -> Selected:
    return _apply(runs, _copies)


def fresh_and_tuned(runs: pd.DataFrame) -> Selected:
    return _apply(runs, _copies, _checkpoints, _repeats, _mistuned)


def limited_by(column: str) -> Selector:
    """Kaplan's laws of one variable apply only where that variable is the bottleneck."""
    return lambda runs: _apply(runs, _copies, _checkpoints, _repeats, _mistuned, partial(_beaten, column=column))


def best_settings(runs: pd.DataFrame) -> Selected:
    """For each size and length, the geometric mean of the learning rates and batch sizes near its best loss."""
    runs, reasons = _apply(runs, _copies, _checkpoints)
    points: list[dict[str, float]] = []
    why: dict[int, str] = {}
    # A batch size that no grid varies is the user's choice, and shows nothing about the best one.
    varied = "batch" in runs and (runs.groupby(["params", "tokens"])["batch"].nunique() > 1).any()
    tuned = ["learning_rate", "batch"] if varied else ["learning_rate"]
    for (params, tokens), grid in runs.groupby(["params", "tokens"]):
        near = grid[grid["loss"] <= grid["loss"].min() * (1 + NEAR_BEST)]
        best = grid.loc[grid["loss"].idxmin()]
        edges = [
            f"{side} {name} than {best[name]:.3g}"
            for name in tuned
            for side, edge in (("lower", grid[name].min()), ("higher", grid[name].max()))
            if best[name] == edge
        ]
        if edges:
            place = f"{format_count(params)} parameters and {format_count(tokens)} tokens"
            why |= dict.fromkeys(grid.index, f"the best run of {place} is at the edge of its grid: add a {edges[0]}")
            continue
        why |= dict.fromkeys(
            grid.index.difference(near.index), f"its loss is more than {NEAR_BEST:.2%} above the best of its grid"
        )
        middle = np.exp(np.log(near[["flops", "loss", *tuned]]).mean())
        points.append({"params": params, "tokens": tokens, **middle})
    return _points(points, reasons, why)


def _points(points: list, reasons: pd.Series, why: dict) -> Selected:
    return pd.DataFrame(points), pd.concat([reasons, pd.Series(why, dtype=object)])


def parabola(curve: pd.DataFrame) -> tuple[Callable[[np.ndarray], np.ndarray], pd.DataFrame]:
    """Loss against log size near the minimum, and the part of the curve that it describes."""
    beside_best = np.abs(np.arange(len(curve)) - curve["loss"].argmin()) <= 1
    near = curve[beside_best | (curve["loss"] <= curve["loss"].min() * (1 + _PARABOLA_RANGE))]
    return np.polynomial.Polynomial.fit(np.log(near["params"]), near["loss"], 2), near


def akima(curve: pd.DataFrame) -> tuple[Callable[[np.ndarray], np.ndarray], pd.DataFrame]:
    from scipy.interpolate import Akima1DInterpolator

    spline = Akima1DInterpolator(np.log(curve["params"]), np.log(curve["loss"]))
    return lambda log_params: np.exp(spline(log_params)), curve


ISOFLOP_SMOOTHERS = {"isoflop": parabola, "isoflop-akima": akima}  # by the name of their law


def vertex(x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray] | None:
    """Where a least-squares parabola has its minimum, and each y's weight in its value there. None if outside x."""
    solver = np.linalg.pinv(np.vander(x - x.mean(), 3))
    curvature, slope, _ = solver @ y
    if curvature > 0 and x.min() < x.mean() + (offset := -slope / (2 * curvature)) < x.max():
        return x.mean() + offset, [offset**2, offset, 1] @ solver
    return None


def isoflop_curves(runs: pd.DataFrame) -> dict[float, tuple[pd.Index, pd.DataFrame]]:
    """For each budget, its runs' rows, and their means by size."""
    return {
        budget: (group.index, group.groupby("params", as_index=False)[["tokens", "flops", "loss"]].mean())
        for budget, group in runs.groupby(budgets(runs))
    }


def is_isoflop_sweep(runs: pd.DataFrame) -> bool:
    """Whether the runs were planned by budget. In any large table, some have nearly equal compute by chance."""
    if not {"params", "tokens"} <= set(runs):
        return False
    sizes = runs["params"].groupby(budgets(runs)).nunique()
    curves = sizes[sizes >= 3]
    return len(curves) > 0 and ("budget" in runs or (len(curves) <= 20 and curves.sum() >= 0.7 * sizes.sum()))


def isoflop_minima(smooth: Callable, runs: pd.DataFrame) -> Selected:
    """The best size at each budget: Chinchilla's second approach."""
    runs, reasons = fresh_and_tuned(runs)
    points, why = [], dict.fromkeys(runs.index[budgets(runs).isna()], "it has no budget")
    for budget, (rows, curve) in isoflop_curves(runs).items():
        name, sizes = f"the budget {number(budget, 3)}", curve["params"]
        if len(curve) < 3:
            why |= dict.fromkeys(rows, "its budget has fewer than 3 sizes")
            continue
        lowest = curve["loss"].argmin() / (len(curve) - 1)
        if 0 < lowest < 1:
            loss_at, near = smooth(curve)
            log_sizes = np.log(near["params"].to_numpy())
            grid = np.linspace(log_sizes[0], log_sizes[-1], 20_001)
            lowest = loss_at(grid).argmin() / (len(grid) - 1)
        if lowest in (0, 1):
            side, size = ("largest", sizes.max() * 2) if lowest else ("smallest", sizes.min() / 2)
            advice = f"add a run of about {format_count(size)} parameters"
            why |= dict.fromkeys(rows, AtEdge(f"{name} has its minimum at the edge (its {side} size): {advice}"))
            continue
        best = grid[loss_at(grid).argmin()]
        # Interpolated from the runs themselves, so that the point follows the table's way of counting FLOPs.
        tokens, flops = np.exp(
            best ** np.arange(2, -1, -1) @ np.polyfit(log_sizes, np.log(near[["tokens", "flops"]]), 2)
        )
        loss = float(loss_at(best))
        points.append({"budget": budget, "flops": flops, "params": np.exp(best), "tokens": tokens, "loss": loss})
    return _points(points, reasons, why)


def envelope(runs: pd.DataFrame) -> Selected:
    """For each size, the middle of the range of compute where its curve is the lowest: Chinchilla's first approach."""
    runs, reasons = _apply(runs, _copies, _repeats)
    sizes = clusters(runs["params"], SAME_SIZE)
    lone = runs["flops"].groupby(sizes).transform("nunique") < 2
    why = dict.fromkeys(runs.index[lone], "its size has only one point, which makes no curve")
    if lone.all():
        return _points([], reasons, why)
    grid = np.geomspace(runs["flops"].min(), runs["flops"].max(), 1500)
    curves, cost = {}, {}
    for size, group in runs[~lone].groupby(sizes[~lone]):
        curve = np.log(group.groupby("flops")["loss"].min().cummin())
        curves[size] = np.exp(np.interp(np.log(grid), np.log(curve.index), curve, left=np.nan, right=np.nan))
        cost[size] = (group["flops"] / group["tokens"]).median()
    losses = pd.DataFrame(curves, index=grid).dropna(how="all")
    winner = losses.idxmin(axis=1)
    # A size counts as the best only where both a smaller and a larger one were measured.
    contested = (winner > losses.notna().idxmax(axis=1)) & (winner < losses.iloc[:, ::-1].notna().idxmax(axis=1))
    points = []
    for size, won in winner[contested].groupby(winner[contested]):
        flops = won.index[len(won) // 2]
        points.append({"flops": flops, "params": size, "tokens": flops / cost[size], "loss": losses.at[flops, size]})
    return _points(points, reasons, why)
