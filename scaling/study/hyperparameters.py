"""Fits the recipe's rules to a tuning study: each setting's best value, as a power law of size and length."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import yaml

from scaling.io.numbers import format_count
from scaling.laws.forecast import student
from scaling.spec.recipe import Rule

_INPUTS = ("params", "tokens")


def _best_value(losses: pd.Series) -> tuple[float, bool]:
    """The bottom of a parabola through the best value and its neighbours, and whether it has both."""
    at = int(losses.argmin())
    near = losses.iloc[max(0, at - 1) : at + 2]
    if len(near) < 3 or not np.isfinite(near).all():  # a neighbour that diverged brackets it too
        return losses.index[at], len(near) == 3
    curve, slope, _ = np.polyfit(np.log(near.index.to_numpy(float)), near, 2)
    return float(np.exp(-slope / (2 * curve))) if curve > 0 else losses.index[at], True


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
    """An exponent is kept only if the points show it: noise in one would mistune a run a thousand times as large."""
    logs = np.log(points[[*_INPUTS, "value"]])
    centre, shown = logs.mean(), [name for name in _INPUTS if points["inner"].all() and np.ptp(logs[name]) > 0.1]
    if len(shown) == 2 and abs(logs["params"].corr(logs["tokens"])) > 0.95:
        shown = ["params"]  # the two grew together, and cannot be told apart
    exponents: dict[str, float] = {}
    while shown and not exponents:
        x, y = (logs - centre)[shown].to_numpy(), (logs - centre)["value"].to_numpy()
        slopes, spare = np.linalg.lstsq(x, y)[0], len(y) - len(shown) - 1
        errors = np.sqrt(((y - x @ slopes) ** 2).sum() / max(1, spare) * np.diag(np.linalg.inv(x.T @ x)))
        margins = np.abs(slopes) - student(max(1, spare)) * errors
        if spare > 0 and margins.min() > 0:
            exponents = {f"{name}_exponent": round(float(s), 3) for name, s in zip(shown, slopes, strict=True)}
        else:
            shown.pop(int(margins.argmin()))
    return Rule(**{name: float(f"{value:.3g}") for name, value in np.exp(centre).items()}, **exponents)


def _in_words(key: str, rule: Rule, points: pd.DataFrame) -> str:
    factors = [
        f" × ({symbol} / {format_count(getattr(rule, name))})^{exponent:g}"
        for name, symbol in zip(_INPUTS, "ND", strict=True)
        if (exponent := getattr(rule, f"{name}_exponent"))
    ]
    text = f"{key} = {rule.value:g}{''.join(factors)}, from {len(points)} grids"
    if edges := [f"{value:g}" for value in points["value"][~points["inner"]]]:
        return (
            f"{text}. In {len(edges)} the best was at the edge ({', '.join(dict.fromkeys(edges))}): widen tune.{key}."
        )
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
