"""The commands that run a study on a cluster."""

import collections
from typing import Annotated

import typer

from scaling.cli.output import JsonFlag, print_json, print_table
from scaling.cli.study import (
    CorpusOption,
    FolderArgument,
    OutOption,
    SetOption,
    Stale,
    StaleOption,
    StudyArgument,
    parse_settings,
)
from scaling.io.numbers import format_count


def launch(
    study: StudyArgument,
    on: Annotated[
        str, typer.Option(metavar="PROFILE", help="A YAML file, or a shipped profile: tpu-v5e-16, slurm, ...")
    ],
    out: OutOption,
    corpus: CorpusOption = None,
    settings: SetOption = None,
    stale: StaleOption = Stale.stop,
    prepare_jobs: Annotated[
        int | None, typer.Option(min=1, max=1000, metavar="N", help="Only tokenize a large corpus, in N jobs on CPUs.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the job files, and submit nothing.")] = False,
) -> None:
    """Prepare the corpus, and submit the runs that have neither ended nor a live job."""
    from scaling import api

    answer = api.launch(
        study,
        out,
        on=on,
        corpus=corpus or (),
        settings=parse_settings(settings),
        stale=stale.value,
        prepare_jobs=prepare_jobs,
        dry_run=dry_run,
    )
    print("---\n".join(answer) if dry_run else "".join(f"Submitted {name}\n" for name in answer), end="")


def status(folder: FolderArgument, json: JsonFlag = False) -> None:
    """Show where each run stands."""
    from scaling import api

    runs = api.status(folder)
    if json:
        print_json({"runs": runs})
        return
    for run in runs:
        run |= {"params": format_count(run["params"]) if run["params"] else "", "progress": f"{run['progress']:.0%}"}
        run["mfu"] = f"{run['mfu']:.0%}" if run["mfu"] else ""
    print_table(list(runs[-1]), ([run.get(key, "") for key in runs[-1]] for run in runs))
    print(
        "\n"
        + ", ".join(f"{count} {state}" for state, count in collections.Counter(run["state"] for run in runs).items())
    )


def cancel(folder: FolderArgument) -> None:
    """Stop a study's jobs. A new launch resumes from what they saved."""
    from scaling import api

    print("\n".join(f"Cancelled {name}" for name in api.cancel(folder)) or "No job is live.")


def work(folder: FolderArgument, job: str) -> None:
    """What a job file runs."""
    from scaling.cluster import work
    from scaling.study.folder import StudyFolder

    work.work(StudyFolder(folder), job)
