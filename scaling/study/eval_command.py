"""Tasks on one model, on every kept step of a run, or on every finished run of a study."""

import functools
import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any, Literal

import pandas as pd

from scaling.devices import hosts
from scaling.devices.backend import use_compilation_cache
from scaling.errors import InputError
from scaling.evaluate import Evaluation, Protocol, Result, load_task
from scaling.evaluate.caveats import describe_caveats
from scaling.hub.loading import open_model
from scaling.hub.trained import kept_steps
from scaling.inference import LanguageModel
from scaling.inference.language_model import MeshLike
from scaling.io import storage
from scaling.io.settings import validate
from scaling.io.storage import PathLike
from scaling.runs.planned import distinct
from scaling.runs.records import RunFolder
from scaling.runs.table import run_table
from scaling.study.folder import Plan, StudyFolder
from scaling.study.score_table import (
    all_scores,
    record_old_table,
    save_evaluated,
    score_rows,
    table_outputs,
    write_table,
)

log = logging.getLogger(__name__)
Step = int | Literal["all"] | None


def _finished_runs(study: StudyFolder) -> list[str]:
    runs = [study.run(run.id) for run in distinct(study.read().runs)]
    done = [run.path for run in runs if (run.result() or {}).get("status") == "done"]
    if not done:
        raise InputError(f"the study in {study.path} has no finished run yet")
    if len(done) < len(runs):
        log.warning(
            "%d of the study's %d runs are unfinished or diverged, and left out.", len(runs) - len(done), len(runs)
        )
    return done


def _steps(path: str, step: Step) -> Sequence[int | None]:
    if step != "all":
        return [step]
    run = RunFolder(storage.absolute(path))
    run.spec()  # refuses what is not a run
    return list(kept_steps(run))


def score_table(results: Sequence[Result]) -> pd.DataFrame:
    return pd.DataFrame([row for result in results for row in score_rows(result)])


def _check_out(folder: StudyFolder) -> None:
    table_outputs(folder)
    if folder.is_study():
        folder.read()


def _write_scores(folder: StudyFolder, results: Sequence[Result], weights: str, path: str | None) -> None:
    record_old_table(folder)
    for result in results:
        save_evaluated(folder, result, weights, bool(path) and storage.is_inside(path or "", folder.file("runs")))


def _write_table(folder: StudyFolder) -> None:
    plan = folder.read() if folder.is_study() else Plan("", [])
    write_table(folder, all_scores(folder, plan, run_table(folder, plan.runs)))


def evaluate(
    model: PathLike | LanguageModel,
    tasks: PathLike | Sequence[PathLike],
    *,
    data: PathLike | None = None,
    out: PathLike | None = None,
    step: Step = None,
    dtype: str | None = None,
    mesh: MeshLike = None,
    **protocol: Any,
) -> list[Result]:
    """`model` is a loaded model, anything that `load` opens, or a study's folder. `protocol` is as in `Protocol`.

    The items are saved under `out`, and the scores join those in its tasks.csv. `out` defaults to a study's own
    folder; for other models the items go to the user's cache, and never into a run's folder.
    """
    hosts.connect()
    use_compilation_cache()
    chosen = validate(Protocol, {key: value for key, value in protocol.items() if value is not None}, "eval")
    loaded = [load_task(task) for task in ([tasks] if isinstance(tasks, str | os.PathLike) else tasks)]
    if not loaded or len({task.name for task in loaded}) < len(loaded):
        raise InputError("name one task or more, each once")
    if chosen.stride and not any(task.text for task in loaded):
        raise InputError("a stride goes with a task that scores whole texts, such as `perplexity`")
    if any(chosen.shots) and all(task.text for task in loaded):
        raise InputError(f"the task {loaded[0].name} scores whole texts, and takes no shots")
    place = None if data is None else storage.absolute(data)
    if place and len(loaded) > 1:
        for task in loaded:
            if not {task.name, task.data.folder} & set(storage.names_in(place)):
                raise InputError(
                    f"with several tasks, {place} must hold a folder for each, and has none for {task.name}"
                )
    evaluations = [Evaluation(task, chosen, place) for task in loaded]
    if isinstance(model, LanguageModel):
        if (step, dtype, mesh) != (None, None, None):
            raise InputError("a loaded model has its step, dtype and mesh already; give them to `load`")
        models: list[tuple[str | None, LanguageModel]] = [(None, model)]
    else:
        paths = [os.fspath(model)]
        if (study := StudyFolder(storage.absolute(model))).is_study():
            paths, out = hosts.from_leader(lambda: _finished_runs(study)), out or model
        models = [
            (storage.absolute(path), LanguageModel(open_model(path, at), dtype or "float32", mesh))
            for path in paths
            for at in _steps(path, step)
        ]
    for (_, each), evaluation in itertools.product(models, evaluations):
        evaluation.check(each)
    folder = StudyFolder(storage.absolute(out)) if out else None
    if folder:
        hosts.from_leader(lambda: _check_out(folder))
    saved = storage.join(folder.path if folder else storage.cache_folder(), "evaluations")
    results = []
    while models:
        path, current = models.pop(0)  # so that one model's weights are freed before the next one's are read
        found = [result for evaluation in evaluations for result in evaluation.run(current, saved)]
        if folder:
            hosts.from_leader(functools.partial(_write_scores, folder, found, current.stored.digest, path))
        results += found
    if folder:
        hosts.from_leader(lambda: _write_table(folder))
    for caveat in describe_caveats(score_table(results)):
        log.warning("%s", caveat)
    return results
