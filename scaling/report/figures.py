"""The figures. Each function gives a Plot, or None where the runs have nothing to show on it."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.io.numbers import number
from scaling.laws import Fit, TypedTable, fit, selection
from scaling.laws.allocation import perplexities
from scaling.laws.forecast import FittedLaw
from scaling.laws.reading import SIZES
from scaling.laws.summary import COUNT_NAMES
from scaling.report.plot import FAINT, FLOPS, LAW_COLOUR, MARK_COLOUR, MAX_NAMED, Plot, plain, tick_text
from scaling.report.study_table import varies

_REACH = 100  # the frontier is drawn to this many times the largest run


@dataclass(frozen=True)
class Scales:
    """What the axes are called, and whether they show loss or perplexity."""

    count: str = "total"
    loss_is_nats: bool = True
    perplexity: bool = False

    def label(self, quantity: str) -> str:
        loss = "Perplexity" if self.perplexity else "Loss" if self.loss_is_nats else "Bits per byte"
        names = {"loss": loss, "flops": FLOPS, "params": COUNT_NAMES[self.count].capitalize()}
        return names.get(quantity, plain(quantity.replace("_", " ").capitalize()))

    def show(self, values: Any, quantity: str = "loss") -> np.ndarray:
        values = np.asarray(values, float)
        return perplexities(values) if self.perplexity and quantity == "loss" else values


def curves(runs: pd.DataFrame, histories: Mapping[str, pd.DataFrame], scales: Scales) -> Plot | None:
    sizes = runs.drop_duplicates("run").set_index("run")["params"].sort_values()
    drawn = {run: histories[run].query("tokens > 0 and 0 < loss < inf") for run in sizes.index if run in histories}
    drawn = {run: history for run, history in drawn.items() if len(history)}
    if not drawn:
        return None
    plot = Plot("curves", "Training loss of each run.")
    axes = plot.panel("Tokens", f"Training {scales.label('loss').lower()}")
    colour_of = plot.colour_bar(axes, sizes[list(drawn)], scales.label("params"))
    for run, history in drawn.items():
        colour = colour_of(sizes[run])
        plot.line(axes, run, history["tokens"], scales.show(history["loss"]), color=colour, linewidth=0.8, alpha=0.85)
    # A run that diverged must not flatten the others.
    start = np.quantile([history["loss"].iloc[0] for history in drawn.values()], 0.9, method="lower")
    axes.set_ylim(top=min(axes.get_ylim()[1], float(scales.show(start * 1.2))))
    return plot


def isoflop(runs: pd.DataFrame, scales: Scales, smooth: Any = selection.parabola) -> Plot | None:
    runs = selection.fresh_and_tuned(runs)[0]
    by_budget = {budget: curve for budget, (_, curve) in selection.isoflop_curves(runs).items() if len(curve) >= 3}
    if not by_budget:
        return None
    plot = Plot(
        "isoflop", "Loss by size at each budget. A cross marks a budget's best size, where its runs bracket one."
    )
    axes = plot.panel(scales.label("params"), scales.label("loss"))
    colour_of = plot.colour_bar(axes, list(by_budget), scales.label("flops"))
    minima = selection.isoflop_minima(smooth, runs)[0]
    for budget, curve in by_budget.items():
        name, colour = f"{number(budget, 2)} FLOPs", colour_of(budget)
        plot.points(axes, name, curve["params"], scales.show(curve["loss"]), color=colour)
        if len(minima) and budget in minima["budget"].array:
            loss_at, near = smooth(curve)
            sizes = np.geomspace(near["params"].min(), near["params"].max(), 50)
            plot.line(axes, f"{name}, smoothed", sizes, scales.show(loss_at(np.log(sizes))), color=colour)
        axes.plot(curve["params"], scales.show(curve["loss"]), ":", color=colour, linewidth=0.7)
    if len(minima):
        plot.points(axes, "minima", minima["params"], scales.show(minima["loss"]), color=MARK_COLOUR, marker="X", s=40)
    return plot


def best_runs(fitted: Fit) -> pd.DataFrame:
    """The recommended run at budgets from the smallest run's to far past the largest."""
    rows, flops = [], fitted.points.get("flops")
    for budget in np.geomspace(flops.min(), flops.max() * _REACH, 20) if fitted.can_plan else ():
        with contextlib.suppress(InputError):
            rows.append(vars(fitted.for_budget(budget)))
    return pd.DataFrame(rows)


