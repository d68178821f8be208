"""Fits the recipe's rules to a tuning study: each setting's best value, as a power law of size and length."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import yaml

from scaling.io.numbers import format_count
from scaling.laws.engine import Problem
from scaling.laws.forecast import t_quantile
from scaling.laws.forms import find_law
from scaling.laws.selection import vertex
from scaling.spec.recipe import Rule

_INPUTS = ("params", "tokens")


def _best_value(losses: pd.Series) -> tuple[float, bool]:
    """The minimum of a parabola through the best value and its neighbours, and whether it has both neighbours."""
    at = int(losses.argmin())
    near = losses.iloc[max(0, at - 1) : at + 2]
    if len(near) < 3 or not np.isfinite(near).all():  # a neighbour that diverged brackets it too
        return losses.index[at], len(near) == 3
    lowest = vertex(np.log(near.index.to_numpy(float)), near.to_numpy())
    return float(np.exp(lowest[0])) if lowest else losses.index[at], True


def best_values(runs: pd.DataFrame, key: str, keys: Sequence[str]) -> pd.DataFrame:
    """For each size and length whose runs have all ended. The other settings are at their best for each value."""
    points = []
    for _, grid in runs.groupby(["params", "length"]):
        if (grid["status"] != "pending").all() and (grid["status"] == "done").any():
            means = grid["loss"].fillna(np.inf).groupby([grid[f"train.{name}"] for name in keys]).mean()
            value, inner = _best_value(means.groupby(f"train.{key}").min())
            points.append({name: grid[name].median() for name in _INPUTS} | {"value": value, "inner": inner})
    return pd.DataFrame(points)


def power_law(points: pd.DataFrame) -> Rule:
    """The law of `fit --law hyperparameters`, with each exponent that is not significant fixed at 0.

    Noise in an exponent would mistune a run that is a thousand times as large.
    """
    law, logs = find_law("hyperparameters"), np.log(points[list(_INPUTS)])
    exponents = dict(zip(_INPUTS, law.coefficients[1:], strict=True))
    free = [name for name in _INPUTS if points["inner"].all() and np.ptp(logs[name]) > 0.1]
    if len(free) == 2 and abs(logs["params"].corr(logs["tokens"])) > 0.95:
        free = ["params"]  # the two grew together, and cannot be told apart
    while True:
        fixed = [exponents[name] for name in _INPUTS if name not in free]
        problem = Problem(law, points.rename(columns={"value": law.target}), fixed)
        point = problem.solve(np.ones((1, len(points))))[0]
        which, dof = [1 + _INPUTS.index(name) for name in free], len(points) - len(free) - 1
        slopes, variance = problem.jacobian(point)[which], (problem.residuals(point) ** 2).sum() / max(1, dof)
        errors = np.sqrt(variance * np.diag(np.linalg.inv(slopes @ slopes.T)))
        margins = np.abs(point[which]) - t_quantile(max(1, dof)) * errors
        if not free or (dof > 0 and margins.min() > 0):
            break
        free.pop(int(margins.argmin()))
    centre = {"value" if name == law.target else name: float(f"{x:.3g}") for name, x in problem.typical.items()}
    return Rule(
        **centre, **{f"{name}_exponent": round(float(point[i]), 3) for name, i in zip(free, which, strict=True)}
    )


def _in_words(key: str, rule: Rule, points: pd.DataFrame) -> str:
    factors = [
        f" × ({symbol} / {format_count(getattr(rule, name))})^{exponent:g}"
        for name, symbol in zip(_INPUTS, "ND", strict=True)
        if (exponent := getattr(rule, f"{name}_exponent"))
    ]
    text = f"{key} = {rule.value:g}{''.join(factors)}, from {len(points)} grids"
    if edges := [f"{value:g}" for value in points["value"][~points["inner"]]]:
        values = ", ".join(dict.fromkeys(edges))
        return f"{text}. In {len(edges)} of them the best value was at the edge ({values}): widen tune.{key}."
    return text + ("." if factors else ", which show no trend with size or length.")


def fit_rules(runs: pd.DataFrame, keys: Sequence[str]) -> tuple[str, str | None]:
    """The rules in words, and as the content of rules.yaml."""
    points = {key: best_values(runs, key, keys) for key in keys}
    if points[keys[0]].empty:
        return "No rules yet: no size has finished its grid.", None
    rules = {key: power_law(found) for key, found in points.items()}
    lines = [_in_words(key, rule, points[key]) for key, rule in rules.items()]
    content = yaml.safe_dump(
        {key: rule.model_dump(exclude_defaults=True) for key, rule in rules.items()}, sort_keys=False
    )
    header = "".join(f"# {line}\n" for line in lines)
    return "\n".join(["Tuned rules (name this folder in another study's `train.rules`):", *lines]), header + content
