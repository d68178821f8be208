"""Runs that a study's results call for: sizes that bracket an IsoFLOP minimum, and the targets of forecasts.

Both follow from the records in the output folder, so a sweep that is run again finds the same ones.
"""

import datetime
import logging
import math
import statistics
from collections.abc import Callable, Iterator, Sequence

from scaling.config import ModelConfig
from scaling.errors import InputError
from scaling.io import storage
from scaling.io.settings import digest_of, validate
from scaling.runs.planned import PlannedRun
from scaling.runs.records import Record
from scaling.spec.counts import count_parameters, flops_per_token
from scaling.study.definition import ModelChoice
from scaling.study.folder import StudyFolder
from scaling.study.plan import FEWEST_STEPS, Planner
from scaling.study.repeats import Pools, too_long

log = logging.getLogger(__name__)

VERSION = 1
_REMEDY = "Remove it, and the forecast is made again from the same runs."


def _beyond_the_edge(planner: Planner, curve: Sequence[PlannedRun], folder: StudyFolder) -> ModelConfig | None:
    """The next size past the best one, if no run lies there yet."""
    sizes = sorted({run.params for run in curve})
    best = min(sizes, key=lambda size: statistics.fmean(folder.loss(run.id) for run in curve if run.params == size))
    if best not in (sizes[0], sizes[-1]) or all(math.isinf(folder.loss(run.id)) for run in curve):
        return None
    direction = 1 if best == sizes[-1] else -1
    rungs = planner.rungs(best, 3)[::direction]
    return next((model for model in rungs if direction * math.log(count_parameters(model).total / best) > 0.05), None)


def bracketing(
    planners: Sequence[Planner], folder: StudyFolder, pools: Pools, settle: Callable[[Sequence[PlannedRun]], object]
) -> list[PlannedRun]:
    """`settle` deals with stale runs, before their losses are believed."""
    added: list[PlannedRun] = []
    for planner in planners:
        for budget in sorted(set(planner.study.budgets)):
            curve = [run for run in planner.runs if run.budget == budget]
            for _ in range(planner.bracket):
                ended = all(folder.run(run.id).has_ended() for run in curve)
                if not (ended and (model := _beyond_the_edge(planner, curve, folder))):
                    break
                tokens = budget / flops_per_token(model)
                if planner.steps(model, tokens) < FEWEST_STEPS:
                    break
                runs = [run.labelled(added=True) for run in planner.runs_of(model, tokens, budget)]
                if too_long(runs, pools):
                    break
                settle(runs)
                curve, added = curve + runs, added + runs
    return added


def _forecast(planner: Planner, runs: Sequence[PlannedRun], folder: StudyFolder, budget: float) -> Record:
    import pandas as pd

    from scaling.laws import fit
    from scaling.runs.table import run_table

    law = fit(run_table(folder, runs), params="total")
    model = planner.model(ModelChoice(params=round(law.for_budget(budget).params)))
    target = planner.runs_of(model, budget / flops_per_token(model), None)[0]
    answer = law.predict(pd.DataFrame([{"params": target.params, "tokens": target.spec.tokens}])).iloc[0]
    return {
        "version": VERSION,
        "made": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "flops": budget,
        "model": model.model_dump(mode="json"),
        **{key: float(answer[key]) for key in ("loss", "low", "high")},
        "fit": law.to_dict(),
    }


def forecast_targets(
    planners: Sequence[Planner], runs: Sequence[PlannedRun], folder: StudyFolder, pools: Pools
) -> list[PlannedRun]:
    """Once the baseline's runs have ended, each forecast is stored for good, and only then is its run planned."""

    def targets(planner: Planner, fitted: Sequence[PlannedRun]) -> Iterator[PlannedRun]:
        losses = {run.id: str(folder.loss(run.id)) for run in fitted}
        for budget in sorted(set(planner.study.confirm)):
            path = folder.file("forecasts", f"{digest_of([budget, losses])[:12]}.json")
            if not storage.exists(path):
                try:
                    storage.create(path, storage.json_bytes(_forecast(planner, fitted, folder, budget)))
                except InputError as error:
                    log.warning("No forecast for %.3g FLOPs: %s", budget, error)
                    continue
            made = storage.read_versioned(path, VERSION, ("model", "loss", "low", "high"), _REMEDY)
            model = validate(ModelConfig, made["model"], path)
            run = planner.runs_of(model, budget / flops_per_token(model), None)[0]
            if too_long([run], pools):
                log.warning("The best run for %.3g FLOPs would repeat data, which needs data.max_epochs.", budget)
            elif run.id not in losses:
                yield run.labelled(forecast=made["loss"], forecast_low=made["low"], forecast_high=made["high"])

    if not (planners and planners[0].study.confirm):
        return []
    fitted = [run for run in runs if run.labels.get("variant") == planners[0].labels.get("variant")]
    return list(targets(planners[0], fitted)) if all(folder.run(run.id).has_ended() for run in fitted) else []
