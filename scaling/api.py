"""The functions behind the commands, for scripts and notebooks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from scaling import storage
from scaling.storage import PathLike
from scaling.study.definition import load_study
from scaling.study.folder import StudyFolder
from scaling.study.plan import plan_runs

if TYPE_CHECKING:
    import pandas as pd

    from scaling.study.sweep import Stale, Sweep

Changes = Mapping[str, Any] | None


@dataclass(frozen=True)
class Results:
    runs: "pd.DataFrame"  # results.csv
    summary: str  # the fitted answer, in words
    report: str  # the path of report.html


def plan(
    study: PathLike, *, out: PathLike | None = None, corpus: Sequence[PathLike] = (), settings: Changes = None
) -> list[dict[str, Any]]:
    """A row for each run. `epochs` is known if the study declares its corpus's size, or `out` holds its tokens."""
    rows, sizes = [], {}
    for run in plan_runs(*load_study(study, corpus, settings)):
        data, key = run.spec.data, run.spec.data.digest()
        if key not in sizes:
            sizes[key] = StudyFolder(storage.absolute(out)).stored_tokens(data) if out else None
        row = run.row(sizes[key] or run.declared_tokens)
        repeats = row["epochs"] and row["epochs"] > 1
        rows.append({"id": run.id, **row, "repeats_data": repeats, "max_epochs": run.max_epochs})
    return rows


def _sweep(study: PathLike, out: PathLike, corpus: Sequence[PathLike], settings: Changes, stale: "Stale") -> "Sweep":
    from scaling.study.sweep import Sweep

    return Sweep(*load_study(study, corpus, settings), StudyFolder(storage.absolute(out)), stale)


def prepare(
    study: PathLike,
    out: PathLike,
    *,
    corpus: Sequence[PathLike] = (),
    settings: Changes = None,
    stale: "Stale" = "stop",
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
    stale: "Stale" = "stop",
) -> None:
    """Trains the runs with these ids, or all, after preparing the corpus if need be."""
    _sweep(study, out, corpus, settings, stale).train(runs)


def report(out: PathLike) -> Results:
    """Rebuilds the table, the fits and the report from the runs that have ended."""
    from scaling.study import results

    folder = StudyFolder(storage.absolute(out))
    return Results(*results.report(folder), folder.file("report.html"))


def sweep(
    study: PathLike,
    out: PathLike,
    *,
    corpus: Sequence[PathLike] = (),
    settings: Changes = None,
    stale: "Stale" = "stop",
) -> Results | None:
    """From raw text to the report. In a job of several processes, only the first gets the results."""
    from scaling import hosts

    train(study, out, corpus=corpus, settings=settings, stale=stale)
    return report(out) if hosts.is_leader() else None
