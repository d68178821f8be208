"""The commands that plan and carry out a study."""

import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from scaling.cli import arguments
from scaling.cli.arguments import Stale, argument, option, parse_settings
from scaling.cli.output import JsonFlag, print_json, print_table
from scaling.io.numbers import format_count

if TYPE_CHECKING:
    from scaling.api import Results


def _print_results(results: Results, json: bool) -> None:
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
    study: Annotated[str, argument("STUDY", "The study file to write.")] = "study.yaml",
    corpus: Annotated[str | None, option("PATH", "Your text: a file, a folder or a quoted glob.")] = None,
    chip: Annotated[str | None, option("NAME", "Your accelerator, such as h100 or v5e. Default: a laptop.")] = None,
    hours: Annotated[float | None, option("N", "Your total compute budget, in hours of one such chip.")] = None,
) -> None:
    """Write a commented study file to start from."""
    from scaling import api

    api.init(study, corpus=corpus, chip=chip, hours=hours)
    print(f"Wrote {study}. See its runs with: scaling plan {shlex.quote(study)}")


def _print_runs(plan: dict[str, Any]) -> None:
    runs = plan["runs"]
    columns = {key: show for key, show in _PLAN_COLUMNS.items() if runs[0].get(key) is not None}
    columns |= {key: str for key in runs[0] if key == "variant" or ("." in key and "variant" not in runs[0])}
    columns |= {"seed": str} if len({run["seed"] for run in runs}) > 1 else {}
    print_table(list(columns), ([show(run.get(key)) for key, show in columns.items()] for run in runs))
    print(f"\n{len(runs)} run{'s' * (len(runs) != 1)}, {plan['trained_flops']:.3g} FLOPs in total.")
    if (share := plan["trained_flops"] / plan["flops"]) < 0.999:
        print(f"With branching, that is {share:.2f} of the {plan['flops']:.3g} FLOPs that separate runs would cost.")
    if plan["bracket_flops"]:
        print(f"Sizes added to bracket the IsoFLOP minima may cost up to {plan['bracket_flops']:.3g} more FLOPs.")
    if plan["confirm_flops"]:
        print(f"The runs that confirm a forecast cost {plan['confirm_flops']:.3g} more FLOPs.")
    if "chip_hours" in plan:
        print(f"About {plan['chip_hours']:,.3g} chip-hours for the listed runs, at the profile's assumed MFU.")
        print(
            "The mesh is data × fsdp × tensor. Memory is per chip, and state_bytes is parameters and optimizer state."
        )
    if repeating := [run for run in runs if run["repeats_data"]]:
        refused = any(run["epochs"] > run["max_epochs"] for run in repeating)
        print(f"{len(repeating)} runs repeat data." + (" To allow that, raise data.max_epochs." if refused else ""))
    elif runs[0]["epochs"] is None:
        longest = format_count(max(run["tokens"] for run in runs))
        print(f"The corpus's size is not known yet. The longest run needs {longest} tokens.")


def plan(
    study: arguments.StudyArgument,
    on: Annotated[str | None, option("PROFILE", "Show each run's mesh, memory and hours on this cluster.")] = None,
    out: Annotated[str | None, option("DIR", "Count epochs from the tokens already prepared in this folder.")] = None,
    corpus: arguments.CorpusOption = None,
    settings: arguments.SetOption = None,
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
    study: arguments.StudyArgument,
    out: arguments.OutOption,
    corpus: arguments.CorpusOption = None,
    settings: arguments.SetOption = None,
    stale: arguments.StaleOption = Stale.stop,
    json: JsonFlag = False,
) -> None:
    """Tokenize, train, fit and report a study. If you run it again, it does only the missing work."""
    from scaling import api

    if results := api.sweep(study, out, corpus=corpus or (), settings=parse_settings(settings), stale=stale.value):
        _print_results(results, json)


def prepare(
    study: arguments.StudyArgument,
    out: arguments.OutOption,
    corpus: arguments.CorpusOption = None,
    settings: arguments.SetOption = None,
    stale: arguments.StaleOption = Stale.stop,
) -> None:
    """Tokenize a study's corpus."""
    from scaling import api

    api.prepare(study, out, corpus=corpus or (), settings=parse_settings(settings), stale=stale.value)


def train(
    study: arguments.StudyArgument,
    out: arguments.OutOption,
    run: Annotated[list[str] | None, option("ID", "Do only this run, evaluation or fine-tune. Repeatable.")] = None,
    corpus: arguments.CorpusOption = None,
    settings: arguments.SetOption = None,
    stale: arguments.StaleOption = Stale.stop,
) -> None:
    """Train a study's runs, or resume them."""
    from scaling import api

    api.train(study, out, runs=run or (), corpus=corpus or (), settings=parse_settings(settings), stale=stale.value)


def report(
    source: Annotated[str, argument("DIR", "A study's output folder, or a table of scores such as tasks.csv.")],
    out: Annotated[str | None, option("DIR", "The folder for the report, if the source is a table.")] = None,
    json: JsonFlag = False,
) -> None:
    """Rebuild a study's tables, fits and report.html from its finished runs, or plot a table of task scores."""
    from scaling import api

    _print_results(api.report(source, to=out), json)
