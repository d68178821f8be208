"""A study's output folder, which is its only state."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scaling.config import RunSpec
from scaling.errors import InputError
from scaling.io import storage
from scaling.io.settings import digest_of, validate
from scaling.runs.planned import PlannedRun
from scaling.runs.pretrained import STUDY_RECORD, StudyRuns
from scaling.runs.records import Record, RunFolder
from scaling.study.comparison import ScoreJob

VERSION = 1
UNIT_RECORD = "unit.json"


class Plan(NamedTuple):
    title: str
    runs: Sequence[PlannedRun]
    units: Sequence[ScoreJob] = ()
    tuned: tuple[str, ...] = ()  # the settings that a tuning study fits rules for
    law: Record | None = None  # the `name` and `columns` of a law for the report

    @property
    def ids(self) -> set[str]:
        return {run.id for run in self.runs} | {unit.id for unit in self.units}


@dataclass(frozen=True)
class StudyFolder(StudyRuns):
    def unit(self, unit_id: str) -> RunFolder:
        return RunFolder(self.file("scores", unit_id))

    def finetuned(self, unit_id: str) -> RunFolder:
        return RunFolder(self.file("scores", unit_id, "model"))

    def started_units(self) -> list[str]:
        return [name for name in storage.names_in(self.file("scores")) if re.fullmatch("[0-9a-f]{12}", name)]

    def unit_record(self, unit_id: str) -> Record | None:
        """The `unit`'s settings and the digests of its `inputs`. None if it has not started."""
        place = self.unit(unit_id)
        return place.read(UNIT_RECORD, ("unit", "inputs"), place.start_again)

    def digest_of_runs(self, run_ids: Sequence[str]) -> str:
        """Changes when one of them is trained anew on other tokens, or by other code."""
        return digest_of([self.run(run).description() for run in run_ids])

    def evaluated(self) -> dict[str, Record]:
        """The records of `scaling eval`, by their paths."""
        names = [name for name in storage.names_in(self.file("scores", "evaluated")) if not name.startswith(".")]
        remedy = "Remove it, and run its `scaling eval` again, which finds the items' saved results."
        paths = (self.file("scores", "evaluated", name) for name in names)
        return {path: storage.read_versioned(path, VERSION, ("run", "rows"), remedy) for path in paths}

    def read(self) -> Plan:
        """The study that was last started here."""
        record, path = self.record(), self.file(STUDY_RECORD)
        units = [validate(ScoreJob, unit, path) for unit in record.get("units", ())]
        return Plan(record["title"], self.planned(record), units, tuple(record.get("tuned", ())), record.get("law"))

    def check(self, plan: Plan) -> None:
        """Refuses a folder that holds anything but this study."""
        if storage.exists(self.path) and not storage.is_folder(self.path):
            raise InputError(f"{self.path} is a file; the output needs a folder")
        started = {*storage.names_in(self.file("runs")), *self.started_units()}
        if started & plan.ids:
            return
        if not self.is_study():
            if found := [name for name in storage.names_in(self.path) if name != ".DS_Store"]:
                raise InputError(
                    f"{self.path} holds something else ({', '.join(found[:3])}); choose a new or empty folder"
                )
            return
        earlier = self.read()
        if started and not earlier.ids & plan.ids and (earlier.runs or earlier.title != plan.title):
            firsts = [each.runs[0].spec for each in (earlier, plan) if each.runs]
            changed = ", ".join(_differences(*firsts)) or "the sizes" if len(firsts) == 2 else "the models"
            raise InputError(
                f"{self.path} holds the study {earlier.title!r}, which has no run in common with this one "
                f"({changed} changed); choose another folder"
            )

    def reserve(self, plan: Plan) -> None:
        """Marks a new folder as this study's."""
        if not self.is_study():
            self.write(plan)

    def write(self, plan: Plan) -> None:
        runs = [
            {"id": run.id, "budget": run.budget, "labels": run.labels, "branched": run.branched, "counts": run.counts}
            | {"spec": run.spec.model_dump(mode="json")}
            for run in plan.runs
        ]
        units = [unit.model_dump(mode="json", exclude_defaults=True) for unit in plan.units]
        record = {"version": VERSION, "title": plan.title, "runs": runs, "units": units, "tuned": plan.tuned}
        storage.write_json(self.file(STUDY_RECORD), record | {"law": plan.law})

    def is_ready(self, unit: ScoreJob) -> bool:
        return all(self.run(run).has_ended() for run in unit.candidates)

    def best_run(self, unit: ScoreJob) -> str | None:
        """The candidate with the lowest held-out loss. None if they all diverged."""
        losses = {run: self.loss(run) for run in unit.candidates}
        return min((run for run in losses if losses[run] < math.inf), key=losses.__getitem__, default=None)


def _differences(before: RunSpec, after: RunSpec) -> list[str]:
    old, new = before.model_dump(), after.model_dump()
    return [key for key in old if old[key] != new[key]]
