"""Trains runs whose tokens are ready. Every process of a job calls this with the same runs."""

import functools
import logging
from collections.abc import Sequence

from scaling import hosts, signals
from scaling.backend import use_compilation_cache
from scaling.config import Execution
from scaling.data.store import TokenStore
from scaling.layout import choose_layout
from scaling.study.folder import Plan, StudyFolder
from scaling.study.plan import PlannedRun
from scaling.train.pretrain import pretrain
from scaling.train.setup import this_machine
from scaling.units import format_count

log = logging.getLogger(__name__)


def check_fit(runs: Sequence[PlannedRun], execution: Execution) -> None:
    """Refuses now, and not hours into a sweep, a run that this machine cannot hold."""
    for spec in (run.spec for run in runs):
        choose_layout(spec.model, spec.optimizer.name, spec.batch, execution, this_machine(spec.precision))


def train_runs(folder: StudyFolder, plan: Plan, ids: Sequence[str], execution: Execution) -> None:
    use_compilation_cache()
    open_store = functools.cache(TokenStore.open)
    known = {run.id: run for run in plan.runs}
    runs = [known[name] for name in ids if name in known]
    with signals.deferred():
        for number, run in enumerate(runs, 1):
            spec, run_folder = run.spec, folder.run(run.id)
            # Asked anew for each run, since another worker may have finished it meanwhile.
            if hosts.from_leader(run_folder.has_ended):
                continue
            if not hosts.on_all(not signals.stop_requested()):
                raise signals.interruption()
            title = f"[{number}/{len(runs)}] {run.id}"
            siblings = None
            if run.branched:
                siblings = [folder.run(name) for name in known if known[name].trunk == run.trunk and name != run.id]
            try:
                result = pretrain(spec, open_store(folder.tokens(spec.data)), run_folder, execution, title, siblings)
            except Exception as error:
                run_folder.report_failure(error)
                raise
            size = f"{format_count(run.params)} parameters, {format_count(spec.tokens)} tokens"
            if result["status"] == "done":
                loss = result["validation"][spec.data.main_validation]["loss"]
                log.info("%s  %s: loss %.4f in %.1f s", title, size, loss, result["seconds"])
            else:
                log.warning("%s  %s: diverged (%s)", title, size, result["reason"])
