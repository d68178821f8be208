"""Figures of task scores: by scale and setting, by shots, and beside continuous metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from scaling.io.numbers import fold, format_count
from scaling.report.figures import Scales
from scaling.report.plot import LAW_COLOUR, MARK_COLOUR, MAX_NAMED, Plot, plain, series_style
from scaling.report.scores import COMPANIONS, SETTINGS, Scores, lower_is_better

_COLOURS = dict(zip(SETTINGS, (LAW_COLOUR, "#8a5fb8", "#1b8a5a", MARK_COLOUR), strict=True))
_MARKS = "Ds^vP<>*"
_CHANCE: dict[str, Any] = {"color": "0.45", "linestyle": "--", "linewidth": 0.9}
_MAX_PANELS = 48
_MAX_BARS = 60  # points in a series; past this, error bars would hide the lines
_EXACT = ("exact_match", "em")
Styles = dict[str, dict[str, Any]]


def _ranges(rows: pd.DataFrame) -> tuple[pd.Series, ...]:
    return rows["value"], rows["value"] - rows["stderr"], rows["value"] + rows["stderr"]


def _caption(text: str, scores: Scores) -> str:
    return text + " Bars are one standard error each way." * bool(scores.frame["stderr"].notna().any())


def _panel(
    plot: Plot, x: str, rows: pd.DataFrame, title: str, legend: Styles, is_gap: bool = False, **scale: bool
) -> Axes:
    metric = rows["metric"].iloc[0]
    spread = lower_is_better(metric) and rows["value"].max() > 10 * rows["value"].min() > 0
    axes = plot.panel(x, "Lead of fine-tuning in " * is_gap + plain(metric, 20), log_y=spread, **scale)
    axes.set_title(plain(title))
    # The chance level of these metrics is so poor that its line would flatten the scores.
    if not lower_is_better(metric) and fold(metric) != "logprob":
        for chance in rows["chance"].dropna().round(3).unique()[:3]:
            axes.axhline(chance, **_CHANCE)
            legend["Chance"] = _CHANCE
    return axes


def _draw(
    plot: Plot, scores: Scores, rows: pd.DataFrame, x: str, title: str, legend: Styles, is_gap: bool = False
) -> None:
    """One panel: each setting's scores along `x`, with a line through the ladder."""
    placed = scores.placed(rows, x)
    label = "Held-out loss" if scores.loss_is_nats else "Held-out bits per byte"
    axes = _panel(
        plot, label if x == "loss" else Scales().label(x), placed if len(placed) else rows, title, legend, is_gap
    )
    axes.xaxis.set_inverted(x == "loss")
    notes = list(scores.models["note"][scores.models["note"] != ""].unique())
    for setting in SETTINGS:
        own, colour = placed[placed["setting"] == setting], "0.2" if is_gap else _COLOURS[setting]
        if own.empty:
            continue
        shots = scores.by_setting.query("setting == 'few-shot'")["shots"].unique() if setting == "few-shot" else []
        if not is_gap:
            name = setting.capitalize() + (f" ({shots[0]:g})" if len(shots) == 1 and shots[0] > 0 else "")
            legend[name] = {"color": colour, "marker": "o"}
        if x != "params":
            trails = [trail[[x, "value"]].to_numpy() for _, trail in own.groupby("model") if len(trail) > 1]
            plot.join(axes, trails, colour, alpha=0.25)
        line = own[own["leads"]].groupby("place")["value"].mean()
        axes.plot(line.index, line, color=colour, zorder=4)
        for (note, leads), part in own.groupby(["note", "leads"]):
            marks: dict[str, Any] = {"marker": "o", "linestyle": "none", "color": colour}
            if note:
                marks |= {"marker": _MARKS[notes.index(note) % len(_MARKS)], "markerfacecolor": "white"}
                legend[note] = marks | {"color": "0.3"}
            elif not leads:
                marks |= {"alpha": 0.3, "markersize": 2.5 if len(part) <= _MAX_BARS else 1.2}
            columns = {"task": title, "model": part["model"]}
            plot.bars(axes, setting, part[x], _ranges(part), columns, len(part) <= _MAX_BARS, **marks)


def _finish(plot: Plot, legend: Styles) -> Plot:
    plot.legend(dict(sorted(legend.items(), key=lambda item: item[1] is _CHANCE)))
    return plot


def _scales(scores: Scores) -> list[str]:
    """The columns along which the models differ."""
    return [x for x in ("params", "flops", "loss") if scores.models[x].nunique() > 1] or ["params"]


def _grid(name: str, caption: str, scores: Scores, subjects: Mapping[str, pd.DataFrame]) -> Plot | None:
    """A row for each subject and a column for each measure of scale."""
    if not subjects:
        return None
    scales, legend = _scales(scores), Styles()
    count = len(subjects) * len(scales)
    plot = Plot(name, _caption(caption, scores), count, len(scales) if len(scales) > 1 else None, wide=count > 1)
    for title, rows in subjects.items():
        for x in scales:
            _draw(plot, scores, rows, x, title, legend, is_gap=name == "gap")
    return _finish(plot, legend)


def by_scale(scores: Scores) -> Plot | None:
    caption = "Scores by scale, in each setting."
    if not scores.placed(scores.models.query("note == ''"), "params")["leads"].all() or not scores.models["last"].all():
        caption += " A line joins the best trained models of each size or compute; the others are faint."
    return _grid("scores", caption, scores, scores.subjects(scores.by_setting))


def gap(scores: Scores) -> Plot | None:
    caption = "How far the fine-tuned score is ahead of the few-shot one."
    plot = _grid("gap", caption, scores, scores.subjects(scores.gaps))
    for axes in plot.figure.axes if plot else ():
        axes.axhline(0, color="0.3", linewidth=0.8)
    return plot


