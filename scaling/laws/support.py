"""Whether a set of runs can determine a law, and which runs to add if it cannot."""

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.io.numbers import fold, format_count, number
from scaling.laws.columns import quantity_of
from scaling.laws.engine import Problem
from scaling.laws.law import Array, Law
from scaling.laws.selection import FRESH_EPOCHS, SAME_SIZE, clusters

_NOUNS = {"params": "parameters", "tokens": "tokens", "flops": "FLOPs", "loss": "loss"}
_ALONE = {"params": "kaplan-d", "tokens": "kaplan-n"}
_MIN_SPREAD = 0.1  # of log N and log D, across the line that they follow best
_SINGULAR = 1e-6  # a singular value of the normalized Jacobian below this is the error of its finite differences


class Unsupported(InputError):
    """The runs cannot determine the law."""

    def __init__(self, law: str, reason: str) -> None:
        super().__init__(law, reason)
        self.law, self.reason = law, reason

    def __str__(self) -> str:
        return f"cannot fit {self.law}: {self.reason}"


def objection(law: Law, points: pd.DataFrame) -> str | None:
    """Why the law cannot be fitted to these points, and which runs would help."""
    count, needed = len(points.drop_duplicates(list(law.inputs))) if len(points) else 0, len(law.coefficients) + 1
    if law.is_generic:
        if count < (needed := max(needed, 3)):
            return (
                f"too few runs: the law needs {needed} that differ in {' or '.join(law.inputs)}, and there are {count}"
            )
        return _unidentifiable(law, points) if law.units else None  # the search comes first
    two_sizes = {"params", "tokens"} <= set(law.inputs)
    # A constant plus a power law needs three values of its variable, and a power law alone needs two.
    values_needed = 3 if "E" in law.coefficients else 2
    for column in law.inputs if count > 1 and law.point == "runs" else ():
        values = clusters(points[column], SAME_SIZE)
        if column in _NOUNS and values.nunique() < values_needed:
            low, high = format_count(values.min() / 3), format_count(values.max() * 3)
            other = f", or use --law {_ALONE[column]}" if two_sizes else ""
            found = " and ".join(map(format_count, sorted(values.unique())))
            return (
                f"the runs have only {found} {_NOUNS[column]}, and the law needs {values_needed} different values. "
                f"Add runs of about {low} and {high} {_NOUNS[column]}{other}"
            )
    if count < needed:
        advice = _next_runs(points) if count and two_sizes else f"Add {needed - count} more"
        return f"too few {law.point}: the law needs {needed} different ones, and there are {count}. {advice}"
    if two_sizes:
        logs = np.log(points[["params", "tokens"]].to_numpy())
        if np.linalg.eigvalsh(np.cov(logs.T, bias=True))[0] < _MIN_SPREAD**2:
            one_budget = np.cov(logs.T)[0, 1] < 0
            advice = (
                f"Add runs at a second budget, such as {number(points['flops'].max() * 3, 2)} FLOPs"
                if one_budget
                else f"{_next_runs(points)}. To forecast along this ladder only, use --law compute"
            )
            return f"tokens are tied to parameters in all the runs, so their effects cannot be told apart. {advice}"
    if "unique_tokens" in law.inputs and (points["tokens"] > FRESH_EPOCHS * points["unique_tokens"]).sum() < 3:
        return f"fewer than 3 runs train for more than {FRESH_EPOCHS} epochs. Add runs of 8, 16 and 32 epochs"
    return None


def _next_runs(points: pd.DataFrame) -> str:
    middle = points.sort_values("flops").iloc[len(points) // 2]
    pairs = [(middle["params"] * factor, middle["tokens"] / factor) for factor in (1 / 3, 3)]
    return "Add runs such as " + ", and ".join(
        f"{format_count(params)} parameters on {format_count(tokens)} tokens" for params, tokens in pairs
    )


def _unidentifiable(law: Law, points: pd.DataFrame) -> str | None:
    """Names the coefficients that can change together, at the law's start, without changing any prediction."""
    problem, values = Problem(law, points), law.starts({})
    slopes = []
    for name, step in problem.steps(values, 1e-7).items():
        up, down = np.nan_to_num(problem.changes(values, name, np.array([step, -step])), posinf=0, neginf=0)
        slopes.append((up - down) / np.linalg.norm(up - down) if np.abs(up - down).max() > 1e-8 else 0 * up)
    directions, singular_values, _ = np.linalg.svd(slopes, full_matrices=False)
    involved = np.linalg.norm(directions[:, singular_values < _SINGULAR], axis=1) > 0.01
    if not involved.any():
        return None
    constant = "".join(f" All the runs have the same {name}." for name in law.inputs if points[name].nunique() == 1)
    return (
        f"the runs do not determine {', '.join(np.array(law.coefficients)[involved])}: other values give the same "
        f"predictions.{constant} Remove or fix a coefficient, or add runs with other values of the inputs"
    )


def describe_pooling(unread: pd.DataFrame, inputs: pd.DataFrame, residuals: Array) -> list[str]:
    """A warning about columns that divide the rows into groups which the law cannot see."""
    from scipy.special import fdtrc

    found, errors = [], pd.Series(residuals - residuals.mean(), inputs.index)
    for header, cells in unread.loc[inputs.index].items():
        labels = cells.map(fold)
        is_grouping = 2 <= (count := labels.nunique()) <= cells.count() / 2
        if not is_grouping or quantity_of(header) in ("seed", "status", "budget"):
            continue
        is_text = pd.to_numeric(cells.dropna(), errors="coerce").isna().any()
        splits_replicates = labels.groupby([inputs[name] for name in inputs]).nunique().max() > 1
        # A one-way analysis of variance: do the residuals depend on the group?
        means, freedom = errors.groupby(labels).transform("mean"), (count - 1, len(labels) - count)
        ratio = ((means**2).sum() / freedom[0]) / (((errors - means) ** 2).sum() / freedom[1] + 1e-12)
        if is_text or splits_replicates or fdtrc(*freedom, ratio) < 1e-4:
            found.append(repr(header))
    return [
        f"The runs also differ in {', '.join(found[:6])}, which the law does not read, and were fitted as one group. "
        "If that matters, make it an argument of the law, or keep one group with --where HEADER=VALUE."
    ] * bool(found)
