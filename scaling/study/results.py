"""Gathers a study's records into results.csv, tasks.csv and the report."""

from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from scaling.evaluate.caveats import describe_caveats, happened
from scaling.io import storage, tables
from scaling.io.outputs import Outputs
from scaling.io.settings import digest_of
from scaling.report import write_report
from scaling.runs.comparability import comparability_warnings, some
from scaling.runs.provenance import PLUGIN, describe_software
from scaling.runs.records import Record
from scaling.runs.table import run_table, stores_of, tokenizer_table
from scaling.study.folder import Plan, StudyFolder
from scaling.study.hyperparameters import fit_rules
from scaling.study.plan import RULES
from scaling.study.score_table import all_scores, record_old_table, write_table


def _distinct(values: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(values))


def _provenance(plan: Plan, started: Sequence[Record], results: Sequence[Record]) -> dict[str, str]:
    of_package = ({name: x for name, x in found["code"].items() if name.startswith("scaling/")} for found in started)
    facts = {
        "Corpus": _distinct(source.label for run in plan.runs for source in run.spec.data.sources),
        "Digest of the tokens": _distinct(found["tokens"][:16] for found in started),
        "Digest of the training code": _distinct(digest_of(code)[:16] for code in of_package),
        "Plug-ins": _distinct(
            f"{name.removeprefix(PLUGIN)} ({digest[:8]})"
            for found in started
            for name, digest in found["code"].items()
            if name.startswith(PLUGIN)
        ),
        "Hardware": _distinct(f"{result['hardware']}, {result['precision']}" for result in results),
        "Software": _distinct(describe_software(result["software"]) for result in results),
    }
    return {name: text for name, text in facts.items() if text}


def _warnings(folder: StudyFolder, plan: Plan, runs: pd.DataFrame) -> Iterator[str]:
    """What changes the meaning of the numbers below it."""
    yield from comparability_warnings(folder, plan.runs, stores_of(folder, plan.runs))
    if stale := list(runs["run"][runs["status"] == "stale"].unique()):
        yield f"Left out, as trained on earlier tokens: {some(stale)}. `--stale redo` trains them again."
    named = plan.ids
    if others := [
        name for name in storage.names_in(folder.file("runs")) if name not in named and folder.run(name).has_ended()
    ]:
        yield f"The folder also holds finished runs that this study does not name, which are left out: {some(others)}."


def report(folder: StudyFolder) -> tuple[pd.DataFrame, pd.DataFrame, str]:
    """Writes the tables, fits.json, the figures and report.html. Gives the runs, the scores and the answer in words."""
    plan = folder.read()
    runs = run_table(folder, plan.runs)
    record_old_table(folder)
    scores = all_scores(folder, plan, runs)
    tasks = write_table(folder, scores)
    files, rules = {"results.csv": tables.csv_bytes(runs)}, None
    tokenizers = tokenizer_table(folder, plan.runs) if plan.runs else None
    if plan.tuned:
        rules, content = fit_rules(runs, plan.tuned)
        files |= {RULES: content.encode()} if content else {}
    Outputs(folder.path, [*files, RULES]).write(files, remove=[RULES] if plan.tuned else [])
    curves = {
        run.id: pd.DataFrame(metrics, columns=["step", "tokens", "loss"])
        for run in plan.runs
        if (metrics := folder.run(run.id).metrics())
    }
    started = [found for run in plan.runs if (found := folder.run(run.id).description())]
    results = {run.id: result for run in plan.runs if (result := folder.run(run.id).result())}
    scored = set(tasks.get("model", ()))
    positions = {
        run.id: results[run.id]["validation"][run.spec.data.main_validation]["loss_by_position"]
        for run in plan.runs
        if run.id in scored and "validation" in results.get(run.id, ())
    }
    units = {unit.title: result for unit in plan.units if (result := folder.unit(unit.id).result())}
    missing = [f"No score for {title}: {result['reason']}." for title, result in units.items() if "reason" in result]
    summary = write_report(
        folder.path,
        title=plan.title,
        runs=runs,
        curves=curves,
        provenance=_provenance(plan, started, [*results.values(), *units.values()]),
        tasks=tasks if len(tasks) else None,
        positions=positions,
        tokenizers=tokenizers,
        rules=rules,
        law=(plan.law["name"], plan.law["columns"]) if plan.law else None,
        warnings=[
            *_warnings(folder, plan, runs),
            *missing,
            *describe_caveats(scores[~happened(scores)] if len(scores) else scores),
        ],
    )
    return runs, tasks, summary
