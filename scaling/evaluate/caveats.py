"""Warnings about a table of scores, such as that the few-shot examples did not fit the context window."""

from collections.abc import Iterator

import pandas as pd

_COUNTED = {
    "cut": "were truncated to fit the context",
    "ties": "have choices that tie for first place, and count as a guess among those",
    "unreachable": "have no correct answer that the model could generate, given `max_tokens`, `stop` and its tokenizer",
    "unknown": "hold text that the tokenizer turns into its unknown token, which inflates their log-probability",
}


def happened(scores: pd.DataFrame) -> pd.Series:
    """False for few-shot rows in which no example fitted the context. Those are not few-shot scores."""
    return ~((scores["shots"] > 0) & (scores["shots_used"] == 0))


def _format_range(values: pd.Series) -> str:
    ends = (f"{value:.3g}" if value < 100 else f"{value:,.0f}" for value in (values.min(), values.max()))
    return " to ".join(dict.fromkeys(ends))


def _name_models(rows: pd.DataFrame) -> str:
    models = rows["model"].unique()
    return models[0] if len(models) == 1 else f"{len(models)} models"


def describe_caveats(scores: pd.DataFrame) -> Iterator[str]:
    scores = scores.reindex(columns=["model", "task", "setting", "shots", "shots_used", "items", "dtype", *_COUNTED])
    for (task, setting, shots), rows in scores.groupby(["task", "setting", "shots"], sort=False, dropna=False):
        title = f"{task}, {shots:g} shots" if shots > 0 else f"{task}, {setting}"
        if len(none := rows[~happened(rows)]):
            yield f"{title}: no score for {_name_models(none)}, since none of the shots fit the context."
        rows = rows[happened(rows)]
        if len(fewer := rows[rows["shots_used"] < rows["shots"]]):
            yield (
                f"{title}: prompts lost shots to fit the context of {_name_models(fewer)}, "
                f"which left {_format_range(fewer['shots_used'])} on average."
            )
        for column, words in _COUNTED.items():
            if len(some := rows[rows[column] > 0]):
                count, items = _format_range(some[column]), _format_range(some["items"])
                yield f"{title}: for {_name_models(some)}, {count} of {items} items {words}."
    for task, kinds in scores["dtype"].replace("", None).dropna().groupby(scores["task"], sort=False):
        if kinds.nunique() > 1:
            yield f"{task}: these scores were computed in {' and '.join(kinds.unique())}, which round differently."
