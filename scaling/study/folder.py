"""A study's output folder, which is its only state."""

from collections.abc import Sequence
from dataclasses import dataclass

from scaling import storage
from scaling.config import DataConfig, RunSpec
from scaling.errors import InputError
from scaling.records import RunFolder
from scaling.settings import validate
from scaling.study.plan import PlannedRun

VERSION = 1
_RECORD = "study.json"


@dataclass(frozen=True)
class StudyFolder:
    path: str

    def file(self, *names: str) -> str:
        return storage.join(self.path, *names)

    def run(self, run_id: str) -> RunFolder:
        return RunFolder(self.file("runs", run_id))

    def tokens(self, data: DataConfig) -> str:
        return self.file("tokens", data.digest()[:12])

    def stored_tokens(self, data: DataConfig) -> list[int] | None:
        """The size of each training pool, once the corpus is prepared."""
        from scaling.data.store import TokenStore

        return TokenStore.open(self.tokens(data)).train_tokens if TokenStore.exists(self.tokens(data)) else None

    def read(self) -> tuple[str, list[PlannedRun]]:
        """The title and the runs of the study that was last started here."""
        if not storage.exists(self.file(_RECORD)):
            raise InputError(f"{self.path} is not a study's output folder: it has no {_RECORD}")
        record = storage.read_versioned(self.file(_RECORD), VERSION)
        runs = [PlannedRun(validate(RunSpec, run["spec"], self.file(_RECORD)), run["budget"]) for run in record["runs"]]
        return record["title"], runs

    def reserve(self, title: str, runs: Sequence[PlannedRun]) -> None:
        """Marks a new folder as this study's, and refuses one that holds anything else."""
        if storage.exists(self.path) and not storage.is_folder(self.path):
            raise InputError(f"{self.path} is a file; the output needs a folder")
        if not storage.exists(self.file(_RECORD)):
            if found := [name for name in storage.names_in(self.path) if name != ".DS_Store"]:
                raise InputError(
                    f"{self.path} holds something else ({', '.join(found[:3])}); choose a new or empty folder"
                )
            self.write(title, runs)
            return
        earlier_title, earlier = self.read()
        started = {run.id for run in earlier} & set(storage.names_in(self.file("runs")))
        if started and not started & {run.id for run in runs}:
            changed = ", ".join(_differences(earlier[0].spec, runs[0].spec)) or "the sizes"
            raise InputError(
                f"{self.path} holds the study {earlier_title!r}, which has no run in common with this one "
                f"({changed} changed); choose another folder"
            )

    def write(self, title: str, runs: Sequence[PlannedRun]) -> None:
        listed = [{"id": run.id, "budget": run.budget, "spec": run.spec.model_dump(mode="json")} for run in runs]
        storage.write_json(self.file(_RECORD), {"version": VERSION, "title": title, "runs": listed})


def _differences(before: RunSpec, after: RunSpec) -> list[str]:
    old, new = before.model_dump(), after.model_dump()
    return [key for key in old if old[key] != new[key]]