def frontier(fitted: Fit, best: pd.DataFrame, minima: Fit | None, scales: Scales) -> Plot | None:
    if len(best) < 2:
        return None
    plot = Plot("frontier", "The best run for each budget according to the law, with its 90% interval.", panels=3)
    runs = fitted.points
    for quantity in ("loss", "params", "tokens"):
        axes = plot.panel(scales.label("flops"), scales.label(quantity))
        values = scales.show([best[quantity], *np.array(best[f"{quantity}_range"].tolist()).T], quantity)
        plot.points(axes, "runs", runs["flops"], scales.show(runs[quantity], quantity), color=FAINT, label="Runs")
        plot.band(axes, "best run", best["flops"], values, label="Law")
        if minima:
            x, y = minima.points["flops"], scales.show(minima.points[quantity], quantity)
            plot.points(axes, "IsoFLOP minima", x, y, color=MARK_COLOUR, marker="X", s=35, label="IsoFLOP minima")
    plot.figure.axes[0].legend()
    return plot


def kaplan(runs: pd.DataFrame, scales: Scales) -> Plot | None:
    caption = (
        "Power laws as in Kaplan et al., through the runs that no smaller run beats. The law in tokens holds only if "
        "parameters were no bottleneck, and the law in parameters only if tokens were none."
    )
    laws = {"flops": "kaplan-c", "tokens": "kaplan-d", "params": "kaplan-n"}
    laws = {column: name for column, name in laws.items() if column in runs and varies(runs[column])}
    if not laws:
        return None
    plot = Plot("kaplan", caption, panels=len(laws))
    for column, name in laws.items():
        axes = plot.panel(scales.label(column), scales.label("loss"))
        plot.points(axes, "runs", runs[column], scales.show(runs["loss"]), color=FAINT)
        with contextlib.suppress(InputError):
            law = fit(TypedTable.of(runs), name, samples=200)
            (scale, exponent), letter = law.coefficients.values(), name[-1].upper()
            plot.points(axes, "fitted runs", law.points[column], scales.show(law.points["loss"]), color=LAW_COLOUR)
            x = np.geomspace(law.points[column].min(), law.points[column].max(), 20)
            plot.band(axes, name, x, scales.show(law.model.predict({column: x})))
            axes.set_title(f"L = ({number(scale, 2)} / {letter})^{exponent:.3f}")
    return plot


def contours(fitted: Fit, best: pd.DataFrame, scales: Scales) -> Plot | None:
    if not fitted.can_plan:
        return None
    runs = fitted.points
    plot = Plot(
        "contours", "The law's contours of equal loss, with the runs. The red line is the best run for each budget."
    )
    axes = plot.panel(scales.label("tokens"), scales.label("params"))
    spans = [np.geomspace(runs[name].min() / 2, runs[name].max() * 5, 40) for name in ("tokens", "params")]
    tokens, params = (grid.ravel() for grid in np.meshgrid(*spans))
    at = {"params": params, "tokens": tokens, "unique_tokens": tokens}
    loss = scales.show(fitted.model.problem.predict(fitted.model.points[0], at))
    colour_of = plot.colour_bar(axes, np.append(scales.show(runs["loss"]), loss.min()), scales.label("loss"))
    levels = np.unique([float(f"{level:.3g}") for level in np.quantile(loss, np.linspace(0.03, 0.93, 9))])
    lines = axes.contour(*spans, loss.reshape(40, 40), levels, colors=colour_of(levels), linewidths=0.9)
    axes.clabel(lines, fmt="%.3g", fontsize=7)
    plot.record(axes, "law", x=tokens, y=params, value=loss)
    axes.scatter(runs["tokens"], runs["params"], s=18, linewidths=0, color=colour_of(scales.show(runs["loss"])))
    plot.record(axes, "runs", x=runs["tokens"], y=runs["params"], value=scales.show(runs["loss"]))
    if len(best):
        plot.line(axes, "best run", best["tokens"], best["params"], color=MARK_COLOUR)
    axes.set(xlim=spans[0][[0, -1]], ylim=spans[1][[0, -1]])
    return plot


def law(fitted: Fit, scales: Scales, reach: float = 10, name: str = "law") -> Plot | None:
    """For a law of one or two inputs, other than loss by size and tokens, which the frontier and the contours show."""
    if fitted.can_plan or len(fitted.model.law.inputs) > 2:
        return None
    caption = f"The law {fitted.law} with its 90% interval, and the points that it was fitted to."
    plot = Plot(name, caption, len(fitted.models))
    for model in fitted.models:
        _draw_law(plot, model, scales, reach)
    return plot


def _draw_law(plot: Plot, model: FittedLaw, scales: Scales, reach: float) -> None:
    points, target, inputs = model.problem.runs, model.law.target, model.law.inputs
    *others, column = sorted(inputs, key=lambda name: points[name].nunique()) if model.law.is_generic else inputs
    low, high = points[column].min(), points[column].max()
    axes = plot.panel(scales.label(column), scales.label(target), log_y=points[target].min() > 0, log_x=low > 0)
    if column == "loss":
        low /= 1.1
    elif column in SIZES:
        high *= reach
    x = np.geomspace(low, high, 40) if low > 0 else np.linspace(low, high, 40)
    shown = scales.show(points[column], column), scales.show(points[target], target)
    if not others:
        plot.band(axes, "law", scales.show(x, column), scales.show(model.predict({column: x}), target))
        plot.points(axes, "points", *shown, color=MARK_COLOUR)
        return
    values = points[others[0]].to_numpy()
    colour_of = plot.colour_bar(axes, values, scales.label(others[0]))
    plot.points(axes, "points", *shown, color=colour_of(values))
    for value in np.unique(np.quantile(np.unique(values), np.linspace(0, 1, 2 * MAX_NAMED), method="nearest")):
        line = scales.show(model.predict({column: x, others[0]: np.full_like(x, value)}), target)
        plot.band(axes, f"law at {tick_text(value)}", scales.show(x, column), line, colour_of(value), opacity=0.06)


