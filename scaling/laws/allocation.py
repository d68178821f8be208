"""The best run for a budget, or the cheapest for a loss."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from scaling.devices.chips import CHIPS
from scaling.errors import InputError
from scaling.io.numbers import format_count, number
from scaling.laws.forecast import FittedLaw, Z, interval
from scaling.laws.forms import SIZE_DRIFT
from scaling.laws.law import Array

Range = tuple[float, float]


@dataclass(frozen=True)
class Allocation:
    """A recommended run. Each range is a 90% interval."""

    flops: float  # to train, and to serve `served` tokens
    served: float
    params: float
    params_range: Range
    tokens: float
    tokens_range: Range
    loss: float
    loss_range: Range
    perplexity: float | None  # none where the loss is not in nats per token
    perplexity_range: Range | None
    beyond: float  # times the largest run's compute
    # For a target loss: the budgets at which the ends of the interval reach it. None if no budget does.
    flops_range: tuple[float | None, float | None] | None = None
    note: str | None = None


def chip_flops(chip: str, chips: float, hours: float, mfu: float) -> float:
    if chip.lower() not in CHIPS:
        raise InputError(f"unknown chip {chip!r}; choose from {', '.join(CHIPS)}")
    if not (chips > 0 and hours > 0 and 0 < mfu <= 1):
        raise InputError("chips and hours must be above 0, and the MFU between 0 and 1")
    return CHIPS[chip.lower()].flops * chips * hours * 3600 * mfu


class FlopCount:
    """FLOPs per token at any size, as the table counts them. In small models that is far from 6N."""

    def __init__(self, runs: pd.DataFrame) -> None:
        ratios = (runs["flops"] / (6 * runs["params"] * runs["tokens"])).groupby(runs["params"]).median()
        self._smallest, self._largest = ratios.index[[0, -1]]
        # The share of embeddings and attention falls as powers of the width, which leaves a constant factor.
        inverse_width, logs = self._inverse_width(ratios.index.to_numpy()), np.log(ratios.to_numpy())
        larger = inverse_width <= max(np.median(inverse_width), inverse_width[-3:].max())
        trend = np.polyfit(inverse_width[larger], logs[larger], min(1, larger.sum() - 1))
        limit = np.clip(trend[-1], min(0, logs[-1]), max(0, logs[-1]))
        powers = inverse_width[:, None] ** np.arange(3 if len(logs) > 7 else 2, 0, -1)
        self._log_ratio = np.append(np.linalg.lstsq(powers, logs - limit)[0], limit)

    def _inverse_width(self, params: Array) -> Array:
        return (np.maximum(params, self._smallest) / self._largest) ** (-1 / 3)

    def per_token(self, params: Array) -> Array:
        return 6 * params * np.exp(np.polyval(self._log_ratio, self._inverse_width(params)))

    def params(self, per_token: Array) -> Array:
        grid = np.geomspace(self._smallest / 1e6, self._largest * 1e12, 8000)
        return np.exp(np.interp(np.log(per_token), np.log(self.per_token(grid)), np.log(grid)))


@dataclass(frozen=True, eq=False)
class Allocator:
    model: FittedLaw  # of loss by parameters and tokens
    count: FlopCount
    loss_is_nats: bool = True
    served: float = 0.0
    unique_tokens: float = np.inf

    def _at(self, params: Array, flops: float) -> dict[str, Array]:
        # Serving a token is a forward pass: a third of the cost of training on it.
        tokens = np.maximum(flops / self.count.per_token(params) - self.served / 3, 1e-9)
        return {"params": params, "tokens": tokens, "unique_tokens": np.minimum(tokens, self.unique_tokens)}

    def best_params(self, points: Array, flops: float) -> Array:
        """For each point's coefficients, by a grid search that narrows in on the lowest loss."""
        runs, width = self.model.problem.runs, 20.0
        centre = np.full((len(points), 1), np.log(runs["params"] * np.sqrt(flops / runs["flops"])).mean())
        for _ in range(5):
            grid = centre + np.linspace(-width, width, 41)
            loss = np.nan_to_num(self.model.problem.predict(points, self._at(np.exp(grid), flops)), nan=np.inf)
            centre, width = np.take_along_axis(grid, loss.argmin(axis=1)[:, None], axis=1), width / 20
        return np.exp(centre[:, 0])

    def _loss(self, flops: float) -> Array:
        """The best run's loss, and the ends of its interval."""
        return np.ravel(self.model.predict(self._at(self.best_params(self.model.points[:1], flops), flops)))

    def for_budget(self, flops: float) -> Allocation:
        runs = self.model.problem.runs
        if not runs["flops"].min() / 1e3 <= flops <= runs["flops"].max() * 1e12:
            raise InputError(
                f"a budget of {flops:.3g} FLOPs is too far from the runs, which have {runs['flops'].min():.3g} to "
                f"{runs['flops'].max():.3g}; check its unit"
            )
        best = self.best_params(self.model.points[:1], flops)
        at = self._at(best, flops)
        params, tokens = float(best[0]), float(at["tokens"][0])
        seen, ratio = runs["tokens"] / runs["params"], tokens / params
        note = None
        if not seen.min() <= ratio <= seen.max():
            note = (
                f"the best run has {format_count(ratio)} tokens per parameter, outside the table's range of "
                f"{format_count(seen.min())} to {format_count(seen.max())}: add runs with "
                f"{'more' if ratio > seen.max() else 'fewer'} tokens per parameter"
            )
            if min(params, tokens) < 2 or not (self.served or seen.min() / 1e3 < ratio < seen.max() * 1e3):
                raise InputError(f"the runs do not show a best size for {number(flops, 3)} FLOPs: {note}")

        beyond = flops / runs["flops"].max()
        drift = Z * SIZE_DRIFT * (1 + max(0, np.log10(beyond)))
        below, above = np.log(interval(self.best_params(self.model.draws, flops)) / params)
        sizes = params * np.exp([-np.hypot(min(below, 0), drift), np.hypot(max(above, 0), drift)])
        most, fewest = self._at(sizes, flops)["tokens"].tolist()
        loss, low, high = self._loss(flops).tolist()
        perplexity = perplexities(np.array([loss, low, high])).tolist() if self.loss_is_nats else None
        return Allocation(
            flops=flops,
            served=self.served,
            params=params,
            params_range=(float(sizes[0]), float(sizes[1])),
            tokens=tokens,
            tokens_range=(fewest, most),
            loss=loss,
            loss_range=(low, high),
            perplexity=perplexity[0] if perplexity else None,
            perplexity_range=(perplexity[1], perplexity[2]) if perplexity else None,
            beyond=float(beyond),
            note=note,
        )

    def budgets_for(self, loss: float) -> list[float | None]:
        """The least compute at which the forecast, its low end and its high end come down to this loss."""
        from scipy.optimize import brentq

        flops = self.model.problem.runs["flops"]
        grid = np.linspace(np.log(flops.min() / 100), np.log(flops.max() * 1e9), 40)
        reached = np.array([self._loss(budget) for budget in np.exp(grid)]) <= loss
        if reached[0, 0]:
            raise InputError(
                f"a loss of {loss:g} is far above the runs' losses, outside the range where this law is defined"
            )

        def crossing(which: int) -> float | None:
            first = reached[:, which].argmax()
            if first == 0:
                return None
            return float(np.exp(brentq(lambda x: self._loss(np.exp(x))[which] - loss, grid[first - 1], grid[first])))

        return [crossing(which) for which in range(3)]


def perplexities(losses: Array) -> Array:
    return np.exp(np.minimum(losses, 700))  # the largest that a float holds
