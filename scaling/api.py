"""The functions behind the commands, for scripts and notebooks."""

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from scaling.errors import InputError
from scaling.io import storage
from scaling.io.storage import PathLike
from scaling.runs.planned import trained_tokens
from scaling.study.definition import load_study
from scaling.study.folder import StudyFolder
from scaling.study.plan import planners, runs_of
from scaling.study.score_plan import plan_units

if TYPE_CHECKING:
    import pandas as pd

    from scaling.cluster.profile import Profile
    from scaling.study.staleness import Stale
    from scaling.study.sweep import Sweep

Changes = Mapping[str, Any] | None  # by dotted key, as in {"train.seed": 1}
_PROFILE = "profile."  # the keys that change a profile start so


@dataclass(frozen=True)
class Results:
    runs: pd.DataFrame  # results.csv
    tasks: pd.DataFrame  # tasks.csv
    summary: str  # the fitted answer, in words
    report: str  # the path of report.html


def _profile(on: PathLike, settings: Changes) -> Profile:
    from scaling.cluster.profile import load_profile

    changes = {
        key[len(_PROFILE) :]: value for key, value in (settings or {}).items() if key.lower().startswith(_PROFILE)
    }
    return load_profile(str(on), changes)


def _of_study(settings: Changes) -> Changes:
    return {key: value for key, value in (settings or {}).items() if not key.lower().startswith(_PROFILE)}


def init(
    study: PathLike = "study.yaml",
    *,
    corpus: PathLike | None = None,
    chip: str | None = None,
    hours: float | None = None,
) -> None:
    """Writes a commented study, sized to forecast a run of `hours` on one `chip`, or else for a laptop."""
    from scaling.study.starter import write_starter

    write_starter(storage.absolute(study), os.fspath(corpus) if corpus else None, chip, hours)


def describe_plan(
    study: PathLike,
    *,
    on: PathLike | None = None,
    out: PathLike | None = None,
    corpus: Sequence[PathLike] = (),
    settings: Changes = None,
) -> dict[str, Any]:
    """The `runs` that `plan` gives, the evaluations and fine-tunes (`units`), and what the study costs."""
    profile = _profile(on, settings) if on else None
    definition, base = load_study(study, corpus, _of_study(settings) if on else settings)
    found = planners(definition, base)
    if out and (folder := StudyFolder(storage.absolute(out))).is_study():
        from scaling.study.corpora import find_corpora

        if any(folder.stored_tokens(planner.data) is None for planner in found):  # the corpus may have moved
            with contextlib.suppress(InputError):
                found = planners(
                    definition, base, {key: each.data for key, each in find_corpora(found, base, folder).items()}
                )
    runs = runs_of(found)
    rows, sizes, trained = [], {}, trained_tokens(runs)
    for run in runs:
        data, key = run.spec.data, run.spec.data.digest()
        if key not in sizes:
            sizes[key] = StudyFolder(storage.absolute(out)).stored_tokens(data) if out else None
        row = run.row(pools := sizes[key] or run.declared_tokens) | {"trained_tokens": trained[run.id]}
        row |= {"repeats_data": pools and run.passes(pools) > 1, "max_epochs": run.max_epochs}
        if profile:
            row |= profile.describe(run.spec, definition.execution)
            row["chip_hours"] *= trained[run.id] / run.spec.tokens
        rows.append({"id": run.id, **row})
    once: Collection[dict[str, Any]] = {row["id"]: row for row in rows}.values()
    return {
        "runs": rows,
        "units": [{"id": unit.id, "title": unit.title} for unit in plan_units(definition, base, runs)],
        "flops": sum(row["flops"] for row in once),
        "trained_flops": sum(row["flops"] * row["trained_tokens"] / row["tokens"] for row in once),
        "bracket_flops": sum(each.bracket * max(1, len(each.study.seeds)) * sum(each.study.budgets) for each in found),
        "confirm_flops": sum(definition.confirm),
        **({"chip_hours": sum(row["chip_hours"] for row in once)} if profile else {}),
    }


