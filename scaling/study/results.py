"""Gathers a study's run records into results.csv and the report."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from scaling import tables
from scaling.records import Record
from scaling.report import write_report
from scaling.settings import digest_of
from scaling.study.folder import StudyFolder
from scaling.study.plan import PlannedRun

_FIRST = [
    "run",
    "status",
    "budget",
    "params",
    "params_nonembed",
    "tokens",
    "flops",
    "loss",
    "perplexity",
    "bits_per_byte",
]


def _scores(result: Record, main: str) -> dict[str, Any]:
    sets = result.get("validation", {})
    scores = {"seconds": result.get("seconds"), "reason": result.get("reason")}
    if first := sets.get(main):
        scores |= {
            "loss": first["loss"],
            "perplexity": math.exp(first["loss"]),
            "bits_per_byte": first["bits_per_byte"],
        }
    if len(sets) > 1:
        scores |= {f"{key}_{name}": found[key] for name, found in sets.items() for key in ("loss", "bits_per_byte")}
    return scores


def _distinct(values: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(values))


def _provenance(folder: StudyFolder, runs: Sequence[PlannedRun], results: Sequence[Record]) -> dict[str, str]:
    started = [found for run in runs if (found := folder.run(run.id).description())]
    return {
        "Corpus": _distinct(source.label for run in runs for source in run.spec.data.sources),
        "Digest of the tokens": _distinct(found["tokens"][:16] for found in started),
        "Digest of the training code": _distinct(digest_of(found["code"])[:16] for found in started),
        "Hardware": _distinct(f"{result['hardware']}, {result['precision']}" for result in results),
        "Software": _distinct(", ".join(map(" ".join, result["software"].items())) for result in results),
    }


def report(folder: StudyFolder) -> tuple[pd.DataFrame, str]:
    """Writes results.csv, fits.json, the figures and report.html. Gives the table, and the answer in words."""
    title, runs = folder.read()
    datas = {folder.tokens(run.spec.data): run.spec.data for run in runs}
    sizes = {path: folder.stored_tokens(data) for path, data in datas.items()}
    results = {run.id: folder.run(run.id).result() or {"status": "pending"} for run in runs}
    rows = [
        {"run": run.id, "status": results[run.id]["status"]}
        | run.row(sizes.get(folder.tokens(run.spec.data)))
        | _scores(results[run.id], run.spec.data.main_validation)
        for run in runs
    ]
    table = pd.DataFrame(rows)
    table = table.reindex(columns=_FIRST + [name for name in table if name not in _FIRST]).infer_objects()
    tables.write_csv(folder.file("results.csv"), table)
    curves = {
        run.id: pd.DataFrame(metrics, columns=["step", "tokens", "loss"])
        for run in runs
        if (metrics := folder.run(run.id).metrics())
    }
    finished = [result for result in results.values() if result["status"] != "pending"]
    return table, write_report(
        folder.path, title=title, runs=table, curves=curves, provenance=_provenance(folder, runs, finished)
    )
