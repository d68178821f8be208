"""Submits what a study lacks, and cancels it."""

import collections
import functools
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from scaling import plugins
from scaling.cluster.engines import engine_for
from scaling.cluster.jobs import Launch, launch_name, launches
from scaling.cluster.profile import Profile
from scaling.errors import InputError
from scaling.io import storage
from scaling.runs.planned import PlannedRun, distinct, trained_tokens
from scaling.study.comparison import ScoreJob
from scaling.study.folder import StudyFolder
from scaling.study.sweep import Sweep

log = logging.getLogger(__name__)

Bundle = tuple[str, ...]  # ids that stay in one job, in this order: the runs on one trunk
_UNIT_HOURS = 0.1  # a guess, since a task's size is not known before it is read


class LiveJob(NamedTuple):
    launch: Launch
    name: str
    runs: tuple[str, ...]
    handle: str


def live_jobs(folder: StudyFolder) -> list[LiveJob]:
    """Asks the engines, which alone know."""
    ask = functools.cache(lambda profile: engine_for(profile, folder).live())
    return [
        LiveJob(launch, launch.job_name(index), runs, handle)
        for launch in launches(folder)
        for index, runs in enumerate(launch.jobs)
        if (handle := ask(launch.profile).get(launch.job_name(index)))
    ]


def share_out(hours: dict[Bundle, float], most_jobs: int, job_hours: float) -> list[list[str]]:
    """Longest first, each bundle goes to the job with the least work. A job then starts with its shortest."""
    count = min(most_jobs, len(hours), math.ceil(sum(min(job_hours, time) for time in hours.values()) / job_hours))
    jobs: list[list[str]] = [[] for _ in range(count)]
    loads = [0.0] * count
    for bundle in sorted(hours, key=lambda bundle: -hours[bundle]) if count else []:
        least = loads.index(min(loads))
        jobs[least][:0] = bundle
        loads[least] += hours[bundle]
    return jobs


class Launcher:
    def __init__(self, sweep: Sweep, profile: Profile) -> None:
        self.sweep, self.profile, self.folder = sweep, profile, sweep.folder
        self.engine = engine_for(profile, self.folder)
        for part in plugins.used(part for run in sweep.plan.runs for part in run.spec.parts):
            if part.path is None:
                raise InputError(f"jobs cannot run {part}, since it has no file of its own; move it into one")
        self._hours(sweep.plan.runs, ())  # refuses a run that does not fit

    def _hours(self, runs: Sequence[PlannedRun], units: Sequence[ScoreJob]) -> dict[Bundle, float]:
        trained, trunks, hours = trained_tokens(runs), collections.defaultdict(list), {}
        for run in sorted(distinct(runs), key=lambda run: run.spec.fork_step):
            whole = self.profile.hours(run.spec, self.profile.placement(run.spec, self.sweep.study.execution))
            hours[run.id] = whole * trained[run.id] / run.spec.tokens
            trunks[run.trunk or run.id].append(run.id)
        bundles = {tuple(ids): sum(hours[run] for run in ids) for ids in trunks.values()}
        return bundles | {(unit.id,): _UNIT_HOURS for unit in units}

    def _launch(self, number: int, hours: dict[Bundle, float], most_jobs: int, prepare_jobs: int | None) -> Launch:
        settings = {
            "profile": self.profile,
            "execution": self.sweep.study.execution,
            "code": self.engine.snapshot.digest(),
        }
        if prepare_jobs:
            study = self.sweep.study.model_dump(mode="json", exclude_unset=True)
            settings |= {"jobs": [[]] * prepare_jobs, "study": study, "base": self.sweep.base}
        else:
            settings["jobs"] = share_out(hours, most_jobs, self.profile.job_hours)
        return Launch.model_validate({"name": launch_name(number), **settings})

    def preview(self, prepare_jobs: int | None = None) -> list[str]:
        """The job files of a first launch. It asks no engine and reads no folder."""
        plan = self.sweep.plan
        hours = self._hours(plan.runs, [unit for unit in plan.units if unit.published])
        return self.engine.files(self._launch(1, hours, self.profile.max_jobs, prepare_jobs))

    def submit(self, prepare_jobs: int | None = None) -> list[str]:
        """Gives the names of the new jobs. With `prepare_jobs`, they tokenize the corpus and train nothing."""
        if self.profile.engine != "slurm" and self.profile.chip != "cpu":
            plan = self.sweep.plan
            sources = {source.label for run in plan.runs for source in run.spec.data.sources} if prepare_jobs else ()
            paths = [self.folder.path, *(storage.resolve(source, self.sweep.base) for source in sources)]
            for unit in plan.units:
                paths += [
                    storage.resolve(data, self.folder.path) for data in [unit.data or unit.task.data.path] if data
                ]
                paths += [unit.model_path] if unit.model_path and storage.exists(unit.model_path) else []
            if local := next(filter(storage.is_local, paths), None):
                raise InputError(f"cloud machines cannot see {local}: use a bucket, as in gs://bucket/study")
        # A missing engine, and what it cannot run, show before the corpus is prepared or any run is set aside.
        self.engine.live()
        self.preview(prepare_jobs)
        earlier, live = launches(self.folder), live_jobs(self.folder)
        if live and (self.sweep.stale == "redo" or prepare_jobs or any(job.launch.study for job in live)):
            raise InputError(
                f"{len(live)} jobs are at work in {self.folder.path}: wait for them, or `scaling cancel` them"
            )
        if prepare_jobs:
            self.sweep.check_sources()
        else:
            self.sweep.prepare()
        taken = {run for job in live for run in job.runs}
        # A unit whose runs have not all ended is done by the job that ends the last of them.
        units = [
            unit
            for unit in self.sweep.plan.units
            if not (taken & {unit.id, *unit.candidates} or self.folder.unit(unit.id).has_ended())
            and self.folder.is_ready(unit)
        ]
        waiting = self._hours([run for run in self.sweep.pending() if run.id not in taken], units)
        launch = self._launch(len(earlier) + 1, waiting, max(0, self.profile.max_jobs - len(live)), prepare_jobs)
        if not launch.jobs:
            cause = f"{sum(map(len, waiting))} runs wait for one of the {len(live)} live jobs to end: launch again then"
            log.info("Nothing submitted: %s.", cause if waiting else "each run has ended or has a live job")
            return []
        self.engine.files(launch)  # what the engine cannot run is refused before it is recorded
        launch.record(self.folder)
        self.engine.submit(launch)
        return [launch.job_name(index) for index in range(len(launch.jobs))]


def cancel(folder: StudyFolder) -> list[str]:
    """Gives the names of the jobs that were live. What they saved stays, and a new launch resumes from it."""
    folder.read()
    live = live_jobs(folder)
    for name, launch in {job.launch.name: job.launch for job in live}.items():
        # First, so that a job that is told to stop does not ask to be started again.
        storage.write_bytes(folder.file("jobs", f"{name}.cancelled"), b"")
        engine_for(launch.profile, folder).cancel([job.handle for job in live if job.launch.name == name])
    return [job.name for job in live]
