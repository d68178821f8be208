"""Carries out a study's evaluations and fine-tunes. Every process of a job calls this with the same units."""

import functools
import hashlib
import logging
from collections.abc import Sequence

from scaling.config import Execution
from scaling.devices import hosts
from scaling.devices.backend import use_compilation_cache
from scaling.errors import Diverged, Superseded
from scaling.evaluate import Result
from scaling.evaluate.evaluation import Evaluation
from scaling.evaluate.rows import Dataset
from scaling.finetuning.finetune import finetune
from scaling.hub.loading import open_model
from scaling.inference import LanguageModel
from scaling.io import storage
from scaling.runs import provenance
from scaling.runs.life_cycle import carry_out
from scaling.runs.records import Record
from scaling.runs.table import on_other_tokens
from scaling.study.comparison import ScoreJob
from scaling.study.folder import UNIT_RECORD, StudyFolder
from scaling.study.score_table import score_rows

log = logging.getLogger(__name__)


def _rows_digest(dataset: Dataset, fine_tuned: bool) -> str:
    task, digest = dataset.task, hashlib.sha256()
    for split in filter(dataset.has, (task.split, dataset.training_split() if fine_tuned else task.shots_from)):
        for row in dataset.rows(split):
            digest.update(repr(row.fields).encode())
    return digest.hexdigest()


class Inputs:
    """What units are made from. Each task is read and checked once, for all models."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder = folder
        self._tasks: dict[str, tuple[Evaluation, str]] = {}
        self._published = functools.cache(open_model)

    def data(self, unit: ScoreJob) -> str | None:
        return unit.data and storage.resolve(unit.data, self.folder.path)

    def task(self, unit: ScoreJob) -> tuple[Evaluation, str]:
        """The prompts, and a digest of the data."""
        if (key := unit.model_dump_json(include={"task", "protocol", "finetune", "data"})) not in self._tasks:
            evaluation = Evaluation(unit.task, unit.protocol, self.data(unit))
            self._tasks[key] = evaluation, _rows_digest(evaluation.dataset, bool(unit.finetune))
        return self._tasks[key]

    def inputs(self, unit: ScoreJob) -> dict[str, str]:
        model = (
            self._published(unit.model_path).digest if unit.published else self.folder.digest_of_runs(unit.candidates)
        )
        return {f"the data of {unit.task.name}": self.task(unit)[1], "the model": model}

    def fingerprint(self, unit: ScoreJob) -> provenance.Fingerprint:
        if unit.published:
            config = self._published(unit.model_path).config
        elif (run := self.folder.run(self.folder.best_run(unit) or unit.candidates[0])).description():
            config = run.spec().model
        else:  # its runs have been removed
            return provenance.Fingerprint(self.inputs(unit))
        if unit.finetune:
            return provenance.of_model(config, provenance.FINETUNING, self.inputs(unit), unit.finetune.parts)
        return provenance.of_model(config, provenance.SCORING, self.inputs(unit))


def _scores(unit: ScoreJob, path: str, inputs: Inputs, execution: Execution) -> list[Result]:
    folder = inputs.folder
    if unit.finetune is None:
        return inputs.task(unit)[0].run(LanguageModel(open_model(path), unit.dtype), folder.file("evaluations"))
    out, limit = folder.finetuned(unit.id).path, unit.protocol.limit
    return [
        finetune(path, unit.task, out, data=inputs.data(unit), limit=limit, settings=unit.finetune, execution=execution)
    ]


def _carry_out(unit: ScoreJob, inputs: Inputs, execution: Execution) -> Record:
    folder, place = inputs.folder, inputs.folder.unit(unit.id)

    def describe() -> None:
        place.describe({"unit": unit.model_dump(mode="json"), "inputs": inputs.fingerprint(unit).record()}, UNIT_RECORD)

    def score(_: int) -> Record:
        run = hosts.from_leader(lambda: folder.best_run(unit))
        if not (path := folder.run(run).path if run else unit.model_path):
            raise Diverged("every run diverged")
        name, found = {"model": unit.published.model} if unit.published else {}, _scores(unit, path, inputs, execution)
        return {
            "status": "done",
            "rows": [row | name for each in found for row in score_rows(each, bool(unit.finetune))],
        }

    return carry_out(place, unit.finetune.precision if unit.finetune else unit.dtype, describe, score)


def run_units(inputs: Inputs, units: Sequence[ScoreJob], execution: Execution) -> None:
    """Does those that have no result, and whose runs have ended."""
    use_compilation_cache()
    folder = inputs.folder
    stale = set(hosts.from_leader(lambda: sorted(on_other_tokens(folder, folder.read().runs))))
    for number, unit in enumerate(units, 1):
        if stale & set(unit.candidates):  # their losses cannot say which is the best
            log.warning("%s is skipped, since its runs were trained on earlier tokens.", unit.title)
            continue
        place = folder.unit(unit.id)
        if hosts.from_leader(lambda: place.has_ended() or not folder.is_ready(unit)):  # noqa: B023
            continue
        try:
            result = _carry_out(unit, inputs, execution)
        except Superseded:  # two jobs ended the unit's last runs at the same time
            log.info("[%d/%d] %s: another job has taken it", number, len(units), unit.title)
            continue
        main = [row for row in result.get("rows", ()) if row["metric"] == result["rows"][0]["metric"]]
        scores = ", ".join(f"{row['value']:.4g}" if row["shots_used"] or not row["shots"] else "none" for row in main)
        log.info(
            "[%d/%d] %s: %s",
            number,
            len(units),
            unit.title,
            f"{main[0]['metric']} {scores}" if main else result["reason"],
        )
