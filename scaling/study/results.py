"""Gathers a study's records into results.csv, tasks.csv and the report."""

from collections.abc import Iterable, Sequence

import pandas as pd

from scaling import storage, tables
from scaling.provenance import describe_software
from scaling.records import Record
from scaling.report import write_report
from scaling.settings import digest_of
from scaling.study.folder import Plan, StudyFolder
from scaling.study.plan import RULES
from scaling.study.table import run_table, task_table, tokenizer_table
from scaling.study.tuning import fit_rules


def _distinct(values: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(values))


def _provenance(folder: StudyFolder, plan: Plan, results: Sequence[Record]) -> dict[str, str]:
    started = [found for run in plan.runs if (found := folder.run(run.id).description())]
    facts = {
        "Corpus": _distinct(source.label for run in plan.runs for source in run.spec.data.sources),
        "Digest of the tokens": _distinct(found["tokens"][:16] for found in started),
        "Digest of the training code": _distinct(digest_of(found["code"])[:16] for found in started),
        "Hardware": _distinct(f"{result['hardware']}, {result['precision']}" for result in results),
        "Software": _distinct(describe_software(result["software"]) for result in results),
    }
    return {name: text for name, text in facts.items() if text}


def report(folder: StudyFolder) -> tuple[pd.DataFrame, pd.DataFrame, str]:
    """Writes the tables, fits.json, the figures and report.html. Gives the runs, the scores and the answer in words."""
    plan = folder.read()
    runs = run_table(folder, plan.runs)
    tasks = task_table(folder, plan, runs)
    tables.write_csv(folder.file("results.csv"), runs)
    if len(tasks):
        tables.write_csv(folder.file("tasks.csv"), tasks)
    elif storage.exists(folder.file("scores")):  # without records behind it, a table is the only copy of its scores
        storage.remove(folder.file("tasks.csv"))
    rules = None
    if plan.tuned:
        rules, content = fit_rules(runs, plan.tuned)
        storage.write_bytes(folder.file(RULES), content.encode()) if content else storage.remove(folder.file(RULES))
    curves = {
        run.id: pd.DataFrame(metrics, columns=["step", "tokens", "loss"])
        for run in plan.runs
        if (metrics := folder.run(run.id).metrics())
    }
    results = {run.id: result for run in plan.runs if (result := folder.run(run.id).result())}
    scored = set(tasks.get("model", ()))
    positions = {
        run.id: results[run.id]["validation"][run.spec.data.main_validation]["loss_by_position"]
        for run in plan.runs
        if run.id in scored and "validation" in results.get(run.id, ())
    }
    units = {unit.title: result for unit in plan.units if (result := folder.unit(unit.id).result())}
    summary = write_report(
        folder.path,
        title=plan.title,
        runs=runs,
        curves=curves,
        provenance=_provenance(folder, plan, [*results.values(), *units.values()]),
        tasks=tasks if len(tasks) else None,
        positions=positions,
        tokenizers=tokenizer_table(folder, plan.runs) if plan.runs else None,
        rules=rules,
    )
    missing = [f"No score for {title}: {result['reason']}." for title, result in units.items() if "reason" in result]
    return runs, tasks, "\n".join([summary, *missing])
