"""Trains runs whose tokens are ready. Every process of a job calls this with the same runs."""

import contextlib
import functools
import logging
import os
from collections.abc import Sequence

import jax

from scaling.config import Execution
from scaling.data.store import TokenStore
from scaling.devices import hosts, signals
from scaling.devices.backend import use_compilation_cache
from scaling.io.numbers import format_count
from scaling.io.threads import map_ahead
from scaling.runs.planned import PlannedRun
from scaling.spec.placement import choose_placement
from scaling.study.folder import Plan, StudyFolder
from scaling.train.pretrain import pretrain
from scaling.train.programs import compile_run
from scaling.train.setup import this_machine

log = logging.getLogger(__name__)

_COMPILED_AHEAD = 6  # runs; fewer than `shared_trainer` keeps


def check_fit(runs: Sequence[PlannedRun], execution: Execution) -> None:
    """Refuses now, and not hours into a sweep, a run that this machine cannot hold."""
    for spec in (run.spec for run in runs):
        choose_placement(spec.model, spec.optimizer.name, spec.batch, execution, this_machine(spec.precision))


def train_runs(folder: StudyFolder, plan: Plan, ids: Sequence[str], execution: Execution) -> None:
    use_compilation_cache()
    open_store = functools.cache(TokenStore.open)
    known = {run.id: run for run in plan.runs}
    runs = [known[name] for name in ids if name in known]

    def compiled(run: PlannedRun) -> PlannedRun:
        # The processes of a job compile together, in one order. A fault here shows again when the run starts.
        if jax.process_count() == 1 and not signals.stop_requested() and not folder.run(run.id).has_ended():
            with contextlib.suppress(Exception):
                compile_run(run.spec, open_store(folder.tokens(run.spec.data)), execution)
        return run

    # Small models compile for as long as they train, so the next ones compile meanwhile.
    threads = max(1, min(_COMPILED_AHEAD, (os.cpu_count() or 1) // 4))
    with signals.deferred(), contextlib.closing(map_ahead(compiled, runs, _COMPILED_AHEAD, threads)) as ready:
        for number, run in enumerate(ready, 1):
            spec, run_folder = run.spec, folder.run(run.id)
            # Asked anew for each run, since another worker may have finished it meanwhile.
            if hosts.from_leader(run_folder.has_ended):
                continue
            hosts.stop_if_asked()
            title = f"[{number}/{len(runs)}] {run.id}"
            siblings = None
            if run.branched:
                siblings = [folder.run(name) for name in known if known[name].trunk == run.trunk and name != run.id]
            result = pretrain(spec, open_store(folder.tokens(spec.data)), run_folder, execution, title, siblings)
            size = f"{format_count(run.params)} parameters, {format_count(spec.tokens)} tokens"
            if result["status"] == "done":
                loss = result["validation"][spec.data.main_validation]["loss"]
                log.info("%s  %s: loss %.4f in %.1f s", title, size, loss, result["seconds"])
            else:
                log.warning("%s  %s: diverged (%s)", title, size, result["reason"])
        hosts.stop_if_asked()
