"""The commands that use a model: evaluate it, continue a prompt, export it."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from scaling.cli.output import JsonFlag, print_json, print_table
from scaling.errors import InputError

if TYPE_CHECKING:
    from scaling.inference import Generation

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run's folder, a hub name, or a folder in the hub's format.")
]
StepOption = Annotated[int | None, typer.Option(metavar="N", help="One of a run's kept steps, instead of its last.")]
DtypeOption = Annotated[str, typer.Option(metavar="NAME", help="float32, bfloat16, or auto for the faster here.")]
MeshOption = Annotated[
    str | None, typer.Option(metavar="AXIS=N,...", help="As in data=2,tensor=4. By default, all devices.")
]
_COMPARED: dict[str, dict[str, Any]] = {
    "greedy": {},
    "beam search": {"beams": 4, "length_penalty": 1.0},
    "sampling": {"temperature": 1.0},
    "top-k": {"temperature": 1.0, "top_k": 40},
    "top-p": {"temperature": 1.0, "top_p": 0.9},
}


def split_commas(text: str | None) -> list[str] | None:
    return None if text is None else [part.strip() for part in text.split(",")]


def parse_mesh(text: str | None) -> dict[str, str]:
    return {axis.strip(): size for axis, _, size in (part.partition("=") for part in split_commas(text) or [])}


def evaluate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A run's folder, a study's, a hub name or a hub folder.")
    ],
    task: Annotated[
        list[str], typer.Option(metavar="NAME", help="A built-in task or a YAML file. Repeatable, or with commas.")
    ],
    shots: Annotated[str, typer.Option(metavar="N,...", help="How many solved examples precede each item.")] = "0",
    data: Annotated[
        str | None, typer.Option(metavar="DIR", help="A file a split, or one file, instead of the task's data.")
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only the first items.")] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Instead of the task's split.")] = None,
    seeds: Annotated[str | None, typer.Option(metavar="N,...", help="Draw the shots with each, and average.")] = None,
    fixed_shots: Annotated[bool, typer.Option("--fixed-shots", help="The same shots for every item.")] = False,
    description: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Precedes the shots. '' leaves the task's out.")
    ] = None,
    stride: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens scored in each window of a long text.")
    ] = None,
    step: Annotated[str | None, typer.Option(metavar="N|all", help="One of a run's kept steps, or all.")] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Where tasks.csv and each item's result go.")] = None,
    dtype: DtypeOption = "float32",
    mesh: MeshOption = None,
    json: JsonFlag = False,
) -> None:
    """Score a model on tasks, with zero or more shots. Run again, it does only what is missing."""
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
    shown = table[happened(table)].filter(
        ["model", "step", "task", "shots", "metric", "value", "stderr", "chance", "items"]
    )
    print_table(list(shown), ([f"{x:.4g}" if isinstance(x, float) else x for x in row] for row in shown.to_numpy()))
    saved = [folder for result in results for folder in result.saved]
    print(f"\nEach item's prompt and result: {saved[0] if len(saved) == 1 else storage.parent(saved[0])}")


def _describe(generation: "Generation") -> dict[str, Any]:
    return vars(generation) | {"repetition": generation.repetition()}


def generate(
    model: ModelArgument,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(metavar="N", help="The most new tokens.")] = 64,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="0 is greedy: the default, without --top-k or --top-p.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Sample from the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(metavar="P", help="Sample from the fewest tokens that hold P.")] = None,
    beams: Annotated[int | None, typer.Option(metavar="N", help="Search with this many beams.")] = None,
    length_penalty: Annotated[
        float | None, typer.Option(metavar="A", help="Beams rank by logprob / length^A; 1 by default.")
    ] = None,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the sampling.")] = 0,
    compare: Annotated[bool, typer.Option("--compare", help="Show each strategy on this prompt.")] = False,
    step: StepOption = None,
    dtype: DtypeOption = "float32",
    mesh: MeshOption = None,
    json: JsonFlag = False,
) -> None:
    """Continue a prompt, printing the text as it comes."""
    from scaling.devices import hosts
    from scaling.hub.loading import load

    loaded = load(model, dtype, step=step, mesh=parse_mesh(mesh))
    given = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "beams": beams,
        "length_penalty": length_penalty,
    }
    given = {key: value for key, value in given.items() if value is not None}
    common = {"max_tokens": max_tokens, "stop": stop, "seed": seed}
    if compare:
        chosen = {name: {key: given.get(key, x) for key, x in usual.items()} for name, usual in _COMPARED.items()}
        rows: list[dict[str, Any]] = [
            {"strategy": name, "settings": options} | _describe(loaded.generate(prompt, **common, **options)[0])
            for name, options in chosen.items()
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
    model: ModelArgument,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")],
    step: StepOption = None,
) -> None:
    """Write a model and its tokenizer so that stock `transformers` opens them."""
    from scaling.hub.export import export_model

    print(f"{export_model(model, out, step=step)}: {out}")
