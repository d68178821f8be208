"""The part of a study's output folder that holds its tokens and its pretraining runs."""

import math
from dataclasses import dataclass

from scaling.config import DataConfig, RunSpec
from scaling.errors import InputError
from scaling.io import storage
from scaling.io.settings import validate
from scaling.runs.planned import PlannedRun
from scaling.runs.records import VERSION, Record, RunFolder

STUDY_RECORD, STALE_RECORD = "study.json", "stale.json"


@dataclass(frozen=True)
class StudyRuns:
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

    def is_study(self) -> bool:
        return storage.exists(self.file(STUDY_RECORD))

    def record(self) -> Record:
        """Of the study that was last started here."""
        if not self.is_study():
            raise InputError(f"{self.path} is not a study's output folder: it has no {STUDY_RECORD}")
        remedy = "Remove it, and run the study's `scaling sweep` again, which keeps the finished runs."
        return storage.read_versioned(self.file(STUDY_RECORD), VERSION, ("title", "runs"), remedy)

    def planned(self, record: Record | None = None) -> list[PlannedRun]:
        specs = (
            (run, validate(RunSpec, run["spec"], self.file(STUDY_RECORD))) for run in (record or self.record())["runs"]
        )
        return [
            PlannedRun(
                spec,
                run["budget"],
                run.get("labels", {}),
                run.get("branched", False),
                recorded_counts=run.get("counts"),
            )
            for run, spec in specs
        ]

    def stale_notes(self) -> dict[str, Record]:
        """What the last command found when it compared finished work with today's code and data. See `Staleness`."""
        return (RunFolder(self.path).note(STALE_RECORD, "notes") or {}).get("notes", {})

    def loss(self, run_id: str) -> float:
        """Infinite unless the run is done."""
        run = self.run(run_id)
        sets = (run.result() or {}).get("validation")
        return sets[run.spec().data.main_validation]["loss"] if sets else math.inf
