"""What a set of runs can support, and what to add where it cannot."""

import numpy as np
import pandas as pd

from scaling.io.numbers import format_count, number
from scaling.laws.forms import Law
from scaling.laws.selection import FRESH_EPOCHS, clusters

_NOUNS = {"params": "parameters", "tokens": "tokens", "flops": "FLOPs", "loss": "loss"}
_ALONE = {"params": "kaplan-d", "tokens": "kaplan-n"}
_MIN_SPREAD = 0.1  # of log N and log D, across the line that they follow best


def objection(law: Law, points: pd.DataFrame) -> str | None:
    """Why the law cannot be fitted to these points, with the runs that would mend that."""
    count, needed = len(points.drop_duplicates(list(law.inputs))) if len(points) else 0, len(law.coefficients) + 1
    two_sizes = {"params", "tokens"} <= set(law.inputs)
    # A floor and a power take three values of a variable to tell apart; a power alone takes two.
    values_needed = 3 if "E" in law.coefficients else 2
    for column in law.inputs if count > 1 and law.point == "runs" else ():
        values = clusters(points[column], 1.02)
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
            return f"tokens follow parameters in all the runs, so their effects cannot be told apart. {advice}"
    if "unique_tokens" in law.inputs and (points["tokens"] > FRESH_EPOCHS * points["unique_tokens"]).sum() < 3:
        return f"fewer than 3 runs repeat their data over {FRESH_EPOCHS} times. Add runs of 8, 16 and 32 epochs"
    return None


def _next_runs(points: pd.DataFrame) -> str:
    middle = points.sort_values("flops").iloc[len(points) // 2]
    pairs = [(middle["params"] * factor, middle["tokens"] / factor) for factor in (1 / 3, 3)]
    return "Add runs such as " + ", and ".join(
        f"{format_count(params)} parameters on {format_count(tokens)} tokens" for params, tokens in pairs
    )
