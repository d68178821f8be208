"""Carries a study out. Each stage does only what is missing, so the whole can be run again at any time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scaling import provenance
from scaling.config import DataConfig
from scaling.data.prepare import Preparation
from scaling.data.store import TokenStore
from scaling.errors import InputError
from scaling.study.definition import Study
from scaling.study.folder import StudyFolder
from scaling.study.plan import PlannedRun, check_repeats, plan_runs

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
            preparation.build(path)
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
        preparation.build(path)
        return TokenStore.open(path)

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

    def check_sources(self) -> list[Preparation]:
        """Finds the corpus's files, and only then marks the output folder as this study's."""
        datas = {run.spec.data.digest(): run.spec.data for run in self.runs}.values()
        preparations = [Preparation(data, self.base, self.folder.path) for data in datas]
        self.folder.reserve(self.study.title, self.runs)
        return preparations

    def prepare_share(self, index: int, count: int) -> None:
        """One of `count` jobs that tokenize a corpus together. The last to end makes the store whole."""
        for preparation in self.check_sources():
            if not TokenStore.exists(path := self.folder.tokens(preparation.data)):
                preparation.build(path, index, count)

    def prepare(self) -> None:
        """Tokenizes, and refuses all that can be refused before any training."""
        for preparation in self.check_sources():
            store, runs = self._store(preparation), self._runs_on(preparation.data)
            check_repeats(self.study, self.base, runs, store.train_tokens)
            self._settle_stale_runs(runs, store)
        self.folder.write(self.study.title, self.runs)

    def pending(self, only: Sequence[str] = ()) -> list[PlannedRun]:
        if unknown := sorted(set(only) - {run.id for run in self.runs}):
            raise InputError(f"the study has no run {_some(unknown)}; `scaling plan` lists the ids")
        return [run for run in self.runs if (not only or run.id in only) and not self.folder.run(run.id).has_ended()]

    def train(self, only: Sequence[str] = ()) -> None:
        """Prepares, then trains the runs that have no result. Every process of a job calls this."""
        from scaling import hosts
        from scaling.study import worker

        hosts.connect()
        worker.check_fit(self.pending(only), self.study.execution)
        hosts.from_leader(self.prepare)
        chosen = [run for run in self.runs if not only or run.id in only]
        worker.train_runs(self.folder, chosen, self.study.execution)
