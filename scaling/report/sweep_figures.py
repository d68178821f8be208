"""Figures of a study's runs that need no law: perplexity, variants, axes, repeated data and tuning."""

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from scaling.io.numbers import format_count, number
from scaling.laws import Ablation
from scaling.laws.selection import clusters
from scaling.report.figures import Scales
from scaling.report.plot import FAINT, FLOPS, MARK_COLOUR, MAX_NAMED, Plot, plain, series_style
from scaling.report.study_table import StudyTable, varies

_TUNED_COLUMNS = {"train.rate_scale": "learning_rate", "train.batch_scale": "batch_tokens"}


def perplexity(sweep: StudyTable) -> Plot | None:
    runs, scales = sweep.freshest(), Scales(loss_is_nats=sweep.loss_is_nats, perplexity=sweep.loss_is_nats)
    columns = [name for name in ("params", "tokens", "flops") if varies(runs[name])]
    if not columns:
        return None
    caption = (
        f"Held-out {scales.label('loss').lower()} of the runs. Lines join those of one size or, against parameters, "
        "of one budget or length."
    )
    plot = Plot("perplexity", caption, len(columns))
    panels = [plot.panel(scales.label(column), scales.label("loss")) for column in columns]
    named = len(sweep.variants) > 1
    colour_of = None if named or "params" not in columns else plot.colour_bar(panels[-1], runs["params"], "Parameters")
    runs = runs.assign(level=runs["budget"].fillna(clusters(runs["tokens"], 1.1)), y=scales.show(runs["loss"]))
    for axes, column in zip(panels, columns, strict=True):
        for variant, own in runs.sort_values(column).groupby("variant"):
            colour = series_style(sweep.variants.index(variant))["color"]
            lines = [line for _, line in own.groupby("level" if column == "params" else "params")]
            if len(lines) == len(own) and own["level"].nunique() in (1, len(own)):  # a ladder
                lines = [own]
            colours = (
                [FAINT if line["params"].nunique() > 1 else colour_of(line["params"].iloc[0]) for line in lines]
                if colour_of
                else colour
            )
            plot.join(axes, [line[[column, "y"]].to_numpy(float) for line in lines], colours)
            plot.points(
                axes, variant or "runs", own[column], own["y"], color=colour_of(own["params"]) if colour_of else colour
            )
    if named:
        plot.legend({name: series_style(index) | {"marker": "o"} for index, name in enumerate(sweep.variants)})
    return plot


def multipliers(ablation: Ablation) -> Plot | None:
    if not any(len(frontier.log_flops) > 1 for frontier in ablation.frontiers.values()):
        return None
    scales, names = Scales(loss_is_nats=ablation.table.loss_is_nats), list(ablation.table.variants.unique())
    measured = [effect for effect in ablation.effects if effect.points]
    caption = "Each variant's lowest loss for its compute. " + bool(measured) * (
        "Beside it, how many times that compute the baseline needs for the same loss, with 90% intervals."
    )
    plot = Plot("multipliers", caption, 1 + bool(measured), wide=bool(measured))
    axes = plot.panel(scales.label("flops"), scales.label("loss"))
    for name, frontier in ablation.frontiers.items():
        plot.line(axes, name, np.exp(frontier.log_flops), np.exp(frontier.log_loss), **series_style(names.index(name)))
    if measured:
        axes = plot.panel(f"{FLOPS} of the variant", "Compute multiplier")
        axes.axhline(1, color="0.3", linewidth=0.8)
        for effect in measured:
            x, *values = pd.DataFrame(effect.points).to_numpy(float).T
            plot.bars(axes, effect.variant, x, values, **series_style(names.index(effect.variant)))
    plot.legend({name: series_style(names.index(name)) for name in ablation.frontiers})
    return plot


def effects(ablation: Ablation) -> Plot | None:
    """A line for each variant, where the figure of multipliers is crowded or absent."""
    by_compute = all(effect.multiplier for effect in ablation.effects)
    if by_compute and len(ablation.effects) <= 3:
        return None
    label = "Compute multiplier" if by_compute else "Loss above the baseline's (%)"
    caption = f"Each variant against {ablation.baseline}, with its 90% interval. Grey ones are not significant."
    plot = Plot("effects", caption, height=1.2 + 0.24 * len(ablation.effects))
    axes = plot.panel(label, "", log_x=by_compute, log_y=False)
    axes.axvline(int(by_compute), color="0.3", linewidth=0.8)
    names = []
    for row, effect in enumerate(ablation.effects):
        values = np.array(effect.multiplier if by_compute else effect.loss_ratio, float)
        value, low, high = values if by_compute else 100 * (values - 1)
        colour = series_style(1)["color"] if effect.verdict in ("better", "worse") else "0.55"
        axes.errorbar(value, row, xerr=[[value - low], [high - value]], fmt="o", color=colour, capsize=2)
        plot.record(axes, effect.variant, x=[value], low=[low], high=[high])
        costs_differ = not by_compute and abs(effect.compute_ratio - 1) > 0.05
        names.append(plain(effect.variant) + f" ({effect.compute_ratio:.2g}× compute)" * costs_differ)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    return plot


