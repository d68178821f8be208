"""A table of task scores, checked, and the views that a report takes of it."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.evaluate.caveats import describe_caveats, happened
from scaling.io.numbers import fold, format_count, number
from scaling.io.storage import PathLike
from scaling.io.tables import SUMMARIES, Table, is_missing, read_table
from scaling.laws import columns
from scaling.laws.forecast import Z
from scaling.laws.selection import clusters
from scaling.report.item_sets import by_item_set

SETTINGS = ("zero-shot", "one-shot", "few-shot", "fine-tuned")
COMPANIONS = ("choice_prob", "logprob", "perplexity", "ppl")  # continuous, the most telling first
MODEL = ["model", "step"]
_MAX_APART = 4  # more tasks than this are shown by their mean
_IDS = [name for name in columns.SCORED_ON if name != "items"]
_TEXTS = ("model", "task", "setting", "metric", "note")


def lower_is_better(metric: str) -> bool:
    return bool(re.search(r"perplexity|ppl|bits|bpb|loss|err|nll", fold(metric)))


def _setting(table: Table, header: str, row: int, shots: float) -> tuple[str, float]:
    """The row's setting, and its shots."""
    text = re.sub(r"[\W_]", "", fold(table.cells.at[row, header]))
    if re.fullmatch("finetun(e|ed|ing)|ft", text):
        return "fine-tuned", 0
    if not (found := re.fullmatch(r"(zero|one|few|\d+)shots?", text)):
        raise table.error(row, header, f"{table.cells.at[row, header]!r:.60} is not zero-shot, few-shot or fine-tuned")
    named = {"zero": 0, "one": 1, "few": shots}[found[1]] if found[1].isalpha() else int(found[1])
    if (named != shots and not math.isnan(shots)) or (found[1] == "few" and shots == 0):
        raise table.error(row, header, f"{table.cells.at[row, header]!r} does not go with {shots:g} shots")
    return "zero-shot" if named == 0 else "one-shot" if found[1] == "one" else "few-shot", named


def read_scores(source: PathLike | pd.DataFrame) -> Scores:
    """Any table in the form of tasks.csv. It needs model, params, task and value, and setting or shots."""
    table = read_table(source, columns.is_known)
    found = {
        name: column for name in columns.SCORE_NAMES if (column := columns.find(table, name, {}, columns.SCORE_NAMES))
    }
    for name in ("model", "params", "task", "value", "shots" if "shots" in found else "setting"):
        if name not in found:
            raise InputError(
                f"{table.name} has no column {name!r} of a table of scores; it has {columns.listing(table)}"
            )
    words = table.cells.map(fold)
    sums = words.iloc[:, 0].isin(SUMMARIES) & (words[found["model"].header].isin({"", *SUMMARIES}))
    # A task's first metric stays its first, even where that row has no value.
    order = words.groupby([found[name].header for name in ("task", "metric") if name in found], sort=False).ngroup()
    rows = order[~sums & ~words[found["value"].header].map(is_missing)].sort_values(kind="stable").index
    if rows.empty:
        raise InputError(f"{table.name} has no score in its column {found['value'].header!r}")
    frame = pd.DataFrame(np.nan, index=rows, columns=list(columns.SCORE_NAMES)).assign(
        metric="score", note="", **dict.fromkeys(_IDS, "")
    )
    for name, column in found.items():
        if name == "note" or name in _IDS:
            frame[name] = table.cells[column.header].map(lambda cell: "" if is_missing(cell) else str(cell).strip())
        elif name in _TEXTS:
            frame[name] = table.labels(column.header, rows)
        else:
            frame[name] = values = columns.numbers(table, column, rows)
            positive = name in ("params", "loss")
            for row in rows[values <= 0 if positive else values < 0] if name not in ("value", "chance") else ():
                raise table.error(
                    row, column.header, f"{values[row]:g} must be {'above' if positive else 'at least'} 0"
                )
    for name in ("params", *["shots"] * ("setting" not in found)):
        for row in rows[frame[name].isna()]:
            raise table.error(row, found[name].header, "the value is missing")
    if "setting" in found:
        pairs = [_setting(table, found["setting"].header, row, shots) for row, shots in frame["shots"].items()]
        frame["setting"], frame["shots"] = zip(*pairs, strict=True)
    else:
        frame["setting"] = np.where(frame["shots"] > 0, "few-shot", "zero-shot")
    frame = frame.fillna({"step": -1, "flops": 6 * frame["params"] * frame["tokens"]}).drop_duplicates()
    keys = [*MODEL, "task", "metric", "setting", "shots", *columns.SCORED_ON]
    for _, duplicates in frame[frame.duplicated(keys, keep=False)].groupby(keys, dropna=False, sort=False):
        raise InputError(
            f"{table.name}: rows {duplicates.index[0]} and {duplicates.index[1]} give different scores for the "
            "same model, task, metric, setting and shots. Keep one, or tell them apart by model, task or step"
        )
    for model, sizes in frame.groupby("model")["params"]:
        if sizes.max() > 1.05 * sizes.min():  # a fine-tuned head adds a few
            raise table.error(
                sizes.idxmax(), found["params"].header, f"{model} has another size in row {sizes.idxmin()}"
            )
    if not happened(frame).any():
        raise InputError(f"{table.name} has no score: in each row, none of the shots fit the context")
    return Scores(by_item_set(frame[happened(frame)]), caveats=list(describe_caveats(frame)))