def predicted(fitted: Fit, scales: Scales) -> Plot:
    model, label = fitted.model, scales.label(fitted.model.law.target).lower()
    observed, values = fitted.points[model.law.target], model.problem.predict(model.points[0], fitted.points)
    observed, values = scales.show([observed, values], model.law.target)
    plot = Plot("predicted", f"The law {fitted.law} against the runs that it was fitted to. A perfect fit is the line.")
    axes = plot.panel(f"Observed {label}", f"Predicted {label}", log_x=model.law.relative, log_y=model.law.relative)
    axes.plot(ends := [observed.min(), observed.max()], ends, color="0.3", linewidth=0.8)
    plot.points(axes, "runs", observed, values, color=LAW_COLOUR)
    return plot


def residuals(fitted: Fit, scales: Scales) -> Plot:
    model, points = fitted.model, fitted.points
    against = {scales.label(name): scales.show(points[name], name) for name in model.law.inputs}
    if fitted.can_plan:
        against = {FLOPS: points["flops"], "Tokens per parameter": points["tokens"] / points["params"]}
    caption = "Residuals, with each point's area showing its weight in the fit. A trend means that the form is wrong."
    plot, unit = Plot("residuals", caption, len(against)), "%" if model.law.relative else "% of s.d."
    for label, x in against.items():
        axes = plot.panel(label, f"{Scales().label(model.law.target)} above the law ({unit})", False, x.min() > 0)
        axes.axhline(0, color="0.3", linewidth=0.8)
        areas = 4 + 22 * model.weights[0] / model.weights[0].max()
        plot.points(
            axes, "residuals", x, 100 * model.as_fraction(-model.errors[0]), color=LAW_COLOUR, s=areas, alpha=0.8
        )
    return plot


def of_runs(runs: pd.DataFrame, fitted: Fit | None, minima: Fit | None, scales: Scales) -> list[Plot | None]:
    """Every figure that a table of runs and its fits allow."""
    plots: list[Plot | None] = []
    smooth = selection.ISOFLOP_SMOOTHERS.get(fitted.law) if fitted else None
    if fitted and fitted.model.law.is_generic:
        plots.append(predicted(fitted, scales))
    elif len(runs) and (fitted is None or fitted.model.law.target == "loss" or smooth):  # each row is a tuned run
        if smooth or selection.is_isoflop_sweep(runs):
            plots.append(isoflop(runs, scales, smooth or selection.parabola))
        plots.append(kaplan(runs, scales))
    if fitted:
        best = best_runs(fitted)
        plots += [frontier(fitted, best, minima, scales), contours(fitted, best, scales)]
        plots += [law(fitted, scales), residuals(fitted, scales)]
        plots += [grid(fitted, scales)] if fitted.models[-1].law.target == "batch" and len(fitted.models) > 1 else []
    return plots


def grid(fitted: Fit, scales: Scales) -> Plot:
    """Step Law's map of loss by learning rate and batch size, for the size and length that has the most runs."""
    runs = fitted.table.frame
    (params, tokens), runs = max(runs.groupby(["params", "tokens"]), key=lambda item: (len(item[1]), item[0]))
    place = f"{tick_text(params)} parameters on {tick_text(tokens)} tokens"
    plot = Plot("grid", f"Loss by learning rate and batch size for {place}. The cross is the law's 90% intervals.")
    axes = plot.panel(scales.label("learning_rate"), scales.label("batch"))
    excess = 100 * (runs["loss"] / runs["loss"].min() - 1)
    colour_of = plot.colour_bar(axes, [0.1, 5], "Loss above the best (%)")
    colours = colour_of(excess.clip(0.1, 5).to_numpy())
    axes.scatter(runs["learning_rate"], runs["batch"], s=130, marker="s", linewidths=0, color=colours)
    plot.record(axes, "runs", x=runs["learning_rate"], y=runs["batch"], value=excess)
    rate, batch = (np.array(model.predict({"params": [params], "tokens": [tokens]})) for model in fitted.models)
    axes.errorbar(rate[0], batch[0], np.abs(batch[1:] - batch[0]), np.abs(rate[1:] - rate[0]), color=MARK_COLOUR)
    plot.points(axes, "law", rate[0], batch[0], color=MARK_COLOUR, s=40)
    return plot