def plan(
    study: PathLike,
    *,
    on: PathLike | None = None,
    out: PathLike | None = None,
    corpus: Sequence[PathLike] = (),
    settings: Changes = None,
) -> list[dict[str, Any]]:
    """A row for each run, with its mesh, memory and cost on the profile `on`, if that is given.

    `epochs` is known if the study declares its corpus's size, or `out` holds its tokens.
    """
    return describe_plan(study, on=on, out=out, corpus=corpus, settings=settings)["runs"]


def check(study: PathLike, *, settings: Changes = None) -> list[str]:
    """Tries the study's plug-ins on a small copy of the model, as a sweep does first. Gives the parts that passed."""
    from scaling.train.plugin_checks import check_plugins

    return check_plugins(run.spec for run in runs_of(planners(*load_study(study, (), settings))))


def _sweep(
    study: PathLike,
    out: PathLike,
    corpus: Sequence[PathLike],
    settings: Changes,
    stale: Stale,
    only: Sequence[str] = (),
) -> Sweep:
    from scaling.study.sweep import Sweep

    return Sweep(*load_study(study, corpus, settings), StudyFolder(storage.absolute(out)), stale, only)


def prepare(
    study: PathLike,
    out: PathLike,
    *,
    corpus: Sequence[PathLike] = (),
    settings: Changes = None,
    stale: Stale = "stop",
) -> None:
    """Tokenizes the study's corpus into `out`."""
    _sweep(study, out, corpus, settings, stale).prepare()


def train(
    study: PathLike,
    out: PathLike,
    *,
    runs: Sequence[str] = (),
    corpus: Sequence[PathLike] = (),
    settings: Changes = None,
    stale: Stale = "stop",
) -> None:
    """Does the runs, evaluations and fine-tunes with these ids, or all, after preparing the corpus if need be."""
    from scaling.devices import hosts

    hosts.connect()
    _sweep(study, out, corpus, settings, stale, [runs] if isinstance(runs, str) else runs).train()


def report(out: PathLike, *, to: PathLike | None = None) -> Results:
    """Rebuilds the tables, fits and report of the study in `out`. If that is a table of scores, draws it in `to`."""
    if storage.exists(out) and not storage.is_folder(out):
        import pandas as pd

        from scaling.report import write_task_report

        if to is None:
            raise InputError(f"{out} is a table, so its report needs a folder: give --out")
        if StudyFolder(storage.absolute(to)).is_study():
            raise InputError(f"{to} holds a study, whose report this would replace; choose another folder")
        summary = write_task_report(storage.absolute(to), out)
        return Results(pd.DataFrame(), pd.DataFrame(), summary, storage.join(storage.absolute(to), "report.html"))
    from scaling.study import results

    if to is not None:
        raise InputError("a study's report is written into its own folder, so leave --out out")
    folder = StudyFolder(storage.absolute(out))
    return Results(*results.report(folder), folder.file("report.html"))


def sweep(
    study: PathLike,
    out: PathLike,
    *,
    corpus: Sequence[PathLike] = (),
    settings: Changes = None,
    stale: Stale = "stop",
) -> Results | None:
    """From raw text to the report. In a job of several processes, only the first gets the results."""
    from scaling.devices import hosts

    train(study, out, corpus=corpus, settings=settings, stale=stale)
    return report(out) if hosts.is_leader() else None


def launch(
    study: PathLike,
    out: PathLike,
    *,
    on: PathLike,
    corpus: Sequence[PathLike] = (),
    settings: Changes = None,
    stale: Stale = "stop",
    prepare_jobs: int | None = None,
    dry_run: bool = False,
) -> list[str]:
    """Submits the runs that have neither ended nor a live job. Gives the jobs' names or, in a dry run, their files."""
    from scaling.cluster.launch import Launcher

    launcher = Launcher(_sweep(study, out, corpus, _of_study(settings), stale), _profile(on, settings))
    return launcher.preview(prepare_jobs) if dry_run else launcher.submit(prepare_jobs)


def status(out: PathLike) -> list[dict[str, Any]]:
    """A row for each run: its state, progress, MFU, restarts, the reason and where its log is."""
    from scaling.cluster import status

    return status.status(StudyFolder(storage.absolute(out)))


def cancel(out: PathLike) -> list[str]:
    """Stops a study's jobs, and gives their names."""
    from scaling.cluster import launch

    return launch.cancel(StudyFolder(storage.absolute(out)))
