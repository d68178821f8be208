"""Carries a study out. Each stage does only what is missing, so the whole can be run again at any time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scaling import provenance, storage
from scaling.accounting import count_parameters
from scaling.config import DataConfig
from scaling.data.batches import TrainingRows
from scaling.data.prepare import Preparation
from scaling.data.store import TokenStore
from scaling.errors import InputError
from scaling.study.definition import Study
from scaling.study.folder import StudyFolder
from scaling.study.plan import PlannedRun, check_repeats, plan_runs
from scaling.units import format_count

log = logging.getLogger(__name__)

Stale = Literal["stop", "keep", "redo"]
_CHOICE = "Run again with `--stale redo` to {redo}, or with `--stale keep` to {keep}."


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


@dataclass
class Sweep:
    study: Study
    base: str  # where the study's relative paths start
    folder: StudyFolder
    stale: Stale = "stop"

    def __post_init__(self) -> None:
        self.runs = plan_runs(self.study, self.base)

    def _runs_on(self, data: DataConfig) -> list[PlannedRun]:
        return [run for run in self.runs if run.spec.data == data]

    def _store(self, preparation: Preparation) -> TokenStore:
        path = self.folder.tokens(preparation.data)
        if not TokenStore.exists(path):
            return preparation.build(path)
        store = TokenStore.open(path)
        changed = preparation.changed_since(store)
        if not changed or self.stale == "keep":
            return store
        if self.stale == "stop" and any(
            self.folder.run(run.id).description() for run in self._runs_on(preparation.data)
        ):
            choice = _CHOICE.format(redo="tokenize and train again", keep="go on with the old tokens")
            raise InputError(
                f"the corpus has changed since runs in {self.folder.path} were trained: {_some(changed)}. {choice}"
            )
        return preparation.build(path)

    def _settle_stale_runs(self, runs: Sequence[PlannedRun], store: TokenStore) -> None:
        now, changes, stale = provenance.code_digests(), set(), []
        for run in runs:
            if before := self.folder.run(run.id).description():
                changed = {
                    name for name in now.keys() | before["code"].keys() if now.get(name) != before["code"].get(name)
                }
                changed |= {"the tokens"} if before["tokens"] != store.digest else set()
                changes |= changed
                stale += [run] if changed else []
        if stale and self.stale == "stop":
            choice = _CHOICE.format(redo="train them again", keep="use them as they are")
            raise InputError(
                f"{len(stale)} runs in {self.folder.path} predate a change to {_some(sorted(changes))}. {choice}"
            )
        for run in stale if self.stale == "redo" else []:
            self.folder.run(run.id).discard()

    def prepare(self) -> None:
        """Tokenizes, and refuses all that can be refused before any training."""
        datas = {run.spec.data.digest(): run.spec.data for run in self.runs}.values()
        preparations = [Preparation(data, self.base, self.folder.path) for data in datas]
        self.folder.reserve(self.study.title, self.runs)
        for preparation in preparations:
            store, runs = self._store(preparation), self._runs_on(preparation.data)
            for context in {run.spec.model.context for run in runs}:
                rows = TrainingRows(store, preparation.data.shares, context, seed=0).pool_rows
                check_repeats([run for run in runs if run.spec.model.context == context], [n * context for n in rows])
            self._settle_stale_runs(runs, store)
        self.folder.write(self.study.title, self.runs)

    def pending(self, only: Sequence[str] = ()) -> list[PlannedRun]:
        if unknown := sorted(set(only) - {run.id for run in self.runs}):
            raise InputError(f"the study has no run {_some(unknown)}; `scaling plan` lists the ids")
        chosen = [run for run in self.runs if not only or run.id in only]
        return [run for run in chosen if not storage.exists(self.folder.run(run.id).file("result.json"))]

    def train(self, only: Sequence[str] = ()) -> None:
        """Prepares, then trains the runs that have no result. Every process of a job calls this."""
        from scaling import hosts
        from scaling.backend import use_compilation_cache
        from scaling.layout import choose_layout
        from scaling.train.pretrain import pretrain
        from scaling.train.setup import this_machine

        hosts.connect()
        use_compilation_cache()
        for run in self.pending(only):
            spec = run.spec
            choose_layout(
                spec.model, spec.optimizer.name, spec.batch, self.study.execution, this_machine(spec.precision)
            )
        hosts.from_leader(self.prepare)
        for number, run in enumerate(self.runs, 1):
            # Asked anew for each run, since another worker may have finished it meanwhile.
            if (only and run.id not in only) or not hosts.from_leader(lambda run=run: bool(self.pending([run.id]))):  # type: ignore[misc]
                continue
            spec, store = run.spec, TokenStore.open(self.folder.tokens(run.spec.data))
            size = f"{format_count(count_parameters(spec.model).total)} parameters, {format_count(spec.tokens)} tokens"
            title = f"[{number}/{len(self.runs)}] {run.id}"
            result = pretrain(spec, store, self.folder.run(run.id), self.study.execution, title)
            if result["status"] == "done":
                loss = result["validation"][spec.data.main_validation]["loss"]
                log.info("%s  %s: loss %.4f in %.1f s", title, size, loss, result["seconds"])
            else:
                log.warning("%s  %s: diverged, since %s", title, size, result["reason"])
