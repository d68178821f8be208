"""The commands that use a model: evaluate it, continue a prompt, export it."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from scaling.cli import arguments
from scaling.cli.arguments import argument, option, parse_mesh, split_commas
from scaling.cli.output import JsonFlag, print_json, print_table
from scaling.errors import InputError

if TYPE_CHECKING:
    from scaling.inference import Generation

_COMPARED: dict[str, dict[str, Any]] = {
    "greedy": {},
    "beam search": {"beams": 4, "length_penalty": 1.0},
    "sampling": {"temperature": 1.0},
    "top-k": {"temperature": 1.0, "top_k": 40},
    "top-p": {"temperature": 1.0, "top_p": 0.9},
}


def evaluate(
    model: Annotated[str, argument("MODEL", "A run's or a study's folder, or a Hugging Face model's name or folder.")],
    task: Annotated[list[str], option("NAME", "A built-in task or a YAML file. Repeatable, or separated by commas.")],
    shots: Annotated[str, option("N,...", "The numbers of solved examples to put before each item.")] = "0",
    data: arguments.DataOption = None,
    limit: arguments.LimitOption = None,
    split: arguments.SplitOption = None,
    seeds: Annotated[str | None, option("N,...", "Draw the examples with each seed, and average the scores.")] = None,
    fixed_shots: Annotated[bool, typer.Option("--fixed-shots", help="Give every item the same examples.")] = False,
    description: Annotated[str | None, option("TEXT", "Replace the task's instruction. '' removes it.")] = None,
    stride: Annotated[int | None, option("N", "The tokens to score in each sliding window of a long text.")] = None,
    step: Annotated[str | None, option("N|all", "Score the run's checkpoint at this step, or all of them.")] = None,
    out: Annotated[str | None, option("DIR", "The folder for tasks.csv and each item's result.")] = None,
    dtype: arguments.DtypeOption = "float32",
    mesh: arguments.MeshOption = None,
    json: JsonFlag = False,
) -> None:
    """Score a model on tasks, zero-shot or few-shot. If you run it again, it does only the missing work."""
    from scaling.devices import hosts
    from scaling.evaluate.caveats import happened
    from scaling.io import storage
    from scaling.study import eval_command

    if step not in (None, "all") and not str(step).isdecimal():
        raise InputError(f"--step takes a number or `all`, not {step!r}")
    results = eval_command.evaluate(
        model,
        [name for names in task for name in ([names] if storage.exists(names) else split_commas(names) or [])],
        data=data,
        out=out,
        step=None if step is None else "all" if step == "all" else int(step),
        dtype=dtype,
        mesh=parse_mesh(mesh),
        shots=split_commas(shots),
        seeds=split_commas(seeds),
        fixed_shots=fixed_shots,
        limit=limit,
        stride=stride,
        description=description,
        split=split,
    )
    if not hosts.is_leader():
        return
    if json:
        print_json({"results": [result.to_json() for result in results]})
        return
    table = eval_command.score_table(results).dropna(axis=1, how="all")
    columns = ["model", "step", "task", "shots", "metric", "value", "stderr", "chance", "items"]
    shown = table[happened(table)].filter(columns)
    print_table(list(shown), ([f"{x:.4g}" if isinstance(x, float) else x for x in row] for row in shown.to_numpy()))
    saved = [folder for result in results for folder in result.saved]
    print(f"\nEach item's prompt and result are in {saved[0] if len(saved) == 1 else storage.parent(saved[0])}")


def _describe(generation: Generation) -> dict[str, Any]:
    return vars(generation) | {"repetition": generation.repetition()}


def generate(
    model: arguments.ModelArgument,
    prompt: Annotated[str, option("TEXT", "The text to continue.")],
    max_tokens: Annotated[int, option("N", "Generate at most this many tokens.")] = 64,
    temperature: Annotated[float | None, option("T", "Default: 0 (greedy), or 1 with --top-k or --top-p.")] = None,
    top_k: Annotated[int | None, option("K", "Sample from the K most likely tokens.")] = None,
    top_p: Annotated[float | None, option("P", "Sample from the fewest tokens whose probabilities sum to P.")] = None,
    beams: Annotated[int | None, option("N", "Use beam search with this many beams.")] = None,
    length_penalty: Annotated[float | None, option("A", "Rank beams by logprob / length^A. Default: 1.")] = None,
    stop: Annotated[list[str] | None, option("TEXT", "Stop before this text. Repeatable.")] = None,
    seed: Annotated[int, option("N", "The random seed for sampling.")] = 0,
    compare: Annotated[bool, typer.Option("--compare", help="Compare the decoding strategies on this prompt.")] = False,
    step: arguments.StepOption = None,
    dtype: arguments.DtypeOption = "float32",
    mesh: arguments.MeshOption = None,
    json: JsonFlag = False,
) -> None:
    """Continue a prompt, printing the text as it is generated."""
    from scaling.devices import hosts
    from scaling.hub.loading import load

    loaded = load(model, dtype, step=step, mesh=parse_mesh(mesh))
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    given |= {"beams": beams, "length_penalty": length_penalty}
    given = {key: value for key, value in given.items() if value is not None}
    common = {"max_tokens": max_tokens, "stop": stop, "seed": seed}
    if compare:
        chosen = {name: {key: given.get(key, x) for key, x in usual.items()} for name, usual in _COMPARED.items()}
        rows: list[dict[str, Any]] = [
            {"strategy": name, "settings": settings} | _describe(loaded.generate(prompt, **common, **settings)[0])
            for name, settings in chosen.items()
        ]
        if hosts.is_leader() and json:
            print_json({"generations": rows})
        elif hosts.is_leader():
            for row in rows:
                settings = "".join(f", {key} {value:g}" for key, value in row["settings"].items())
                print(
                    f"{row['strategy']}{settings}: log-probability {row['logprob']:.1f} over {len(row['tokens'])} "
                    f"tokens, {row['repetition']:.0%} of 4-grams repeated\n{prompt}{row['text']}\n"
                )
        return
    shown = 0
    for generation in loaded.stream(prompt, **common, **given):
        if hosts.is_leader() and not json:
            print(generation.text[shown:], end="\n" if generation.finish else "", flush=True)
        shown = max(shown, len(generation.text))
    if hosts.is_leader() and json:
        print_json({"generations": [_describe(generation)]})
    if generation.finish == "context":
        print(f"Stopped at the end of the model's context of {loaded.config.context} tokens.", file=sys.stderr)


def export(
    model: arguments.ModelArgument,
    out: Annotated[str, option("DIR", "A new or empty folder.")],
    step: arguments.StepOption = None,
) -> None:
    """Save a model and its tokenizer in the Hugging Face format, for `transformers`."""
    from scaling.hub.export import export_model

    print(f"{export_model(model, out, step=step)}: {out}")
