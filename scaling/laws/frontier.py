"""The lowest loss that a set of runs reached for each amount of compute, and how it varies with the seed."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from scaling.laws import selection


@dataclass(frozen=True, eq=False)
class Frontier:
    log_flops: np.ndarray  # rising
    log_loss: np.ndarray  # falling
    # One row per point and one column per seed. The squares of a row add up to the variance of its mean log loss.
    seed_effects: pd.DataFrame
    unreplicated: np.ndarray  # the share of each point that rests on runs with no second seed
    at_edge: list[float]  # the budgets whose best size is their smallest or largest


def with_cells(runs: pd.DataFrame) -> pd.DataFrame:
    """Numbers the runs' settings in a column `cell`: the runs of a cell differ in their seed alone."""
    budget = selection.budgets(runs).fillna(runs["flops"])
    runs = runs.assign(budget=budget, params=runs.get("params", 1.0), log_loss=np.log(runs["loss"]))
    return runs.assign(cell=runs.groupby(["budget", "params"]).ngroup())


def _best_size(curve: pd.DataFrame) -> pd.Series:
    """The weights of a budget's cells in its lowest loss. A parabola's minimum is less noisy than the best run."""
    best = curve["loss"].argmin()
    if 0 < best < len(curve) - 1:
        near = selection.parabola(curve)[1]
        if lowest := selection.vertex(*np.log(near[["params", "loss"]].to_numpy().T)):
            return pd.Series(lowest[1], near.index)
    return pd.Series(1.0, curve.index[[best]])


def frontier(runs: pd.DataFrame) -> Frontier:
    """`runs` has the columns of `with_cells`, and `seed`."""
    by_cell = runs.groupby("cell")
    cells, seeds = by_cell[["budget", "params", "flops", "loss", "log_loss"]].mean(), by_cell.size()
    cells["budget"], cells["log_flops"] = by_cell["budget"].first(), np.log(cells["flops"])
    curves = dict(iter(cells.groupby("budget")))
    best = {budget: _best_size(curve) for budget, curve in curves.items()}
    weights = pd.DataFrame(best, index=cells.index).fillna(0).T.to_numpy()
    x, y = weights @ cells["log_flops"].to_numpy(), weights @ cells["log_loss"].to_numpy()

    kept = np.ones(len(x), bool)
    lone = np.array([len(curve) == 1 for curve in curves.values()])
    for _, lengths in cells.groupby("params"):  # in a grid, another size may be better between two of its runs
        kept &= ~lone | (y <= np.interp(x, lengths["log_flops"], lengths["log_loss"], np.inf, np.inf) + 1e-12)
    order = np.flatnonzero(kept)[np.argsort(x[kept])]
    order = order[y[order] < np.minimum.accumulate([np.inf, *y[order]])[:-1]]

    deviations = runs.pivot(index="cell", columns="seed", values="log_loss").sub(cells["log_loss"], axis=0)
    seed_effects = deviations.div(np.sqrt(seeds * (seeds - 1)), axis=0).fillna(0)
    at_edge = [
        budget for budget, curve in curves.items() if len(curve) >= 3 and curve["loss"].argmin() in (0, len(curve) - 1)
    ]
    return Frontier(
        x[order],
        y[order],
        pd.DataFrame(weights[order] @ seed_effects.to_numpy(), columns=seed_effects.columns),
        np.abs(weights[order]) @ (seeds == 1).to_numpy(),
        at_edge,
    )
