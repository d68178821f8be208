"""Progress on standard error: a live bar on a terminal, and a periodic line in a job's log."""

import contextlib
import logging
import time
from collections.abc import Iterator
from datetime import timedelta

import rich.console

from scaling.io.numbers import format_count

log = logging.getLogger(__name__)
_LOG_SECONDS = 30


class Progress:
    def __init__(self, title: str, total: float | None, unit: str, completed: float, peak_rate: float | None) -> None:
        self.title, self.total, self.unit, self.completed, self._peak_rate = title, total, unit, completed, peak_rate
        self.note = ""
        self._logged = time.monotonic()
        self._first: tuple[float, float] | None = None
        self.live = False

    def advance(self, amount: float) -> None:
        self.completed += amount
        now = time.monotonic()
        # The speed is measured from the first advance, which excludes compilation.
        self._first = self._first or (now, self.completed)
        if not self.live and now - self._logged > _LOG_SECONDS:
            self._logged = now
            log.info("%s: %s", self.title, self)

    @property
    def rate(self) -> float:
        since, completed = self._first or (0, self.completed)
        return (self.completed - completed) / max(1e-9, time.monotonic() - since)

    def __str__(self) -> str:
        out_of = f"/{format_count(self.total)}" if self.total else ""
        parts = [f"{format_count(self.completed)}{out_of} {self.unit}"]
        if rate := self.rate:
            parts.append(f"{format_count(rate)} {self.unit}/s")
            if self._peak_rate:
                parts.append(f"MFU {rate / self._peak_rate:.0%}")
            if self.total:
                parts.append(f"{timedelta(seconds=max(0, round((self.total - self.completed) / rate)))} left")
        return ", ".join(filter(None, [*parts, self.note]))


@contextlib.contextmanager
def progress_bar(
    title: str, total: float | None, unit: str, completed: float = 0, peak_rate: float | None = None
) -> Iterator[Progress]:
    """`peak_rate` is the speed, in units per second, at an MFU of 100%."""
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    progress, console = Progress(title, total, unit, completed, peak_rate), rich.console.Console(stderr=True)
    progress.live = console.is_terminal or console.is_jupyter

    def draw() -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_row(Text(title), ProgressBar(total, progress.completed, width=12), Text(str(progress)))
        return row

    live = Live(console=console, get_renderable=draw, transient=True, redirect_stdout=False)
    with live if progress.live else contextlib.nullcontext():
        yield progress