def axes_of(sweep: StudyTable) -> Plot | None:
    """Loss against each numeric axis, with the others as in the baseline."""
    means, slices = sweep.means, {}
    for name in sweep.axes:
        others = [other for other in sweep.axes if other != name]
        own = means[(means[others] == sweep.runs[others].iloc[0]).all(axis=1)]
        own = own.assign(x=pd.to_numeric(own[name], errors="coerce")).dropna(subset="x")
        if own["x"].nunique() > 1:
            family = own["variant"].str.split(", ").map(lambda parts: parts[0] * ("=" not in parts[0]))
            own = own[family == family.iloc[0]]  # named variants are crossed with the axes; keep the first
            slices[name] = own.sort_values("loss").drop_duplicates(["scale", "x"]).sort_values("x")
    if not slices:
        return None
    scales = Scales(loss_is_nats=sweep.loss_is_nats)
    caption = "Loss against each axis, with a line for each scale (at a budget, its best size) and a cross at its best."
    plot = Plot("axes", caption + " Bars are standard errors over seeds." * bool(means["seeds"].max() > 1), len(slices))
    for name, own in slices.items():
        axes = plot.panel(plain(name), scales.label("loss"), log_x=own["x"].min() > 0 and varies(own["x"], 3))
        if own["x"].nunique() <= 8:
            axes.set_xticks(
                ticks := own["x"].unique(),
                [f"{tick:g}" if tick < 1e5 else format_count(tick) for tick in ticks],
                minor=False,
            )
            axes.minorticks_off()
        compute = own.groupby("scale")["flops"].median()
        colour_of = plot.colour_bar(axes, compute, scales.label("flops")) if len(compute) > 1 else None
        for scale, line in own.groupby("scale"):
            loss, error = line["loss"], line["loss"] * line["spread"] / np.sqrt(line["seeds"])
            series = f"{number(compute[scale], 2)} FLOPs"
            colour = colour_of(compute[scale]) if colour_of else series_style(1)["color"]
            plot.bars(axes, series, line["x"], (loss, loss - error, loss + error), color=colour, marker="o")
        best = own.loc[own.groupby("scale")["loss"].idxmin()]
        plot.points(axes, "best", best["x"], best["loss"], color=MARK_COLOUR, marker="X", s=40)
    return plot


def repeats(sweep: StudyTable) -> Plot | None:
    runs = sweep.repeats()
    if runs.empty:
        return None
    size = format_count(runs["params"].iloc[0])
    plot = Plot("repeats", f"Loss with {size} parameters, on fresh tokens and on a limited set of them, repeated.")
    axes = plot.panel("Tokens, repeats included", Scales(loss_is_nats=sweep.loss_is_nats).label("loss"))
    lines = {"Fresh": runs[runs["pool"].isna()]}
    lines |= {f"{format_count(pool)} unique": line for pool, line in runs.groupby("pool")}
    styles = {name: series_style(index) for index, (name, line) in enumerate(lines.items()) if len(line)}
    for name in styles:
        plot.line(axes, name, lines[name]["tokens"], lines[name]["loss"], **styles[name])
    plot.legend(styles)
    return plot


def tuning(sweep: StudyTable) -> Plot | None:
    runs = sweep.means
    if runs.empty:
        return None
    grids = dict(iter(runs.groupby(["params", clusters(runs["tokens"], 1.1)])))
    tuned = [name for name in sweep.axes if is_numeric_dtype(runs[name])]
    # The recipe's learning rate depends on the batch size, so where both are tuned only their factors lie on a grid.
    settings = (
        tuned if len(tuned) > 1 else [_TUNED_COLUMNS.get(name, name) for name in tuned] or list(_TUNED_COLUMNS.values())
    )
    settings = [setting for setting in settings if any(grid[setting].nunique() > 1 for grid in grids.values())]
    if not settings:
        return None
    caption = "Loss for each size and length, at the best of the other settings. A cross marks the best run."
    plot, scales = (
        Plot("tuning", caption, len(settings), wide=len(settings) > 1),
        Scales(loss_is_nats=sweep.loss_is_nats),
    )
    panels = [
        plot.panel(scales.label(setting.removeprefix("train.")), scales.label("loss"), log_x=runs[setting].min() > 0)
        for setting in settings
    ]
    colour_of = plot.colour_bar(panels[-1], runs["params"], "Parameters") if len(grids) > MAX_NAMED else None
    styles = {
        f"{format_count(params)} on {format_count(tokens)} tokens": {"color": colour_of(params)}
        if colour_of
        else series_style(index)
        for index, (params, tokens) in enumerate(grids)
    }
    best = runs.loc[[grid["loss"].idxmin() for grid in grids.values()]]
    for axes, setting in zip(panels, settings, strict=True):
        for name, grid in zip(styles, grids.values(), strict=False):
            loss = grid.groupby(setting)["loss"].min()
            plot.line(axes, name, loss.index, loss, **styles[name])
        plot.points(axes, "best", best[setting], best["loss"], color=MARK_COLOUR, marker="X", s=50)
        # A run that diverged must not flatten the rest.
        axes.set_ylim(top=min(axes.get_ylim()[1], 1.2 * best["loss"].max()))
    if not colour_of:
        plot.legend(styles)
    return plot
