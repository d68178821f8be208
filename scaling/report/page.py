"""report.html, fits.json and the figures, for a study or for any table."""

import base64
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2
import pandas as pd

from scaling.errors import InputError
from scaling.io import storage
from scaling.io.numbers import format_count, number
from scaling.io.outputs import Outputs
from scaling.io.settings import digest_of
from scaling.io.tables import csv_bytes
from scaling.laws import Ablation, Allocation, Fit, TypedTable, fit, summary
from scaling.laws.reading import Reading, read_runs
from scaling.laws.selection import is_isoflop_sweep
from scaling.report import figures, score_figures, sweep_figures
from scaling.report.findings import FITS_VERSION, Findings, of_sweep
from scaling.report.plot import Plot, style
from scaling.report.scores import Scores, read_scores
from scaling.report.study_table import StudyTable
from scaling.runs.pretrained import StudyRuns
from scaling.runs.provenance import describe_software, software

FIGURES = (  # in the page's order
    *("custom_law", "predicted", "tuning", "multipliers", "effects", "axes", "repeats"),
    *("curves", "isoflop", "perplexity", "frontier", "kaplan", "contours", "law", "grid", "residuals"),
    *("scores", "gap", "shots", "companions", "positions", "tasks"),
)
_PAGES = ("fits.json", "report.html")
_MAX_ROWS_SHOWN = 2000
_COUNTS = ("params", "params_nonembed", "params_with_head", "tokens", "unique_tokens", "batch_tokens", "trained_tokens")
_NOT_SHOWN = ("params_with_head", "flops_6nd", "trunk")  # they stay in results.csv


@style()
def write_report(
    out: str,
    *,
    title: str,
    runs: pd.DataFrame,
    curves: Mapping[str, pd.DataFrame],
    provenance: Mapping[str, str],
    tasks: pd.DataFrame | None = None,
    positions: Mapping[str, Sequence[float | None]] | None = None,
    tokenizers: pd.DataFrame | None = None,
    rules: str | None = None,
    warnings: Sequence[str] = (),
    law: tuple[str, Mapping[str, str]] | None = None,
) -> str:
    """Writes a study's report from its results table, and returns the answer in a few lines.

    `tasks` is tasks.csv, and `positions` each model's loss along the context. `rules` is the answer of a tuning study,
    whose runs are mistuned on purpose, and so get no law. `warnings` come first. `law` is the name of a law to fit
    to all the runs as well, and the columns of its arguments.
    """
    sweep = StudyTable(runs)
    findings = of_sweep(sweep) if len(runs) and rules is None else Findings(rules=rules)
    findings.warnings = list(warnings)
    sizes = dict(zip(runs["run"], runs["params"], strict=True)) if len(runs) else {}
    if tasks is not None and len(tasks):
        findings.scores = _scores_of(sweep, tasks)
        sizes |= findings.scores.models.set_index("model")["params"].to_dict()
    # Losses per token, as in training curves, are comparable only under one tokenizer.
    alike = sweep if sweep.loss_is_nats else sweep.baseline
    others = set(runs["run"]) - set(alike.runs["run"]) if len(runs) else set()
    plots = [score_figures.positions({k: v for k, v in (positions or {}).items() if k not in others}, sizes)]
    plots += score_figures.of_scores(findings.scores) if findings.scores else []
    if len(runs):
        plots += [figures.curves(sweep.baseline.runs, curves, figures.Scales())]
        plots += [sweep_figures.tuning(sweep)] if rules is not None else _of_sweep(sweep, findings)
    if law:
        findings.fit_custom_law(runs, *law)
    if custom := findings.custom_law:
        scales = figures.Scales(custom.table.count, custom.table.loss_is_nats)
        plots += [figures.law(custom, scales, name="custom_law"), figures.predicted(custom, scales)]
    write_page(out, title, findings, plots, runs, provenance, tokenizers)
    return findings.to_text()


def _scores_of(sweep: StudyTable, tasks: pd.DataFrame) -> Scores:
    """The study's runs get their compute and a comparable loss. Only the baseline's lie on the ladder."""
    scores = read_scores(tasks)
    if sweep.runs.empty:
        return scores
    frame = scores.frame
    own = sweep.finished.drop_duplicates("run").set_index("run").reindex(frame["model"]).set_axis(frame.index)
    own = own.where(frame["step"] == frame.groupby("model")["step"].transform("max"))
    frame = frame.assign(
        flops=frame["flops"].fillna(own["flops"]),
        loss=own["loss"].fillna(frame["loss"]) if sweep.loss_is_nats else own["loss"],
        note=own["variant"].where(own["variant"] != sweep.variants[0]).fillna(frame["note"]),
    )
    return Scores(frame, sweep.loss_is_nats, scores.caveats)


def _of_ablation(ablation: Ablation | None) -> list[Plot | None]:
    return [sweep_figures.multipliers(ablation), sweep_figures.effects(ablation)] if ablation else []


def _of_sweep(sweep: StudyTable, findings: Findings) -> list[Plot | None]:
    baseline = sweep.baseline
    plots = [sweep_figures.perplexity(sweep), sweep_figures.axes_of(sweep), sweep_figures.repeats(baseline)]
    with contextlib.suppress(InputError):  # the refusal of the law already names the fault
        usable = read_runs(baseline.table, Reading(), ("params", "tokens", "loss")).frame
        plots += figures.of_runs(usable, findings.law, findings.minima, figures.Scales("total", baseline.loss_is_nats))
    return plots + _of_ablation(findings.ablation)