def _mean(rows: pd.DataFrame, keys: list[str]) -> tuple[pd.DataFrame, int]:
    """Means over the same tasks in every cell. That set of tasks is chosen to keep many cells, then many tasks."""
    cell = rows.groupby(keys, dropna=False).ngroup()
    tasks = rows["task"].groupby(cell).agg(frozenset)
    counts = Counter(tasks)
    shared = max(
        [*counts, frozenset.intersection(*counts)],
        key=lambda own: len(own) * sum(count for other, count in counts.items() if own <= other) ** 2,
    )
    kept = rows[rows["task"].isin(shared) & cell.map(tasks.map(shared.issubset))]
    cells = kept.assign(stderr=kept["stderr"] ** 2).groupby(keys, dropna=False, sort=False)
    sums = cells[["value", "stderr", "chance"]].sum(min_count=len(shared))
    means = cells[["metric"]].first().join(sums.assign(stderr=np.sqrt(sums["stderr"])) / len(shared))
    return means.reset_index(), len(shared)


def score_text(value: float, stderr: float) -> str:
    digits = 3 if abs(value) < 2 else 2 if abs(value) < 1000 else 0
    text = f"{value:.{digits}f}" if abs(value) < 1e6 else number(value, 3)
    return text if math.isnan(stderr) else f"{text} ± {stderr:.{digits}f}"