def by_task(scores: Scores) -> Plot | None:
    tasks = dict(iter(scores.by_setting.groupby("task", sort=False)))
    if tasks.keys() == scores.subjects(scores.by_setting).keys():
        return None
    caption = "Each task." if len(tasks) <= _MAX_PANELS else f"The first {_MAX_PANELS} of {len(tasks)} tasks."
    count, legend = min(len(tasks), _MAX_PANELS), Styles()
    plot = Plot("tasks", _caption(caption, scores), count, 3 if count <= 6 else 4 if count <= 16 else 6)
    for task, rows in list(tasks.items())[:count]:
        _draw(plot, scores, rows, _scales(scores)[0], task, legend)
    return _finish(plot, legend)


def _model_styles(plot: Plot, axes: Axes, sizes: pd.Series, legend: Styles, notes: Mapping[str, str]) -> Styles:
    """A colour for each model, which `sizes` gives in order: named if they are few, or else on a scale."""
    if len(sizes) > MAX_NAMED and sizes.notna().all():
        colour_of = plot.colour_bar(axes, sizes, "Parameters")
        styles = {model: {"color": colour_of(size), "marker": "o"} for model, size in sizes.items()}
    else:
        styles = {model: series_style(index + 1) for index, model in enumerate(sizes.index)}
    for model, size in sizes.items():
        styles[model] |= {"linestyle": "--", "markerfacecolor": "white"} if notes.get(model) else {}
        if len(sizes) <= MAX_NAMED:
            about = filter(None, ["" if np.isnan(size) else format_count(size), notes.get(model)])
            legend[f"{plain(model, 24)} ({', '.join(about)})".removesuffix(" ()")] = styles[model]
    return styles


def by_shots(scores: Scores) -> Plot | None:
    rows = scores.main.query("setting != 'fine-tuned' and shots >= 0").drop_duplicates(
        ["model", "step", "task", "shots"]
    )
    rows = rows[rows.groupby("task")["shots"].transform("nunique") > 1]
    subjects = {title: scores.placed(own, "params") for title, own in scores.subjects(rows, "shots").items()}
    subjects = {title: own[own["leads"] | (own["note"] != "")] for title, own in subjects.items() if len(own)}
    if not subjects:
        return None
    plot, legend = (
        Plot("shots", _caption("Score by the number of shots, for each size.", scores), len(subjects)),
        Styles(),
    )
    panels = [_panel(plot, "Shots", own, title, legend, log_x=False) for title, own in subjects.items()]
    models = pd.concat(subjects.values()).groupby("model")[["params", "note"]].first().sort_values("params")
    styles = _model_styles(plot, panels[-1], models["params"], legend, models["note"].to_dict())
    for axes, (title, own) in zip(panels, subjects.items(), strict=True):
        counts = np.sort(own["shots"].unique())
        axes.set_xscale("function", functions=(np.arcsinh, np.sinh))  # logarithmic, with room for 0
        for model, line in own.sort_values("shots").groupby("model"):
            plot.bars(axes, model, line["shots"], _ranges(line), {"task": title}, **styles[model])
        axes.set_xticks(ticks := counts[:: 1 + len(counts) // 9], [f"{count:g}" for count in ticks])
    return _finish(plot, legend)


def companions(scores: Scores) -> Plot | None:
    pairs = []
    for task, rows in scores.frame.groupby("task", sort=False):
        metrics = {fold(metric): own for metric, own in rows.groupby("metric", sort=False)}
        steps = [name for name in (*_EXACT, *metrics) if name in metrics and name not in COMPANIONS]
        smooth = [name for name in COMPANIONS if name in metrics]
        if steps and smooth and not lower_is_better(steps[0]):
            companion = metrics[smooth[0]]
            pairs.append((steps[0] not in _EXACT, task, metrics[steps[0]], companion))
    if not pairs:
        return None
    shown, legend = sorted(pairs, key=lambda pair: pair[0])[:6], Styles()
    caption = (
        "Each score beside a continuous metric. A jump in the score alone is an artifact of the metric."
        + f" These are {len(shown)} of {len(pairs)} tasks." * (len(shown) < len(pairs))
    )
    plot = Plot("companions", _caption(caption, scores), 2 * len(shown), 2 if len(shown) < 4 else 4, wide=True)
    for _, task, *sides in shown:
        for rows in sides:
            _draw(plot, scores, scores.at_most_shots(rows), _scales(scores)[0], task, legend)
    return _finish(plot, legend)


def of_scores(scores: Scores) -> list[Plot | None]:
    return [figure(scores) for figure in (by_scale, gap, by_shots, companions, by_task)]


def positions(losses: Mapping[str, Sequence[float | None]], sizes: Mapping[str, float]) -> Plot | None:
    lines = {}
    for model, own in losses.items():
        loss = pd.DataFrame({"x": np.arange(1, len(own) + 1), "y": np.array(own, float)}).query("0 < y < inf")
        if len(loss):
            lines[model] = loss.groupby(np.floor(3 * np.log2(loss["x"]))).mean()
    if not lines:
        return None
    caption = "Held-out loss by position in the context, in nats per token, averaged in logarithmic bins."
    plot, legend = Plot("positions", caption), Styles()
    axes = plot.panel("Position in the context", "Loss")
    ordered = pd.Series({model: sizes.get(model) for model in lines}, dtype=float).sort_values(kind="stable")
    for model, styles in _model_styles(plot, axes, ordered, legend, {}).items():
        styles["marker"] = ""  # in the legend too
        plot.line(axes, model, lines[model]["x"], lines[model]["y"], **styles)
    return _finish(plot, legend)
