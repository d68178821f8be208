"""The commands that fine-tune a model, and predict with it."""

import json as json_text
import sys
from typing import Annotated

import typer

from scaling.cli import arguments
from scaling.cli.arguments import argument, option, parse_mesh, split_commas
from scaling.cli.output import JsonFlag, print_json, print_table
from scaling.errors import InputError


def finetune(
    context: typer.Context,
    model: arguments.ModelArgument,
    task: Annotated[str, option("NAME", "A built-in task or a YAML file.")],
    out: Annotated[str, option("DIR", "A new folder for the fine-tuned model and its scores.")],
    data: arguments.DataOption = None,
    examples: Annotated[int | None, option("N", "Train on at most this many examples.")] = None,
    limit: arguments.LimitOption = None,
    split: arguments.SplitOption = None,
    epochs: Annotated[int | None, option("N", "The number of epochs. Default: 3.")] = None,
    rate: Annotated[str | None, option("R,...", "The learning rate, or several to select the best of.")] = None,
    batch: Annotated[int | None, option("N", "Examples per step. Default: 32.")] = None,
    aux_weight: Annotated[float | None, option("W", "The weight of the language-modelling loss. Default: 0.5.")] = None,
    dropout: Annotated[float | None, option("P", "The dropout rate. Default: 0.1, or 0 below a width of 512.")] = None,
    optimizer: Annotated[str | None, option("NAME", "adamw or muon.")] = None,
    max_tokens: Annotated[int | None, option("N", "The maximum sequence length. Default: the context length.")] = None,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="Start from random weights.")] = False,
    seed: Annotated[int | None, option("N", "The random seed for the examples, the head and the dropout.")] = None,
    precision: Annotated[str | None, option("NAME", "The training precision: float32, bfloat16 or auto.")] = None,
    step: arguments.StepOption = None,
    mesh: arguments.MeshOption = None,
    json: JsonFlag = False,
) -> None:
    """Fine-tune a model on a task, save it, and score it. If you run it again, it does only the missing work."""
    from scaling.devices import hosts
    from scaling.errors import Diverged
    from scaling.evaluate import load_task
    from scaling.finetuning import finetune
    from scaling.finetuning.options import Finetuning

    # Each option that is named after a fine-tuning setting is passed on as that setting.
    given = {key: value for key, value in context.params.items() if key in Finetuning.model_fields}
    given["rate"] = split_commas(rate)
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
        print(f"\nScored {result.items} items of {result.task}'s {result.split} split; {result.cut} were truncated.")
        print(f"To use the fine-tuned model: scaling predict {out} FILE")


def predict(
    model: Annotated[str, argument("DIR", "The folder of a fine-tuned model.")],
    file: Annotated[str, argument("FILE", "A table with the task's input fields. It needs no labels.")],
    out: Annotated[str | None, option("FILE", "Write the predictions to this CSV file, instead of printing.")] = None,
    dtype: arguments.DtypeOption = "float32",
    mesh: arguments.MeshOption = None,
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
        raise InputError(f"--out would overwrite {file}, which is the input file; choose another name")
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
