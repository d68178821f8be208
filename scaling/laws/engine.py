"""One solver for every law.

A fit with its starts, backtests and bootstrap is thousands of small problems that differ only in their weights.
SciPy would solve them one at a time, at about 20 ms each. This is Levenberg-Marquardt on all of them at once.
"""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from scaling.laws.law import Array, Law

HUBER_DELTA = 1e-3  # Hoffmann et al.'s
_MAX_STEPS = 300
_FINITE_DIFFERENCE = 1e-7
_BLOCK = 32_000  # problems times runs that are worked on together, so that the arrays stay in cache


@dataclass(frozen=True, eq=False)
class Problem:
    """A law and the runs to fit it to. A `point` is a row of unconstrained numbers, one for each coefficient."""

    law: Law
    runs: pd.DataFrame
    fixed: Collection[str] = ()  # the coefficients that stay at their starting values

    @cached_property
    def _columns(self) -> dict[str, Array]:
        return {name: self.runs[name].to_numpy(float) for name in (*self.law.inputs, self.law.target)}

    @cached_property
    def typical(self) -> dict[str, float]:
        """The geometric mean of each column, or 1 if it is not positive."""
        return {name: float(np.exp(np.log(x).mean())) if x.min() > 0 else 1.0 for name, x in self._columns.items()}

    @cached_property
    def target_unit(self) -> float:
        return self.typical[self.law.target] if self.law.relative else float(self._columns[self.law.target].std())

    def _coordinate(self, name: str, value: Any) -> Array:
        if name not in (self.law.signed or ()):
            return np.log(value)
        return np.arcsinh(value / self.law.units[name]) if name in self.law.units else value

    def _value(self, name: str, coordinate: Array) -> Array:
        if name not in (self.law.signed or ()):
            return np.exp(coordinate)
        return np.sinh(coordinate) * self.law.units[name] if name in self.law.units else coordinate

    def coefficients(self, points: Array) -> dict[str, Array]:
        law = self.law
        values = {name: self._value(name, points[..., i]) for i, name in enumerate(law.coefficients)}
        for sign, terms in ((1, law.divided_by), (-1, law.times)):
            for name, powers in terms.items():
                for column, exponent in powers.items():
                    values[name] = values[name] * self.typical[column] ** (sign * values[exponent])
        return values

    @np.errstate(all="ignore")
    def predict(self, points: Array, at: Mapping[str, Array] | pd.DataFrame) -> Array:
        """A value for each point (leading axes) and each row of `at` (last axis)."""
        inputs = [np.asarray(at[name], float) for name in self.law.inputs]
        return self.law.function(*inputs, **self.coefficients(points[..., None, :]))

    def residuals(self, points: Array) -> Array:
        return self._residuals(self.predict(points, self._columns))

    @np.errstate(all="ignore")
    def _residuals(self, predicted: Array) -> Array:
        observed = self._columns[self.law.target]
        if self.law.objective == "squares":
            return (predicted - observed) / self.target_unit
        return np.log(predicted / observed)

    @np.errstate(all="ignore")
    def changes(self, values: Mapping[str, Any], name: str, steps: Array) -> Array:
        """How each of these steps in one coefficient changes the residuals."""
        moved = {**values, name: values[name] + np.append(steps, 0)[:, None]}
        residuals = self._residuals(self.law.function(*(self._columns[each] for each in self.law.inputs), **moved))
        return residuals[:-1] - residuals[-1]

    def steps(self, values: Mapping[str, Any], change: float) -> dict[str, float]:
        """For each coefficient, the smallest step that changes some residual by this much. Failing that, its size."""
        tried = np.geomspace(1e-60, 1e60, 241)
        enough = {name: ~(np.abs(self.changes(values, name, tried)).max(axis=1) < change) for name in values}
        return {name: tried[own.argmax()] if own.any() else abs(values[name]) or 1.0 for name, own in enough.items()}

    @np.errstate(all="ignore")
    def jacobian(self, points: Array) -> Array:
        count = points.shape[-1]
        nudged = self.residuals(points[..., None, :] + _FINITE_DIFFERENCE * np.eye(count + 1, count))
        slopes = (nudged[..., :-1, :] - nudged[..., -1:, :]) / _FINITE_DIFFERENCE
        slopes[..., [name in self.fixed for name in self.law.coefficients], :] = 0
        return np.nan_to_num(slopes, copy=False, posinf=0, neginf=0)

    def solve(self, weights: Array) -> Array:
        """The best point, over all of the law's starts, for each row of weights."""
        choices = self.law.starts(self.typical)
        axes = [np.atleast_1d(self._coordinate(name, choices[name])) for name in self.law.coefficients]
        starts = np.array(list(itertools.product(*axes)))
        points, costs = self.descend(np.tile(starts, (len(weights), 1)), np.repeat(weights, len(starts), axis=0))
        best = costs.reshape(len(weights), -1).argmin(axis=1)
        return points.reshape(len(weights), len(starts), -1)[np.arange(len(weights)), best]

    def restarted(self, point: Array) -> Array:
        """A positive coefficient that has shrunk to 0 has no gradient left, so it gets its starting value again."""
        starts, signed = self.law.starts(self.typical), self.law.signed or ()
        least = [-np.inf if name in signed else np.log(np.min(starts[name])) for name in self.law.coefficients]
        return np.where((point < least) & (np.abs(self.jacobian(point)).max(axis=1) < 1e-4), least, point)

    def descend(
        self, points: Array, weights: Array, shifts: Array | float = 0.0, tolerance: float = 1e-11
    ) -> tuple[Array, Array]:
        """The local optimum from each point, and its cost. Each has its own row of weights and of target shifts."""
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

    @np.errstate(all="ignore")
    def _cost(self, residuals: Array, weights: Array) -> Array:
        size = np.abs(residuals)
        inner = np.minimum(size, self._delta)
        return np.nan_to_num((weights * inner * (size - inner / 2)).sum(axis=1), nan=np.inf, posinf=np.inf)

    def _step(self, points: Array, residuals: Array, weights: Array, damping: Array) -> Array:
        jacobian = self.jacobian(points)
        huber_weights = self._delta / np.maximum(np.abs(residuals), self._delta)
        gradient = jacobian @ (weights * huber_weights * residuals)[..., None]
        # Past delta, the Huber loss is linear. Giving it curvature there (as reweighted least squares does) is
        # safe but slow, so that curvature fades with the damping, and the last steps are Newton's.
        curvature = weights * np.where(huber_weights == 1, 1, huber_weights * np.minimum(damping, 1)[:, None])
        hessian = (jacobian * curvature[:, None, :]) @ jacobian.swapaxes(1, 2)
        ridge = (1e-4 * damping + 1e-12) * (weights * huber_weights).sum(axis=1)
        ridge += 1e-14 * np.trace(hessian, axis1=1, axis2=2)  # or rounding makes a degenerate law's system singular
        step = -np.linalg.solve(hessian + ridge[:, None, None] * np.eye(points.shape[1]), gradient)[..., 0]
        return step / np.maximum(1, np.abs(step).max(axis=1, keepdims=True))
