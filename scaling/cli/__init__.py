"""The `scaling` command. Each subcommand parses, calls one function and prints; heavy imports wait until then."""

import errno
import functools
import inspect
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer

from scaling.cli import cluster, finetuning, laws, machine, models, study
from scaling.errors import InputError, Interrupted, Superseded

app = typer.Typer(
    help="Scaling research on GPT-style decoders.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_PLUGIN_HELP = "Run this Python file, which defines an attention, MLP, block, optimizer, loss term or law. Repeatable."


def _taking_plugins(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --plugin to a command."""

    @functools.wraps(command)
    def run(plugin: list[str] | None, **options: Any) -> None:
        for file in plugin or ():
            from scaling import plugins

            if os.environ.get("SCALING_COORDINATOR"):  # a plug-in may use a device as it is loaded
                from scaling.devices import hosts

                hosts.connect()
            plugins.load(file)
        command(**options)

    kind = Annotated[list[str] | None, typer.Option(metavar="FILE", help=_PLUGIN_HELP)]
    added = inspect.Parameter("plugin", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
    run.__signature__ = inspect.Signature([*inspect.signature(command).parameters.values(), added])  # type: ignore[attr-defined]
    return run


for command in (
    *(study.init, study.sweep, study.plan, machine.check, study.prepare, study.train, study.report),
    *(laws.fit, laws.reproduce),
    *(cluster.launch, cluster.status, cluster.cancel),
    *(machine.doctor, machine.bench),
    *(finetuning.finetune, finetuning.predict),
    *(models.generate, models.export),
):
    app.command()(_taking_plugins(command))
app.command("eval")(_taking_plugins(models.evaluate))
app.command(hidden=True)(_taking_plugins(cluster.work))


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar swaps the stream, to keep messages above itself.
        print(self.format(record), file=sys.stderr, flush=True)


def _terminate(*_: Any) -> NoReturn:
    raise Interrupted


def _fail(code: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(code)


def _remedy(error: OSError) -> str:
    from scaling.io.storage import cache_folder

    if str(error.filename).startswith(cache_folder()):
        return ". That is the cache: set XDG_CACHE_HOME to a folder with room that you may write to."
    # By the words, since libraries and other processes pass an error on as text.
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        return ". Make room on that disk, and run the same command again to go on from what was saved."
    if any(os.strerror(code) in str(error) for code in (errno.EACCES, errno.EPERM, errno.EROFS)):
        return ". Choose a folder that you may write to, or change this one's permissions."
    return ""


def main() -> None:
    logger = logging.getLogger("scaling")
    logger.handlers, logger.propagate = [_ToStandardError()], False
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # some job shells have an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, _terminate)
    resume = "Stopped. Run the same command again to go on from here."
    try:
        app(prog_name="scaling")
    except InputError as error:
        if os.environ.get("SCALING_TRACEBACK"):  # a plug-in's author wants it
            traceback.print_exception(error)
        _fail(2, f"error: {error}")
    except OSError as error:
        _fail(1, f"error: {error}{_remedy(error)}")
    except MemoryError:
        _fail(1, "error: this machine ran out of memory. Use a larger one, or a smaller model, batch or input.")
    except Superseded as error:
        _fail(3, f"Stopped: {error}")
    except Interrupted:
        _fail(42, resume)
    except SystemExit as stop:
        if stop.code == 130:  # typer's answer to Ctrl-C
            _fail(130, resume)
        raise
    except Exception as error:
        if os.environ.get("SCALING_TRACEBACK"):
            raise
        cause = f"{type(error).__name__}: {error!s:.500}"
        _fail(1, f"error: scaling did not foresee this ({cause}). Run again with SCALING_TRACEBACK=1 to see where.")
