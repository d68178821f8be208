"""What a report says: the fits and comparisons that suit a study's runs, as JSON and in words."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.io.numbers import format_count, number
from scaling.laws import Ablation, Allocation, Fit, TypedTable, compare, fit, summary
from scaling.laws.forms import find_law
from scaling.laws.selection import FRESH_EPOCHS
from scaling.laws.support import Unsupported
from scaling.report.scores import Scores
from scaling.report.study_table import StudyTable, varies

FITS_VERSION = 1
_NEXT_STEPS = (10, 100, 1000)  # budgets to recommend a run for, in multiples of the largest run


@dataclass
class Findings:
    law: Fit | None = None  # with variants, the baseline's
    minima: Fit | None = None  # the IsoFLOP fit
    custom_law: Fit | None = None  # the law that the study names, fitted to all its runs
    refusals: dict[str, str] = field(default_factory=dict)  # why each key of fits.json is null
    recommended: list[Allocation] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)  # further keys of fits.json
    ablation: Ablation | None = None
    repeated: Fit | None = None  # the law of repeated data
    scores: Scores | None = None
    rules: str | None = None
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def attempt(self, key: str) -> Iterator[None]:
        """A part of the report that the runs cannot support becomes a refusal, and the rest is still written."""
        try:
            yield
        except InputError as error:
            self.refusals[key] = str(error)

    def recommend(self) -> None:
        if self.law and self.law.can_plan:
            largest = self.law.points["flops"].max()
            with self.attempt("recommended"):
                for step in _NEXT_STEPS:
                    self.recommended.append(self.law.for_budget(float(f"{step * largest:.2g}")))

    def fit_custom_law(self, runs: pd.DataFrame, name: str, columns: Mapping[str, str]) -> None:
        with self.attempt("custom_law"):
            # A built-in law would refuse to pool variants.
            pooled = runs if find_law(name).is_generic else runs.drop(columns="variant", errors="ignore")
            self.custom_law = fit(TypedTable.of(pooled), name, columns=columns)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FITS_VERSION,
            "law": self.law.to_dict() if self.law else None,
            "custom_law": self.custom_law.to_dict() if self.custom_law else None,
            "isoflop": self.minima.to_dict() | {"minima": self.minima.points.to_dict("records")}
            if self.minima
            else None,
            "recommended": [asdict(run) for run in self.recommended],
            "ablation": self.ablation.to_dict() if self.ablation else None,
            "repeated": self.repeated.to_dict() if self.repeated else None,
            "rules": self.rules,
            "refusals": self.refusals,
            "warnings": self.warnings,
            **self.extra,
        }

    def to_text(self) -> str:
        law = self.law
        parts = [
            "\n".join(self.warnings),
            self.rules and self.rules.strip(),
            self.custom_law and summary.describe_fit(self.custom_law),
            self.ablation and summary.describe_ablation(self.ablation),
            "\n".join(self.remarks),
            law and summary.describe_fit(law),
            law and self.recommended and summary.describe_allocation(law, self.recommended[0]),
            self.minima and summary.describe_minima(self.minima),
            self.repeated and summary.describe_fit(self.repeated),
            self.scores and "\n".join(self.scores.describe()),
            *(text[0].upper() + text[1:] for text in self.refusals.values()),
        ]
        return "\n\n".join(str(part) for part in parts if part)


def _fit_laws(findings: Findings, study: StudyTable) -> None:
    """The most general law that the study's plan allows."""
    runs, table = study.runs, study.table
    sized, lengthened = varies(runs["params"]), varies(runs["tokens"])
    with findings.attempt("law"):
        if not (sized or lengthened):
            raise InputError("no law is fitted, since all the runs have the same parameters and tokens.")
        try:
            findings.law = fit(table, None if sized and lengthened else "kaplan-n" if sized else "kaplan-d")
        except Unsupported as error:
            if sized and lengthened and varies(runs["flops"], 3):
                with contextlib.suppress(InputError):  # a ladder gives loss by compute, though not how to spend it
                    findings.law = fit(table, "compute")
            if findings.law is None:
                raise
            findings.refusals["recommended"] = f"no run is recommended, which needs a law in N and D: {error.reason}"
    if "budget" in runs and (runs.groupby("budget")["params"].nunique() > 1).any():
        with findings.attempt("isoflop"):
            findings.minima = fit(table, "isoflop")
    if sized and "unique_tokens" in runs and (runs["tokens"] > FRESH_EPOCHS * runs["unique_tokens"]).any():
        with findings.attempt("repeated"):
            findings.repeated = fit(table, "repeated")
    findings.recommend()


def _describe_repeats(sweep: StudyTable) -> list[str]:
    runs = sweep.repeats()
    if runs.empty:
        return []
    lines = [f"Repeated data, with {format_count(runs['params'].iloc[0])} parameters:"]
    fresh = runs[runs["pool"].isna()].set_index("tokens")["loss"]
    for pool, group in runs.groupby("pool"):
        best = group.loc[group["loss"].idxmin()]
        line = f"  {format_count(pool)} unique tokens reach {best['loss']:.4f} in {best['tokens'] / pool:.3g} epochs"
        if best["tokens"] in fresh:
            line += f", {best['loss'] / fresh[best['tokens']] - 1:+.1%} against as many fresh tokens"
        lines.append(line + ("; more epochs do worse." if best["tokens"] < group["tokens"].max() else "."))
    return ["\n".join(lines)]


def _describe_forecasts(runs: pd.DataFrame) -> list[str]:
    checked = runs.dropna(subset=["forecast", "loss"]) if "forecast" in runs else runs[:0]
    return [
        f"Forecast made before the run of {number(run['flops'], 3)} FLOPs: {run['forecast']:.4f} "
        f"(90%: {run['forecast_low']:.4f} to {run['forecast_high']:.4f}). It ended at {run['loss']:.4f}, "
        f"{'inside' if run['forecast_low'] <= run['loss'] <= run['forecast_high'] else 'OUTSIDE'} the interval: "
        f"the forecast was off by {run['forecast'] / run['loss'] - 1:+.2%}. The law below includes this run."
        for run in checked.to_dict("records")
    ]


def of_sweep(sweep: StudyTable) -> Findings:
    findings = Findings()
    if len(sweep.variants) > 1:
        with findings.attempt("ablation"):
            findings.ablation = compare(sweep.table)
    _fit_laws(findings, sweep.baseline)
    if len(sweep.variants) > 1 and findings.law:
        findings.remarks.append(f"The law {findings.law.law} is fitted only to the runs of {sweep.variants[0]!r}.")
    spread = sweep.means["spread"].dropna()
    findings.extra["seed_noise"] = noise = float(np.sqrt((spread**2).mean())) if len(spread) else None
    if noise is not None:
        text = f"From seed to seed, a run's loss has a standard deviation of {noise:.2%}"
        lone = len(sweep.means) == 1
        findings.remarks.insert(0, text + (f", about a mean of {sweep.means['loss'].iloc[0]:.4f}." if lone else "."))
    elif len(sweep.means) == 1:
        findings.remarks.append(f"The run ended at a held-out loss of {sweep.means['loss'].iloc[0]:.4f}.")
    findings.remarks[:0] = _describe_forecasts(sweep.runs) + _describe_repeats(sweep.baseline)
    return findings
