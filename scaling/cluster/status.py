"""The state of each run of a study, from its records and from the scheduler. Nothing is written."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from scaling.cluster.engines import engine_for
from scaling.cluster.jobs import launches
from scaling.cluster.launch import live_jobs
from scaling.errors import InputError
from scaling.io import storage
from scaling.runs.planned import PlannedRun, distinct
from scaling.runs.records import REPORT_SECONDS, Record, RunFolder
from scaling.study.comparison import ScoreJob
from scaling.study.folder import StudyFolder

log = logging.getLogger(__name__)

STALLED_SECONDS = 900  # a worker reports each minute, but not while it compiles or restores


def _unfinished(run: RunFolder, progress: Record | None, job: str | None) -> tuple[str, str]:
    """The state and its reason. `job` is live, gone, cancelled or unknown; None if the run was never launched."""
    if failure := run.failure():
        return "failed", failure
    silent = time.time() - progress["time"] if progress and not progress["stopped"] else None
    # A run that still reports progress is alive even if its job is gone: someone may have resumed it by hand.
    if job in ("gone", "cancelled") and (silent is None or silent > 2 * REPORT_SECONDS):
        return ("failed", "its job ended before it did") if job == "gone" else ("pending", "cancelled")
    if silent is None:
        return "queued" if job else "pending", "stopped by a signal" if progress else ""
    return ("stalled", f"silent for {silent / 60:.0f} minutes") if silent > STALLED_SECONDS else ("running", "")


def status(folder: StudyFolder) -> list[dict[str, Any]]:
    plan = folder.read()
    try:
        live = {job.name for job in live_jobs(folder)}
    except InputError as error:
        live = None
        log.warning("Using only the runs' own records, because %s", error)
    jobs: dict[str, str] = {}
    logs: dict[str, str] = {}
    working = set()
    for launch in launches(folder):
        ended = "cancelled" if storage.exists(folder.file("jobs", f"{launch.name}.cancelled")) else "gone"
        for index, members in enumerate(launch.jobs):
            name = launch.job_name(index)
            state = "unknown" if live is None and ended == "gone" else "live" if name in (live or ()) else ended
            jobs |= dict.fromkeys(members, state)
            logs |= dict.fromkeys(members, engine_for(launch.profile, folder).log(name))
            working |= {name} if launch.study and state == "live" else set()
    if working:
        log.info("%d jobs are preparing the corpus.", len(working))

    def row(name: str, place: RunFolder, progress: Record | None, steps: int, in_job: str) -> dict[str, Any]:
        result = place.result()
        state, reason = (
            (result["status"], result.get("reason", "")) if result else _unfinished(place, progress, jobs.get(in_job))
        )
        return {
            "run": name,
            "params": None,
            "state": state,
            "progress": 1.0 if state == "done" else progress["step"] / steps if progress else 0.0,
            "mfu": (result or progress or {}).get("mfu"),
            "restarts": max(0, place.claims() - 1),
            "reason": reason,
            "log": logs.get(in_job, ""),
        }

    def of_run(run: PlannedRun) -> dict[str, Any]:
        place = folder.run(run.id)
        return row(run.id, place, place.progress(), run.spec.schedule.steps, run.id) | {"params": run.params}

    def of_unit(unit: ScoreJob) -> dict[str, Any]:
        place, progress = folder.unit(unit.id), folder.finetuned(unit.id).progress()
        in_job = next((name for name in (unit.id, *unit.candidates) if jobs.get(name) == "live"), unit.id)
        if not progress and place.claims() and jobs.get(in_job) == "live":  # an evaluation does not report progress
            progress = {"step": 0, "time": time.time(), "stopped": False}
        return row(unit.id, place, progress, (progress or {}).get("steps", 1), in_job) | {"unit": unit.title}

    with ThreadPoolExecutor(1 if storage.is_local(folder.path) else 32) as pool:  # buckets have high latency
        return [*pool.map(of_run, distinct(plan.runs)), *pool.map(of_unit, plan.units)]
