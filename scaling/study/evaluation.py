"""Tasks on one model, on every kept step of a run, or on every finished run of a study."""

import logging
import os
from collections.abc import Sequence
from typing import Any, Literal

import pandas as pd

from scaling import hosts, storage, tables
from scaling.backend import use_compilation_cache
from scaling.errors import InputError
from scaling.evaluate import Evaluation, Protocol, Result, load_task
from scaling.inference import LanguageModel, open_model
from scaling.inference.language_model import MeshLike
from scaling.inference.stored import kept_steps
from scaling.records import RunFolder
from scaling.settings import validate
from scaling.storage import PathLike
from scaling.study.folder import StudyFolder
from scaling.study.plan import distinct
from scaling.study.table import run_table, save_evaluated, score_rows, task_table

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


def _write_scores(out: str, results: Sequence[Result], of_study: bool) -> None:
    """A study's table keeps its other scores."""
    table = score_table(results)
    if of_study and storage.exists(storage.join(out, "study.json")):
        folder = StudyFolder(out)
        for result in results:
            save_evaluated(folder, result)
        plan = folder.read()
        table = task_table(folder, plan, run_table(folder, plan.runs))
    tables.write_csv(storage.join(out, "tasks.csv"), table)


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

    The items are saved under `out`, with the scores in tasks.csv. `out` defaults to a study's own folder; for other
    models the items go to the user's cache, so that a run's folder is never written to.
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
        models = [model]
    else:
        paths = [os.fspath(model)]
        if storage.exists(storage.join(model, "study.json")):
            study = StudyFolder(storage.absolute(model))
            paths, out = hosts.from_leader(lambda: _finished_runs(study)), out or model
        models = [
            LanguageModel(open_model(path, at), dtype or "float32", mesh) for path in paths for at in _steps(path, step)
        ]
    saved = storage.join(storage.absolute(out) if out else storage.cache_folder(), "evaluations")
    results = []
    while models:
        current = models.pop(0)  # so that one model's weights are freed before the next one's are read
        results += [result for evaluation in evaluations for result in evaluation.run(current, saved)]
    if out:
        of_study = not isinstance(model, LanguageModel) and storage.absolute(out) == storage.absolute(model)
        hosts.from_leader(lambda: _write_scores(storage.absolute(out), results, of_study))
    return results
