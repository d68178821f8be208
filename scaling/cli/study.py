"""The commands that plan and carry out a study."""

import enum
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from scaling.cli.output import JsonFlag, print_json, print_table
from scaling.errors import InputError
from scaling.io.numbers import format_count

if TYPE_CHECKING:
    from scaling.api import Results


class Stale(enum.StrEnum):
    stop = "stop"
    keep = "keep"
    redo = "redo"


StudyArgument = Annotated[
    str, typer.Argument(metavar="STUDY", help="A YAML file, or a shipped study: quickstart, books, chinchilla, ...")
]
FolderArgument = Annotated[str, typer.Argument(metavar="DIR", help="A study's output folder.")]
OutOption = Annotated[str, typer.Option(metavar="DIR", help="The output folder.")]
CorpusOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH", help="A file, folder or quoted pattern to use instead of the study's sources. Repeatable."
    ),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in train.seed=1. Repeatable."),
]
StaleOption = Annotated[Stale, typer.Option(help="What to do with runs whose corpus or training code has changed.")]


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    from scaling.io.settings import parse_yaml

    settings = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not (equals and key.strip()):
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
        settings[key.strip()] = parse_yaml(value, f"--set {key}")
    return settings


def _print_results(results: "Results", json: bool) -> None:
    if json:
        runs, tasks = (
            t.astype(object).where(t.notna(), None).to_dict("records") for t in (results.runs, results.tasks)
        )
        print_json({"report": results.report, "summary": results.summary, "runs": runs, "tasks": tasks})
    else:
        print(f"{results.summary}\n\nReport: {results.report}")


_PLAN_COLUMNS: dict[str, Callable[[Any], str]] = {
    "id": str,
    "layers": str,
    "width": str,
    "budget": "{:.3g}".format,
    "params": format_count,
    "tokens": format_count,
    "flops": "{:.3g}".format,
    "epochs": "{:.3g}".format,
    "batch_tokens": format_count,
    "learning_rate": "{:.3g}".format,
    "mesh": lambda mesh: "×".join(map(str, mesh.values())),
    "micro_batch": str,
    "remat": str,
    "idle_share": "{:.0%}".format,
    "state_bytes": lambda size: f"{size / 1e9:.3g} GB",
    "working_bytes_estimate": lambda size: f"{size / 1e9:.2g} GB",
    "chip_hours": "{:.3g}".format,
}


def init(
    study: Annotated[str, typer.Argument(metavar="STUDY", help="The file to write.")] = "study.yaml",
    corpus: Annotated[
        str | None, typer.Option(metavar="PATH", help="A file, folder or quoted pattern of text.")
    ] = None,
    chip: Annotated[str | None, typer.Option(metavar="NAME", help="As in h100 or v5e; by default, a laptop.")] = None,
    hours: Annotated[float | None, typer.Option(metavar="N", help="The chip-hours that you have in all.")] = None,
) -> None:
    """Write a commented study to start from."""
    from scaling import api

    api.init(study, corpus=corpus, chip=chip, hours=hours)
    print(f"Wrote {study}. See its runs with: scaling plan {shlex.quote(study)}")


def _print_runs(plan: dict[str, Any]) -> None:
    runs = plan["runs"]
    columns = {key: show for key, show in _PLAN_COLUMNS.items() if runs[0].get(key) is not None}
    columns |= {key: str for key in runs[0] if key == "variant" or ("." in key and "variant" not in runs[0])}
    columns |= {"seed": str} if len({run["seed"] for run in runs}) > 1 else {}
    print_table(list(columns), ([show(run.get(key)) for key, show in columns.items()] for run in runs))
    print(f"\n{len(runs)} runs, {plan['trained_flops']:.3g} FLOPs in all.")
    if (share := plan["trained_flops"] / plan["flops"]) < 0.999:
        print(f"Shared trunks make that {share:.2f} of the {plan['flops']:.3g} that they would cost alone.")
    if plan["bracket_flops"]:
        print(f"Sizes added to bracket a minimum at the edge may cost up to {plan['bracket_flops']:.3g} more.")
    if plan["confirm_flops"]:
        print(f"The runs that confirm a forecast cost {plan['confirm_flops']:.3g} more.")
    if "chip_hours" in plan:
        print(f"About {plan['chip_hours']:,.3g} chip-hours for the listed runs, at the profile's assumed MFU.")
        print("The mesh is data × fsdp × tensor. Bytes are a chip's: the state exact, the rest an estimate.")
    if repeating := [run for run in runs if run["repeats_data"]]:
        refused = any(run["epochs"] > run["max_epochs"] for run in repeating)
        print(
            f"{len(repeating)} runs repeat data" + (", which needs your consent: data.max_epochs." if refused else ".")
        )
    elif runs[0]["epochs"] is None:
        longest = format_count(max(run["tokens"] for run in runs))
        print(f"The corpus's size is not known yet. The longest run needs {longest} tokens.")


def plan(
    study: StudyArgument,
    on: Annotated[str | None, typer.Option(metavar="PROFILE", help="Lay each run out on this cluster profile.")] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Count epochs by the tokens prepared here.")] = None,
    corpus: CorpusOption = None,
    settings: SetOption = None,
    json: JsonFlag = False,
) -> None:
    """List a study's runs and their cost, without reading its corpus."""
    from scaling import api

    described = api.describe_plan(study, on=on, out=out, corpus=corpus or (), settings=parse_settings(settings))
    if json:
        print_json(described)
        return
    if described["runs"]:
        _print_runs(described)
    if units := described["units"]:
        print(f"{len(units)} evaluations and fine-tunes:")
        print_table(["id", "unit"], (list(unit.values()) for unit in units))


def sweep(
    study: StudyArgument,
    out: OutOption,
    corpus: CorpusOption = None,
    settings: SetOption = None,
    stale: StaleOption = Stale.stop,
    json: JsonFlag = False,
) -> None:
    """Take a study from raw text to its report. Run again, it does only what is missing."""
    from scaling import api

    if results := api.sweep(study, out, corpus=corpus or (), settings=parse_settings(settings), stale=stale.value):
        _print_results(results, json)


def prepare(
    study: StudyArgument,
    out: OutOption,
    corpus: CorpusOption = None,
    settings: SetOption = None,
    stale: StaleOption = Stale.stop,
) -> None:
    """Tokenize a study's corpus."""
    from scaling import api

    api.prepare(study, out, corpus=corpus or (), settings=parse_settings(settings), stale=stale.value)


def train(
    study: StudyArgument,
    out: OutOption,
    run: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this run. Repeatable.")] = None,
    corpus: CorpusOption = None,
    settings: SetOption = None,
    stale: StaleOption = Stale.stop,
) -> None:
    """Train a study's runs, or resume them."""
    from scaling import api

    api.train(study, out, runs=run or (), corpus=corpus or (), settings=parse_settings(settings), stale=stale.value)


def report(
    source: Annotated[str, typer.Argument(metavar="DIR", help="A study's output folder, or a table like tasks.csv.")],
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Where the report of a table goes.")] = None,
    json: JsonFlag = False,
) -> None:
    """Rebuild a study's tables, fits and report.html from what has ended, or draw a table of task scores."""
    from scaling import api

    _print_results(api.report(source, to=out), json)
