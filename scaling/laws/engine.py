"""One solver for every law.

A fit with its starts, backtests and bootstrap is thousands of small problems that differ only in their weights.
SciPy solves one at a time, at some 20 ms each; this is Levenberg-Marquardt on all of them at once.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from scaling.laws.forms import Array, Law

HUBER_DELTA = 1e-3  # Hoffmann et al.'s
_MAX_STEPS = 300
_NUDGE = 1e-7
_BLOCK = 32_000  # problems times runs that are worked on together, so that the arrays stay in cache


@dataclass(frozen=True, eq=False)
class Problem:
    """A law and the runs to fit it to. A `point` is a row of unconstrained numbers, one for each coefficient."""

    law: Law
    runs: pd.DataFrame
    holds_floor: bool = False  # E stays where a search starts

    @cached_property
    def _columns(self) -> dict[str, Array]:
        return {name: self.runs[name].to_numpy(float) for name in (*self.law.inputs, self.law.target)}

    @cached_property
    def _typical(self) -> dict[str, float]:
        return {name: float(np.exp(np.log(values).mean())) for name, values in self._columns.items()}

    def coefficients(self, points: Array) -> dict[str, Array]:
        law = self.law
        values = {
            name: points[..., i] if name in law.signed else np.exp(points[..., i])
            for i, name in enumerate(law.coefficients)
        }
        for sign, terms in ((1, law.divided_by), (-1, law.times)):
            for name, powers in terms.items():
                for column, exponent in powers.items():
                    values[name] = values[name] * self._typical[column] ** (sign * values[exponent])
        return values

    def predict(self, points: Array, at: Mapping[str, Array] | pd.DataFrame) -> Array:
        """A value for each point (leading axes) and each row of `at` (last axis)."""
        with np.errstate(all="ignore"):
            inputs = [np.asarray(at[name], float) for name in self.law.inputs]
            return self.law.function(*inputs, **self.coefficients(points[..., None, :]))

    def residuals(self, points: Array) -> Array:
        predicted, observed = self.predict(points, self._columns), self._columns[self.law.target]
        if self.law.objective == "squares":
            return (predicted - observed) / self._typical[self.law.target]
        with np.errstate(all="ignore"):
            return np.log(predicted / observed)

    def jacobian(self, points: Array) -> Array:
        count = points.shape[-1]
        nudged = self.residuals(points[..., None, :] + _NUDGE * np.eye(count + 1, count))
        with np.errstate(all="ignore"):
            slopes = (nudged[..., :-1, :] - nudged[..., -1:, :]) / _NUDGE
        if self.holds_floor:
            slopes[..., self.law.coefficients.index("E"), :] = 0
        return np.nan_to_num(slopes, copy=False, posinf=0, neginf=0)

    def solve(self, weights: Array) -> Array:
        """The best point, over all of the law's starts, for each row of weights."""
        choices = self.law.start(self._typical)
        axes = [
            np.atleast_1d(choices[name] if name in self.law.signed else np.log(choices[name]))
            for name in self.law.coefficients
        ]
        starts = np.array(list(itertools.product(*axes)))
        points, costs = self.descend(np.tile(starts, (len(weights), 1)), np.repeat(weights, len(starts), axis=0))
        best = costs.reshape(len(weights), -1).argmin(axis=1)
        return points.reshape(len(weights), len(starts), -1)[np.arange(len(weights)), best]

    def revived(self, point: Array) -> Array:
        """A coefficient that has shrunk to nothing has no slope left to climb back by, so it gets its start again."""
        starts = self.law.start(self._typical)
        least = [-np.inf if name in self.law.signed else np.log(np.min(starts[name])) for name in self.law.coefficients]
        return np.where((point < least) & (np.abs(self.jacobian(point)).max(axis=1) < 1e-4), least, point)

    def descend(
        self, points: Array, weights: Array, shifts: Array | float = 0.0, tolerance: float = 1e-11
    ) -> tuple[Array, Array]:
        """The local optimum below each point, and its cost, under its row of weights and of shifts to the targets."""
        points, shifts = points.copy(), np.broadcast_to(shifts, weights.shape)
        weights = weights / weights.sum(axis=1, keepdims=True)
        residuals = self.residuals(points) - shifts
        costs = self._cost(residuals, weights)
        damping = np.ones(len(points))
        moving = np.flatnonzero(np.isfinite(costs))
        for _ in range(_MAX_STEPS):
            unfinished = []
            for rows in np.array_split(moving, 1 + len(moving) * len(self.runs) // _BLOCK):
                trial = points[rows] + self._step(points[rows], residuals[rows], weights[rows], damping[rows])
                trial_residuals = self.residuals(trial) - shifts[rows]
                trial_costs = self._cost(trial_residuals, weights[rows])
                gain = costs[rows] - trial_costs
                # The test is relative: an absolute one stops early when the cost is a mean of small numbers.
                unfinished.append(rows[(np.abs(gain) > tolerance * costs[rows] + 1e-28) & (damping[rows] < 1e9)])
                better = gain > 0
                damping[rows] = np.maximum(damping[rows] * np.where(better, 0.25, 5), 1e-9)
                kept = rows[better]
                points[kept], residuals[kept], costs[kept] = trial[better], trial_residuals[better], trial_costs[better]
            moving = np.concatenate(unfinished)
            if not len(moving):
                break
        return points, costs

    @property
    def _delta(self) -> float:
        return HUBER_DELTA if self.law.objective == "huber" else 1e9

    def _cost(self, residuals: Array, weights: Array) -> Array:
        size = np.abs(residuals)
        inner = np.minimum(size, self._delta)
        with np.errstate(all="ignore"):
            return np.nan_to_num((weights * inner * (size - inner / 2)).sum(axis=1), nan=np.inf, posinf=np.inf)

    def _step(self, points: Array, residuals: Array, weights: Array, damping: Array) -> Array:
        jacobian = self.jacobian(points)
        pull = self._delta / np.maximum(np.abs(residuals), self._delta)
        gradient = jacobian @ (weights * pull * residuals)[..., None]
        # Past delta, Huber's loss is a straight line. Giving it curvature there (as reweighted least squares does) is
        # safe but slow, so that curvature fades with the damping, and the last steps are Newton's.
        curvature = weights * np.where(pull == 1, 1, pull * np.minimum(damping, 1)[:, None])
        hessian = (jacobian * curvature[:, None, :]) @ jacobian.swapaxes(1, 2)
        ridge = (1e-4 * damping + 1e-12) * (weights * pull).sum(axis=1)
        step = -np.linalg.solve(hessian + ridge[:, None, None] * np.eye(points.shape[1]), gradient)[..., 0]
        return step / np.maximum(1, np.abs(step).max(axis=1, keepdims=True))
