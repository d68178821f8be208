"""The commands that fine-tune a model, and predict with it."""

import json as json_text
import sys
from typing import Annotated

import typer

from scaling.cli.models import DtypeOption, MeshOption, ModelArgument, StepOption, parse_mesh, split_commas
from scaling.cli.output import JsonFlag, print_json, print_table
from scaling.errors import InputError


def finetune(
    model: ModelArgument,
    task: Annotated[str, typer.Option(metavar="NAME", help="A built-in task or a YAML file.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder, for the tuned model and its scores.")],
    data: Annotated[str | None, typer.Option(metavar="DIR", help="A file a split, instead of the task's data.")] = None,
    examples: Annotated[int | None, typer.Option(metavar="N", help="Train on at most so many.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Score only the first items.")] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Report on this, not the task's split.")] = None,
    epochs: Annotated[int | None, typer.Option(metavar="N", help="3 by default.")] = None,
    rate: Annotated[
        str | None, typer.Option(metavar="R,...", help="Of several, the best on held-out training examples.")
    ] = None,
    batch: Annotated[int | None, typer.Option(metavar="N", help="Examples a step; 32 by default.")] = None,
    aux_weight: Annotated[
        float | None, typer.Option(metavar="W", help="Of the language-model loss; 0.5 by default.")
    ] = None,
    dropout: Annotated[float | None, typer.Option(metavar="P", help="0.1 by default; 0 below a width of 512.")] = None,
    optimizer: Annotated[str | None, typer.Option(metavar="NAME", help="adamw or muon.")] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", help="Of a sequence; the context by default.")] = None,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="The same shape, without pretraining.")] = False,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Of the examples, the head and the dropout.")] = None,
    precision: Annotated[str | None, typer.Option(metavar="NAME", help="float32, bfloat16 or auto.")] = None,
    step: StepOption = None,
    mesh: MeshOption = None,
    json: JsonFlag = False,
) -> None:
    """Fine-tune a model on a task, save it, and score it. Run again, it does only what is missing."""
    from scaling.devices import hosts
    from scaling.errors import Diverged
    from scaling.evaluate import load_task
    from scaling.finetuning import finetune

    given = {
        "examples": examples,
        "epochs": epochs,
        "rate": split_commas(rate),
        "batch": batch,
        "aux_weight": aux_weight,
        "dropout": dropout,
        "optimizer": optimizer,
        "max_tokens": max_tokens,
        "from_scratch": from_scratch,
        "seed": seed,
        "precision": precision,
    }
    try:
        result = finetune.finetune(
            model,
            load_task(task).model_copy(update={"split": split} if split else {}),
            out,
            data=data,
            limit=limit,
            settings={key: value for key, value in given.items() if value is not None},
            execution={"mesh": parse_mesh(mesh) or None},
            step=step,
        )
    except Diverged as error:
        sys.exit(f"error: {error}")
    if hosts.is_leader() and json:
        print_json({"results": [result.to_json()]})
    elif hosts.is_leader():
        scores = ((name, value, result.stderr[name], result.chance[name]) for name, value in result.metrics.items())
        rows = ([name, *("" if x is None else f"{x:.4g}" for x in numbers)] for name, *numbers in scores)
        print_table(["metric", "value", "stderr", "chance"], rows)
        print(f"\n{result.items} items of {result.task}'s {result.split} split, of which {result.cut} were cut to fit.")
        print(f"To use the tuned model: scaling predict {out} FILE")


def predict(
    model: Annotated[str, typer.Argument(metavar="DIR", help="A fine-tune's folder.")],
    file: Annotated[str, typer.Argument(metavar="FILE", help="A table with the task's fields. It needs no labels.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write CSV here, instead of printing.")] = None,
    dtype: DtypeOption = "float32",
    mesh: MeshOption = None,
    json: JsonFlag = False,
) -> None:
    """Predict on your own rows with a fine-tuned model."""
    from scaling.devices import hosts
    from scaling.finetuning.predictor import load_tuned
    from scaling.io import storage, tables
    from scaling.io.outputs import check_replaceable, write_alone

    if out and not out.lower().endswith(".csv"):
        raise InputError(f"--out takes the name of a .csv file, not {out}")
    if out and storage.absolute(out) == storage.absolute(file):
        raise InputError(f"--out would overwrite {file}, which holds the rows; choose another name")
    if out:
        check_replaceable(out)
    table = load_tuned(model, dtype, mesh=parse_mesh(mesh)).predict(file)
    if not hosts.is_leader():
        return
    if out:
        write_alone(out, tables.csv_bytes(table))
    if json:
        print_json({"predictions": json_text.loads(table.to_json(orient="records", date_format="iso"))})
    elif out:
        print(f"{len(table)} predictions: {out}")
    else:
        cells = table.astype(object).where(table.notna(), "").to_numpy()
        print_table(list(table), ([f"{x:.4g}" if isinstance(x, float) else x for x in row] for row in cells))
