"""The `scaling` command. Each subcommand parses, calls one function and prints; heavy imports wait until then."""

import logging
import sys

import typer

from scaling.errors import InputError

app = typer.Typer(
    help="Scaling research on GPT-style decoders.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    logging.getLogger("scaling").addHandler(logging.StreamHandler())
    logging.getLogger("scaling").setLevel(logging.INFO)
    logging.getLogger("scaling").propagate = False
    try:
        app(prog_name="scaling")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
