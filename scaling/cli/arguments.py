"""The arguments and options that several commands share."""

import enum
from typing import Annotated, Any

import typer

from scaling.errors import InputError


def option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text)


class Stale(enum.StrEnum):
    stop = "stop"
    keep = "keep"
    redo = "redo"


StudyArgument = Annotated[str, argument("STUDY", "A YAML file, or a built-in study such as quickstart or books.")]
FolderArgument = Annotated[str, argument("DIR", "A study's output folder.")]
OutOption = Annotated[str, option("DIR", "The output folder.")]
CorpusOption = Annotated[
    list[str] | None, option("PATH", "A file, folder or quoted glob that replaces the study's sources. Repeatable.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in train.seed=1. Repeatable."),
]
StaleOption = Annotated[Stale, typer.Option(help="What to do with runs whose corpus or training code has changed.")]

ModelArgument = Annotated[str, argument("MODEL", "A run's folder, or a Hugging Face model's name or folder.")]
StepOption = Annotated[int | None, option("N", "Load the run's checkpoint at this step, instead of its last.")]
DtypeOption = Annotated[str, option("NAME", "float32, bfloat16, or auto for whichever is faster on this machine.")]
MeshOption = Annotated[str | None, option("AXIS=N,...", "The device mesh, as in data=2,tensor=4. Default: automatic.")]
DataOption = Annotated[
    str | None, option("DIR", "Use this data: a folder with a file per split or, for eval, one file.")
]
LimitOption = Annotated[int | None, option("N", "Score only the first N items.")]
SplitOption = Annotated[str | None, option("NAME", "Score this split instead of the task's default.")]


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    from scaling.io.settings import parse_yaml

    settings = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not (equals and key.strip()):
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
        settings[key.strip()] = parse_yaml(value, f"--set {key}")
    return settings


def split_commas(text: str | None) -> list[str] | None:
    return None if text is None else [part.strip() for part in text.split(",")]


def parse_mesh(text: str | None) -> dict[str, str]:
    return {axis.strip(): size for axis, _, size in (part.partition("=") for part in split_commas(text) or [])}
