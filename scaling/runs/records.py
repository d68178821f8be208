"""The files of a run's folder. docs/formats.md describes them."""

import contextlib
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from scaling import plugins
from scaling.config import Part, RunSpec
from scaling.errors import Damaged, InputError, Superseded
from scaling.io import storage
from scaling.io.settings import validate

log = logging.getLogger(__name__)

VERSION = 1
PLUGIN_COPIES = "plugins"
REPORT_SECONDS = 60  # between a worker's reports of its progress
Record = dict[str, Any]


@dataclass(frozen=True)
class RunFolder:
    path: str

    def file(self, *names: str) -> str:
        return storage.join(self.path, *names)

    def read(self, name: str, keys: Sequence[str], remedy: str) -> Record | None:
        path = self.file(name)
        return storage.read_versioned(path, VERSION, keys, remedy) if storage.exists(path) else None

    def note(self, name: str, *keys: str) -> Record | None:
        """No result depends on such a file, so a damaged one counts as absent."""
        with contextlib.suppress(Damaged):
            return self.read(name, keys, "")
        return None

    @property
    def start_again(self) -> str:
        return f"Restore it from a copy, or move {self.path} away and run the command that made it again."

    def description(self) -> Record | None:
        """The resolved settings, and digests of the tokens and the code. None if the run has not started."""
        return self.read("run.json", ("spec", "tokens", "code"), self.start_again)

    def describe(self, record: Record, name: str = "run.json") -> None:
        """The first description stays."""
        storage.create(self.file(name), storage.json_bytes({"version": VERSION, **record}))

    def keep_plugins(self, parts: Iterable[tuple[str, Part]]) -> None:
        """Copies for the user to read, and to name with --plugin. Nothing runs them by itself."""
        for name, text in (source for part in plugins.used(parts) if part.path for source in part.sources.items()):
            storage.create(self.file(PLUGIN_COPIES, name), text)

    def spec(self) -> RunSpec:
        if (description := self.description()) is None:
            raise InputError(f"{self.path} is not a run's folder: it has no run.json")
        return validate(RunSpec, description["spec"], self.file("run.json"))

    def result(self) -> Record | None:
        remedy = "Remove it and run the command that made it again, which rebuilds it from the saved work."
        return self.read("result.json", ("status",), remedy)

    def has_ended(self) -> bool:
        return storage.exists(self.file("result.json"))

    def finish(self, result: Record) -> None:
        """A run has one result: the first stays."""
        storage.create(self.file("result.json"), storage.json_bytes({"version": VERSION, **result}))

    def progress(self) -> Record | None:
        return self.note("progress.json", "step", "time", "stopped")

    def report_progress(self, progress: Record) -> None:
        storage.write_json(self.file("progress.json"), {"version": VERSION, **progress})

    def report_failure(self, error: Exception) -> None:
        with contextlib.suppress(OSError, InputError):  # the failure may be a full disk
            if not isinstance(error, Superseded):
                record = {"version": VERSION, "claim": self.claims(), "error": f"{type(error).__name__}: {error}"[:300]}
                storage.write_json(self.file("failure.json"), record)

    def failure(self) -> str | None:
        """Why the newest worker failed, if it did."""
        record = self.note("failure.json", "claim", "error")
        return record["error"] if record and record["claim"] == self.claims() else None

    def metrics(self) -> list[Record]:
        """The rows that can be read. They only draw the training curve."""
        path, rows = self.file("metrics.jsonl"), []
        lines = storage.read_bytes(path).splitlines() if storage.exists(path) else []
        for line in lines:
            with contextlib.suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and "step" in row:
                    rows.append(row)
        if len(rows) < len(lines):
            log.warning("%s is damaged, so its training curve has a gap. Restore it from a copy to mend that.", path)
        return rows

    def write_metrics(self, rows: list[Record]) -> None:
        storage.write_bytes(self.file("metrics.jsonl"), "".join(json.dumps(row) + "\n" for row in rows).encode())

    def claims(self) -> int:
        """How many workers have started on this run."""
        return max((int(name) for name in storage.names_in(self.file("claims")) if name.isdecimal()), default=0)

    def claim(self) -> int:
        """Takes the run over from any earlier worker, dead or alive, without waiting for it."""
        while not storage.create(self.file("claims", str(number := self.claims() + 1)), b""):
            pass
        return number

    def check_claim(self, number: int) -> None:
        if self.claims() != number:
            raise Superseded(f"a newer worker has taken over {self.path}")
