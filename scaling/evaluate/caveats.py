"""What a reader must know about the rows of a table of scores, such as that their shots did not fit the context."""

from collections.abc import Iterator

import pandas as pd

_COUNTED = {
    "cut": "lost part of their text to fit the context",
    "ties": "have choices that tie for first place, and count as a guess among those",
    "unreachable": "have no right answer that `max_tokens`, `stop`, the context and the tokenizer let the model write",
    "unknown": "hold text that the tokenizer turns into its unknown token, which flatters their log-probability",
}


def happened(scores: pd.DataFrame) -> pd.Series:
    """False where shots were asked for and not one fitted the context: that is no few-shot score."""
    return ~((scores["shots"] > 0) & (scores["shots_used"] == 0))


def _span(values: pd.Series) -> str:
    return " to ".join(
        dict.fromkeys(f"{value:.3g}" if value < 100 else f"{value:,.0f}" for value in (values.min(), values.max()))
    )


def _whose(rows: pd.DataFrame) -> str:
    models = rows["model"].unique()
    return models[0] if len(models) == 1 else f"{len(models)} models"


def describe_caveats(scores: pd.DataFrame) -> Iterator[str]:
    scores = scores.reindex(columns=["model", "task", "setting", "shots", "shots_used", "items", "dtype", *_COUNTED])
    for (task, setting, shots), rows in scores.groupby(["task", "setting", "shots"], sort=False, dropna=False):
        title = f"{task}, {shots:g} shots" if shots > 0 else f"{task}, {setting}"
        if len(none := rows[~happened(rows)]):
            yield f"{title}: no score for {_whose(none)}, since none of the shots fit the context."
        rows = rows[happened(rows)]
        if len(fewer := rows[rows["shots_used"] < rows["shots"]]):
            yield (
                f"{title}: prompts lost shots to fit the context of {_whose(fewer)}, "
                f"which left {_span(fewer['shots_used'])} on average."
            )
        for column, words in _COUNTED.items():
            if len(some := rows[rows[column] > 0]):
                yield f"{title}: for {_whose(some)}, {_span(some[column])} of {_span(some['items'])} items {words}."
    for task, kinds in scores["dtype"].replace("", None).dropna().groupby(scores["task"], sort=False):
        if kinds.nunique() > 1:
            yield f"{task}: these scores were taken in {' and '.join(kinds.unique())}, which round differently."