@dataclass(frozen=True, eq=False)
class Scores:
    frame: pd.DataFrame
    loss_is_nats: bool = True
    caveats: Sequence[str] = ()

    @cached_property
    def models(self) -> pd.DataFrame:
        """One row per checkpoint. `last` marks each model's last one, and a better trained one has a lower `rank`."""
        models = self.frame.groupby(MODEL, sort=False, as_index=False).agg(
            params=("params", "min"), flops=("flops", "first"), loss=("loss", "first"), note=("note", "max")
        )
        ladder = models["note"] == ""
        rank = models["loss"] if models["loss"][ladder].notna().all() else -models["flops"].fillna(0)
        last = models["step"] == models.groupby("model")["step"].transform("max")
        return models.assign(last=last, rank=rank, flops=models["flops"].where(models["flops"] > 0))

    def placed(self, rows: pd.DataFrame, x: str) -> pd.DataFrame:
        """The rows with their models' columns, along `x`. `leads` marks the best trained at each place."""
        models = self.models[self.models[x].notna() & (self.models["last"] | (x != "params"))]
        rows = rows.drop(columns=models.columns.difference(MODEL), errors="ignore").merge(models, on=MODEL)
        if rows.empty:
            return rows.assign(place=0.0, leads=False)
        place, ladder = clusters(rows[x], 1.02), rows["note"] == ""
        peers = clusters(rows["flops"], 1.02) if x == "loss" and rows["flops"].notna().all() else place
        best = rows["rank"].where(ladder & rows["last"]).groupby(peers).transform("min")
        return rows.assign(place=place, leads=ladder & rows["last"] & (rows["rank"] == best)).sort_values(
            x, kind="stable"
        )

    @cached_property
    def main(self) -> pd.DataFrame:
        """The rows of each task's first metric, unless another one that is no companion covers more settings."""
        frame = self.frame
        covered = frame.groupby(["task", "metric"], sort=False)["setting"].nunique().reset_index()
        covered = covered[~covered["task"].duplicated() | ~covered["metric"].map(fold).isin(COMPANIONS)]
        chosen = covered.loc[covered.groupby("task", sort=False)["setting"].idxmax(), ["task", "metric"]]
        return frame.merge(chosen)

    @staticmethod
    def at_most_shots(rows: pd.DataFrame) -> pd.DataFrame:
        """A row for each setting: of the counts of shots that the most models have, the largest, not the best."""
        keys, shots = ["task", "metric", "setting"], rows["shots"].fillna(0)
        priority = rows.groupby([*keys, shots])["model"].transform("nunique") * 1e9 + shots
        return rows[priority == priority.groupby([rows[key] for key in keys]).transform("max")]

    @cached_property
    def by_setting(self) -> pd.DataFrame:
        return self.at_most_shots(self.main)

    @cached_property
    def gaps(self) -> pd.DataFrame:
        """How far fine-tuning leads few-shot. The errors are combined as if independent, which overstates them."""
        rows = self.by_setting
        tuned = rows.loc[rows["setting"] == "fine-tuned", [*MODEL, "task", "value", "stderr"]]
        both = rows[rows["setting"] == "few-shot"].merge(tuned, on=[*MODEL, "task"], suffixes=("", "_tuned"))
        sign = np.where(both["metric"].map(lower_is_better), -1, 1)
        lead = sign * (both["value_tuned"] - both["value"])
        return both.assign(value=lead, stderr=np.hypot(both["stderr"], both["stderr_tuned"]), chance=np.nan)

    @staticmethod
    def subjects(rows: pd.DataFrame, key: str = "setting") -> dict[str, pd.DataFrame]:
        """What gets a panel, by its title: each of a few tasks, or the mean of the many that share a metric."""
        tasks = {str(task): own for task, own in rows.groupby("task", sort=False)}
        rows = rows[rows["is_fullest"]]  # a task counts once in a mean
        if rows["task"].nunique() > _MAX_APART:
            metrics = Counter(rows.groupby("task", sort=False)["metric"].first())
            for metric, _ in metrics.most_common():
                if not lower_is_better(metric):
                    means, count = _mean(rows[rows["metric"] == metric], [*MODEL, key])
                    if count > 1:
                        return {f"Mean of {count} tasks": means}
        return dict(sorted(tasks.items(), key=lambda item: not item[1]["is_fullest"].any())[:_MAX_APART])

    def _ends(self, rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The rows of the smallest and of the largest model on the ladder."""
        rows = self.placed(rows, "params")
        rows = rows[rows["leads"]] if rows["leads"].any() else rows
        first, last = (rows[rows["model"].isin(rows["model"].iloc[end])] for end in (slice(1), slice(-1, None)))
        return first, last

    def describe(self) -> list[str]:
        lines = []
        for title, rows in self.subjects(self.by_setting).items():
            own = self._ends(rows)[1].set_index("setting")
            if own.empty:
                continue
            scores = [
                f"{name} {score_text(*own.loc[name, ['value', 'stderr']])}" for name in SETTINGS if name in own.index
            ]
            first = own.iloc[0]
            chance = "" if math.isnan(first["chance"]) else f"; chance is {number(first['chance'], 3)}"
            model = f"{first['model']} ({format_count(first['params'])})"
            lines.append(f"{title}, {first['metric']} of {model}: {', '.join(scores)}{chance}.")
        for title, rows in self.subjects(self.gaps).items():
            small, large = self._ends(rows)
            if not small.empty:
                lines.append(f"{title}: {_describe_gap(small.iloc[0], large.iloc[0])}")
        return [*lines, *self.caveats]

    def rows(self) -> list[list[str]]:
        """A header, then each model's last main scores, with a column for each setting and count of shots."""
        rows = self.placed(self.main, "params")
        shots = rows["shots"].fillna(-1)
        rows["order"] = rows["setting"].map(SETTINGS.index) * 1e9 + shots
        rows["text"] = list(map(score_text, rows["value"], rows["stderr"], strict=True))
        fewer = rows["shots_used"] < rows["shots"]
        rows["text"] = rows["text"].mask(fewer, rows["text"] + rows["shots_used"].map(" ({:.2g} fit)".format))
        counted = (rows["setting"] == "few-shot") & (shots > 0)
        rows["column"] = rows["setting"].mask(counted, shots.map("{:g}-shot".format))
        if shots[counted].nunique() > 6:  # each task has its own counts
            rows["column"], rows["text"] = (
                rows["setting"],
                rows["text"].mask(counted, rows["text"] + " (" + rows["column"] + ")"),
            )
        names = list(rows.sort_values("order")["column"].unique())
        lines: dict[str, dict[str, dict[str, str]]] = {task: {} for task in self.frame["task"].unique()}
        for row in rows.itertuples():
            model = row.model + f" ({row.note})" * bool(row.note)
            line = lines[row.task].setdefault(model, {"task": row.task, "metric": row.metric, "model": model})
            line["params"], line[row.column] = (
                format_count(row.params),
                f"{line.get(row.column, '')} {row.text}".strip(),
            )
            if not math.isnan(row.chance):
                line["chance"] = number(row.chance, 3)
        header = ["task", "metric", "model", "params", *names, *["chance"] * bool(rows["chance"].notna().any())]
        return [header, *([line.get(name, "") for name in header] for task in lines.values() for line in task.values())]


def _describe_gap(small: pd.Series, large: pd.Series) -> str:
    sign, verb, gap = (-1, "trails", "the gap") if max(small["value"], large["value"]) < 0 else (1, "leads", "its lead")
    ends = [f"{score_text(sign * x['value'], x['stderr'])} at {format_count(x['params'])}" for x in (small, large)]
    text = f"fine-tuning {verb} few-shot by {' and by '.join(dict.fromkeys(ends))}"
    change, noise = sign * (large["value"] - small["value"]), Z * math.hypot(small["stderr"], large["stderr"])
    if small["model"] == large["model"] or math.isnan(noise):
        return f"{text}."
    if abs(change) <= noise:
        return f"{text}; the change is within noise."
    return f"{text}; {gap} {'grows' if change > 0 else 'shrinks'} with size."
