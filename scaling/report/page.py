"""report.html, fits.json and the figures, for a study or for any table."""

import base64
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import jinja2
import pandas as pd

from scaling import storage
from scaling.errors import InputError
from scaling.laws import Allocation, Fit, fit, summary
from scaling.laws.digits import number
from scaling.laws.runs import Reading, read_runs
from scaling.laws.selection import is_isoflop_sweep
from scaling.report import figures
from scaling.report.plot import Plot, style
from scaling.units import format_count

FITS_VERSION = 1
_NEXT_STEPS = (10, 100, 1000)  # budgets to recommend a run for, in multiples of the largest run
_MAX_ROWS_SHOWN = 2000
_COUNTS = ("params", "params_nonembed", "params_with_head", "tokens", "unique_tokens", "batch_tokens")
_NOT_SHOWN = ("params_with_head", "flops_6nd", "unique_tokens")  # they stay in results.csv


@dataclass
class Findings:
    """What a page says."""

    law: Fit | None = None
    minima: Fit | None = None  # the IsoFLOP fit
    refusals: dict[str, str] = field(default_factory=dict)  # by the key in fits.json that is null for that reason
    recommended: list[Allocation] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)  # further keys of fits.json

    def attempt(self, key: str, runs: pd.DataFrame, law: str | None) -> Fit | None:
        try:
            return fit(runs, law)
        except InputError as error:
            self.refusals[key] = str(error)
            return None

    def recommend(self) -> None:
        if self.law and self.law.can_plan:
            largest = self.law.points["flops"].max()
            try:
                for step in _NEXT_STEPS:
                    self.recommended.append(self.law.for_budget(float(f"{step * largest:.2g}")))
            except InputError as error:
                self.refusals["recommended"] = str(error)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FITS_VERSION,
            "law": self.law.to_dict() if self.law else None,
            "isoflop": self.minima.to_dict() | {"minima": self.minima.points.to_dict("records")}
            if self.minima
            else None,
            "recommended": [asdict(run) for run in self.recommended],
            "refusals": self.refusals,
            **self.extra,
        }

    def to_text(self) -> str:
        parts = [summary.describe_fit(self.law)] if self.law else []
        if self.law and self.recommended:
            parts.append(summary.describe_allocation(self.law, self.recommended[0]))
        if self.minima:
            parts.append(summary.describe_minima(self.minima))
        return "\n\n".join(parts + [text[0].upper() + text[1:] for text in self.refusals.values()])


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
) -> str:
    """Writes a study's report from its results table, and returns the answer in a few lines."""
    findings = Findings()
    findings.law = findings.attempt("law", runs, None)
    if "budget" in runs and runs["budget"].notna().any():
        findings.minima = findings.attempt("isoflop", runs, "isoflop")
    findings.recommend()
    scales = figures.Scales()
    with style():
        plots = [figures.curves(runs, curves, scales)]
        with contextlib.suppress(InputError):  # the refusal of the law already names the fault
            usable = read_runs(runs, Reading(), ("params", "tokens", "loss")).frame
            plots += figures.of_runs(usable, findings.law, findings.minima, scales)
        write_page(out, title, findings, plots, runs, provenance)
    return findings.to_text()


def write_fit(
    out: storage.PathLike,
    fitted: Fit,
    *,
    title: str = "Scaling law",
    recommended: Sequence[Allocation] = (),
    perplexity: bool = False,
    provenance: Mapping[str, str] | None = None,
) -> None:
    """Writes the report and figures of one fit. With `perplexity`, the figures show that in place of loss."""
    if perplexity and not fitted.table.loss_is_nats:
        raise InputError("a loss in bits a byte has no perplexity")
    findings = Findings(fitted, recommended=list(recommended))
    if fitted.can_plan and is_isoflop_sweep(fitted.points):
        findings.minima = findings.attempt("isoflop", fitted.table.frame, "isoflop")
        findings.refusals.clear()  # nobody asked for it
    if not recommended:
        findings.recommend()
    scales = figures.Scales(fitted.table.count, fitted.table.loss_is_nats, perplexity)
    runs = fitted.table.frame
    with style():
        plots = figures.of_runs(runs, fitted, findings.minima, scales)
        write_page(storage.absolute(out), title, findings, plots, runs, provenance or {})


def _cell(column: str, value: Any) -> str:
    if pd.isna(value):
        return ""
    if not isinstance(value, int | float) or column in ("run", "seed"):
        return str(value)
    if column in ("flops", "budget"):
        return number(value, 3)
    if column.startswith(("loss", "bits_per_byte")):
        return f"{value:.4f}"
    return format_count(value) if column in _COUNTS else f"{value:,.0f}" if value >= 1000 else number(value)


def write_page(
    out: str,
    title: str,
    findings: Findings,
    plots: Iterable[Plot | None],
    runs: pd.DataFrame,
    provenance: Mapping[str, str],
) -> None:
    folder = storage.join(out, "figures")
    drawn = {plot.name: plot for plot in plots if plot}
    shown = []
    for name in figures.NAMES:
        if name in drawn:
            shown.append((drawn[name], base64.b64encode(drawn[name].save(folder)).decode()))
        else:
            # An earlier report's figure must not pass for one of this report.
            for suffix in ("pdf", "svg", "png", "csv"):
                storage.remove(storage.join(folder, f"{name}.{suffix}"))
    header = sorted((name for name in runs if name not in _NOT_SHOWN and runs[name].notna().any()), key="run".__ne__)
    records = runs[header].head(_MAX_ROWS_SHOWN).to_dict("records")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("scaling.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = templates.get_template("report.html.j2").render(
        title=title,
        findings=findings,
        figures=shown,
        header=header,
        rows=[[_cell(name, record[name]) for name in header] for record in records],
        run_count=len(runs),
        provenance=provenance,
        say=summary,
    )
    storage.write_json(storage.join(out, "fits.json"), findings.to_dict())
    storage.write_bytes(storage.join(out, "report.html"), page.encode())