@style()
def write_task_report(out: storage.PathLike, table: storage.PathLike | pd.DataFrame, title: str = "Task scores") -> str:
    """Writes the report of any table in the form of tasks.csv, and returns the answer in a few lines."""
    scores = read_scores(table)
    findings = Findings(scores=scores)
    write_page(out, title, findings, score_figures.of_scores(scores), pd.DataFrame(), _origin(scores.frame))
    return findings.to_text()


@style()
def write_ablation(out: storage.PathLike, ablation: Ablation, *, title: str = "Ablation") -> None:
    runs = ablation.table.frame
    write_page(out, title, Findings(ablation=ablation), _of_ablation(ablation), runs, _origin(runs))


@style()
def write_fit(
    out: storage.PathLike,
    fitted: Fit,
    *,
    title: str = "Scaling law",
    recommended: Sequence[Allocation] = (),
    perplexity: bool = False,
    provenance: Mapping[str, str] | None = None,
) -> None:
    """Writes the report and figures of one fit. With `perplexity`, the figures show that instead of loss."""
    if perplexity and not fitted.table.loss_is_nats:
        raise InputError("a loss in bits per byte has no perplexity")
    findings = Findings(fitted, recommended=list(recommended))
    if fitted.can_plan and is_isoflop_sweep(fitted.points):
        with contextlib.suppress(InputError):  # nobody asked for it
            findings.minima = fit(TypedTable.of(fitted.table.frame), "isoflop")
    if not recommended:
        findings.recommend()
    scales = figures.Scales(fitted.table.count, fitted.table.loss_is_nats, perplexity)
    runs = fitted.table.frame
    plots = figures.of_runs(runs, fitted, findings.minima, scales)
    write_page(out, title, findings, plots, runs, _origin(runs) | dict(provenance or {}))


def _cell(column: str, value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, bool):
        return "yes" * value
    if not isinstance(value, int | float) or column in ("run", "seed"):
        return str(value)
    if column in ("flops", "budget"):
        return number(value, 3)
    if column.startswith(("loss", "bits_per_byte")):
        return f"{value:.4f}"
    return format_count(value) if column in _COUNTS else f"{value:,.0f}" if value >= 1000 else number(value)


def _rows(table: pd.DataFrame) -> list[list[str]]:
    """A header, then the cells."""
    header = sorted(table.dropna(axis=1, how="all"), key=lambda name: (name != "run", name != "variant"))
    records = table[header].head(_MAX_ROWS_SHOWN).to_dict("records")
    return [header, *([_cell(name, record[name]) for name in header] for record in records)]


def _files_of(names: Iterable[str]) -> set[str]:
    return {f"figures/{name}.{suffix}" for name in names for suffix in ("pdf", "svg", "png", "csv")}


def _unrecorded_files(out: str) -> set[str]:
    """A report of release 0.3.0 or earlier left no record of its files, but its fits.json names them."""
    in_study = {*_PAGES, "tokenizers.csv"} if StudyRuns(out).is_study() else set()
    with contextlib.suppress(InputError):
        earlier = storage.read_versioned(storage.join(out, "fits.json"), FITS_VERSION, ["refusals"])
        return {*_PAGES, *in_study, *_files_of(earlier.get("figures", set(FIGURES) - {"custom_law", "predicted"}))}
    return in_study


def _origin(table: pd.DataFrame) -> dict[str, str]:
    return {"Digest of the table, as read": digest_of(table.to_csv(index=False))[:16]}


def write_page(
    out: storage.PathLike,
    title: str,
    findings: Findings,
    plots: Iterable[Plot | None],
    runs: pd.DataFrame,
    provenance: Mapping[str, str],
    tokenizers: pd.DataFrame | None = None,
) -> None:
    drawn = {plot.name: plot for plot in sorted(filter(None, plots), key=lambda plot: FIGURES.index(plot.name))}
    outputs = Outputs(folder := storage.absolute(out), _unrecorded_files(folder))
    outputs.check([*_PAGES, *sorted(_files_of(drawn))])
    files = {f"figures/{name}.{suffix}": content for name in drawn for suffix, content in drawn[name].render().items()}
    shown = [(plot, base64.b64encode(files[f"figures/{name}.svg"]).decode()) for name, plot in drawn.items()]
    hidden = [*_NOT_SHOWN, *["unique_tokens"] * ("repeats" not in drawn)]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("scaling.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = templates.get_template("report.html.j2").render(
        title=title,
        findings=findings,
        figures=shown,
        runs=_rows(runs.drop(columns=hidden, errors="ignore")),
        run_count=len(runs),
        tokenizers=None if tokenizers is None else _rows(tokenizers),
        most_rows=_MAX_ROWS_SHOWN,
        provenance={**provenance, "Report written by": describe_software(software())},
        say=summary,
    )
    files |= {
        "fits.json": storage.json_bytes(findings.to_dict() | {"figures": list(drawn)}),
        "report.html": page.encode(),
    }
    files |= {} if tokenizers is None else {"tokenizers.csv": csv_bytes(tokenizers)}
    outputs.write(files, remove=sorted(_files_of(FIGURES)))  # an earlier report's figure must not pass for this one's
