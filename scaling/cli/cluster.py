"""The commands that run a study on a cluster."""

import collections
from typing import Annotated

import typer

from scaling.cli import arguments
from scaling.cli.arguments import Stale, option, parse_settings
from scaling.cli.output import JsonFlag, print_json, print_table
from scaling.io.numbers import format_count


def launch(
    study: arguments.StudyArgument,
    on: Annotated[str, option("PROFILE", "A YAML file, or a built-in cluster profile such as tpu-v5e-16 or slurm.")],
    out: arguments.OutOption,
    corpus: arguments.CorpusOption = None,
    settings: arguments.SetOption = None,
    stale: arguments.StaleOption = Stale.stop,
    prepare_jobs: Annotated[
        int | None, typer.Option(min=1, max=1000, metavar="N", help="Only tokenize the corpus, in N CPU jobs.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the job files, and submit nothing.")] = False,
) -> None:
    """Tokenize the corpus, and submit the unfinished runs that have no queued or running job."""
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


def status(folder: arguments.FolderArgument, json: JsonFlag = False) -> None:
    """Show the state and progress of each run."""
    from scaling import api

    runs = api.status(folder)
    if json:
        print_json({"runs": runs})
        return
    for run in runs:
        run |= {"params": format_count(run["params"]) if run["params"] else "", "progress": f"{run['progress']:.0%}"}
        run["mfu"] = f"{run['mfu']:.0%}" if run["mfu"] else ""
    print_table(list(runs[-1]), ([run.get(key, "") for key in runs[-1]] for run in runs))
    counts = collections.Counter(run["state"] for run in runs)
    print("\n" + ", ".join(f"{count} {state}" for state, count in counts.items()))


def cancel(folder: arguments.FolderArgument) -> None:
    """Stop a study's jobs. A new launch resumes from their checkpoints."""
    from scaling import api

    print("\n".join(f"Cancelled {name}" for name in api.cancel(folder)) or "No job is queued or running.")


def work(folder: arguments.FolderArgument, job: str) -> None:
    """Do one job's share of a study. The submitted job files call this command."""
    from scaling.cluster import work
    from scaling.study.folder import StudyFolder

    work.work(StudyFolder(folder), job)
