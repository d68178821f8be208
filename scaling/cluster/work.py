"""What runs inside a job. It is safe to repeat, resumes by itself, and succeeds only once its results are stored."""

import jax

from scaling.cluster import code
from scaling.cluster.jobs import read_launch
from scaling.devices import hosts
from scaling.errors import InputError
from scaling.io.settings import validate
from scaling.study import results, score_worker, train_worker
from scaling.study.definition import Study
from scaling.study.folder import StudyFolder
from scaling.study.sweep import Sweep


def work(folder: StudyFolder, job: str) -> None:
    name, _, index = job.rpartition("-")
    launch = read_launch(folder, name)
    if launch.name != name or not (index.isdecimal() and int(index) < len(launch.jobs)):
        raise InputError(f"{folder.path} has no job {job}")
    if launch.code != code.Snapshot().digest():
        raise InputError(f"this is not the code that {name} was launched with")
    if launch.study:
        Sweep(validate(Study, launch.study, name), launch.base or "", folder).prepare_share(
            int(index), len(launch.jobs)
        )
        return
    hosts.connect()
    planned, found = (launch.profile.devices, launch.profile.platform), (jax.device_count(), jax.default_backend())
    if found != planned:
        raise InputError("the job was planned for {} {} devices, but JAX finds {} {}".format(*planned, *found))
    plan, mine = folder.read(), launch.jobs[int(index)]

    def order() -> list[str]:
        """A run that failed goes last, so that after a restart it holds no other up."""
        return sorted(mine, key=lambda run: folder.run(run).failure() is not None)

    def report_if_last() -> None:
        now = folder.read()
        places = [folder.run(run.id) for run in now.runs] + [folder.unit(unit.id) for unit in now.units]
        if all(place.has_ended() for place in places):
            results.report(folder)

    train_worker.train_runs(folder, plan, hosts.from_leader(order), launch.execution)
    units = [unit for unit in plan.units if {unit.id, *unit.candidates} & set(mine)]
    score_worker.run_units(score_worker.Inputs(folder), units, launch.execution)
    hosts.from_leader(report_if_last)
