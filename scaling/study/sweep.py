"""Carries a study out. Each stage does only what is missing, so the whole can be run again at any time."""

import functools
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_args

from scaling import plugins
from scaling.data.held_out import describe_leak
from scaling.data.prepare import Preparation
from scaling.data.store import TokenStore
from scaling.errors import InputError
from scaling.io import storage
from scaling.runs.comparability import differ_in_validation, made_from, some
from scaling.runs.planned import PlannedRun, distinct
from scaling.runs.provenance import Fingerprint
from scaling.study import follow_ups
from scaling.study.comparison import ScoreJob
from scaling.study.corpora import find_corpora, note_moves
from scaling.study.definition import Study
from scaling.study.folder import Plan, StudyFolder
from scaling.study.plan import planners, runs_of
from scaling.study.repeats import Pools, check_repeats
from scaling.study.score_plan import generated_task, plan_units
from scaling.study.staleness import SetAside, Stale, Staleness, choice
from scaling.train.fingerprint import run_fingerprint

if TYPE_CHECKING:
    from scaling.study.score_worker import Inputs

log = logging.getLogger(__name__)


@dataclass
class Sweep:
    study: Study
    base: str  # where the study's relative paths start
    folder: StudyFolder
    stale: Stale = "stop"
    only: Collection[str] = ()  # the ids of the runs and units to do; by default, all

    def __post_init__(self) -> None:
        if self.stale not in get_args(Stale):
            raise InputError(f"`stale` is stop, keep or redo, not {self.stale!r}")
        self._planners = planners(self.study, self.base)
        self._planned, self._set_aside = runs_of(self._planners), SetAside(self.folder)
        self._staleness = Staleness(self.folder, self.stale)
        self.plan = self._plan(self._planned)  # `prepare` adds the runs that the results so far call for

    def _plan(self, runs: Sequence[PlannedRun]) -> Plan:
        return Plan(
            self.study.title,
            runs,
            plan_units(self.study, self.base, runs),
            tuple(self.study.tune),
            self.study.model_dump(include={"law"})["law"],
        )

    def _is_asked_for(self, name: str) -> bool:
        return not self.only or name in self.only

    @functools.cached_property
    def _inputs(self) -> Inputs:
        from scaling.study.score_worker import Inputs

        return Inputs(self.folder)

    @functools.cached_property
    def _corpora(self) -> dict[str, Preparation]:
        """Refuses all that can be refused without reading the corpus, and changes nothing."""
        corpora = find_corpora(self._planners, self.base, self.folder)
        if moved := {key: found.data for key, found in corpora.items() if found.data.digest() != key}:
            log.info("The corpus has moved, and is the same. Its runs keep their ids, and its first path.")
            self._planners = planners(self.study, self.base, moved)
            self._planned = runs_of(self._planners)
            self.plan = self._plan(self._planned)
        self.folder.check(self.plan)
        if self.study.law:
            from scaling.laws.forms import find_law

            find_law(self.study.law.name)
        known = self.plan.ids | self._plan([*self._planned, *self._earlier_follow_ups]).ids
        if unknown := sorted(set(self.only) - known):
            raise InputError(f"the study has no run {some(unknown)}; `scaling plan --out DIR` lists the ids")
        for unit in self.plan.units:
            if not unit.is_generated:
                self._inputs.inputs(unit)  # refuses faulty data, and a model that does not open
        if specs := [run.spec for run in self._to_train() if plugins.used(run.spec.parts)]:
            from scaling.train.plugin_checks import check_plugins

            check_plugins(specs)
        return corpora

    def _to_train(self) -> list[PlannedRun]:
        return [
            run for run in (self._planned if self.stale == "redo" else self.pending()) if self._is_asked_for(run.id)
        ]

    @functools.cached_property
    def _earlier_follow_ups(self) -> list[PlannedRun]:
        runs = self.folder.read().runs if self.folder.is_study() else ()
        return [run for run in runs if run.labels.keys() & {"added", "forecast"}]

    def _store(self, preparation: Preparation) -> TokenStore:
        if not TokenStore.exists(path := self.folder.tokens(preparation.data)):
            preparation.build(path)
            return TokenStore.open(path)
        store = TokenStore.open(path)
        runs = [run for run in (*self._planned, *self._earlier_follow_ups) if run.spec.data == preparation.data]
        if self.stale == "redo" and not any(self._is_asked_for(run.id) for run in runs):
            store.check()
            return store
        if changed := preparation.changed_since(store):
            cause = f"the corpus has changed since runs in {self.folder.path} were trained: {some(changed)}"
        else:
            store.check()
            leak = describe_leak(store)
            cause = (
                f"the runs in {self.folder.path} have tokens from an earlier release, in which {leak}" if leak else ""
            )
        stamps, name = preparation.stamps() if changed else {}, f"tokens/{preparation.data.digest()[:12]}"
        now = Fingerprint({file: stamps.get(file, "") for file in changed})
        if not self._staleness.objects_to(name, {"the tokens": store.digest}, now, cause):
            store.check()
            return store
        if self.stale == "stop" and any(self.folder.run(run.id).description() for run in runs):
            raise InputError(f"{cause}. {choice('train again on new tokens', 'go on with the old tokens')}")
        return self._build_beside(preparation)

    def _build_beside(self, preparation: Preparation) -> TokenStore:
        """The store that it replaces stays for now, since the command may still be refused."""
        preparation.build(path := f"{self.folder.tokens(preparation.data)}-new")
        return TokenStore.open(path)

    def _agree_on_validation(self, corpora: Sequence[Preparation], stores: dict[str, TokenStore]) -> None:
        """A variant that is tokenized now may hold out other text than those of an earlier release or corpus did."""
        cause = f"the variants in {self.folder.path} are scored on different text, so their losses do not compare"
        made = {key: store.digest for key, store in stores.items()}
        if not self._staleness.objects_to("the validation text", made, Fingerprint(), cause):
            return
        self._staleness.forget(["the validation text"])
        if self.stale == "redo" and not self.only:
            for found in corpora:
                if not stores[key := found.data.digest()].passage_bytes:
                    stores[key] = self._build_beside(found)
        if differ_in_validation(stores.values()):
            raise InputError(f"{cause}. {choice('train all of them again, with no --run', 'go on')}")

    def _stale_runs(self, runs: Sequence[PlannedRun], stores: dict[str, TokenStore]) -> list[str]:
        work = {
            run.id: (made_from(made), run_fingerprint(run.spec, store, made))
            for run in runs
            if (store := stores.get(run.spec.data.digest())) and (made := self.folder.run(run.id).description())
        }
        return self._staleness.find("runs", work)

    def _settle_runs(self, runs: Sequence[PlannedRun]) -> list[str]:
        """Gives the stale runs that stay, since they were not asked for."""
        stale = self._stale_runs(runs, self._stores)
        self._set_aside.runs(redone := list(filter(self._is_asked_for, stale)))
        self._staleness.forget(redone)
        return [name for name in stale if name not in redone]

    def _settle_units(self, units: Sequence[ScoreJob]) -> None:
        for unit in units:
            self._inputs.inputs(unit)  # the generated task can be checked only now
        started = [(unit, about) for unit in units if (about := self.folder.unit_record(unit.id))]
        work = {unit.id: (about["inputs"], self._inputs.fingerprint(unit)) for unit, about in started}
        self._set_aside.units(redone := list(filter(self._is_asked_for, self._staleness.find("scores", work))))
        self._staleness.forget([*redone, *(unit.id for unit in units if unit.id not in work)])

    @functools.cached_property
    def _stores(self) -> dict[str, TokenStore]:
        """By the digest of their settings. Whatever they make the command refuse, it refuses before it replaces one."""
        from scaling.study.score_table import record_old_table

        corpora = self.check_sources()
        stores = {found.data.digest(): self._store(found) for found in corpora.values()}
        if differ_in_validation(stores.values()):
            self._agree_on_validation(list(corpora.values()), stores)
        pools = {key: store.train_tokens for key, store in stores.items()}
        pools |= {key: pools[found.data.digest()] for key, found in corpora.items()}
        check_repeats(self.study, self.base, self._planned, pools)
        self._stale_runs(self._planned, stores)
        task_files = generated_task(self.study, self._planned, stores)

        record_old_table(self.folder)
        note_moves(corpora, self.folder)
        for found in corpora.values():
            if (store := stores[key := found.data.digest()]).folder != (path := self.folder.tokens(found.data)):
                self._set_aside.tokens(path)
                storage.move(store.folder, path)
                stores[key] = TokenStore.open(path)
        for name, content in task_files.items():
            storage.write_bytes(self.folder.file(name), content)
        return stores

    def check_sources(self) -> dict[str, Preparation]:
        """Finds the corpus's files, and only then marks the output folder as this study's."""
        corpora = self._corpora
        self.folder.reserve(self.plan)
        return corpora

    def prepare_share(self, index: int, count: int) -> None:
        """One of `count` jobs that tokenize a corpus together. The last to end makes the store whole."""
        for preparation in self.check_sources().values():
            if not TokenStore.exists(path := self.folder.tokens(preparation.data)):
                preparation.build(path, index, count)

    def prepare(self) -> None:
        """Tokenizes, refuses all that can be refused before any training, and records the plan."""
        pools: Pools = {key: store.train_tokens for key, store in self._stores.items()}
        earlier = [run for run in self._earlier_follow_ups if self.stale == "redo" or run.id in self.only]
        if self._settle_runs([*self._planned, *earlier]) or any(run.id in self.only for run in earlier):
            later = self._earlier_follow_ups  # stale losses must not call for new runs
        else:
            later = follow_ups.bracketing(self._planners, self.folder, pools, self._settle_runs)
            targets = follow_ups.forecast_targets(self._planners, [*self._planned, *later], self.folder, pools)
            self._settle_runs(targets)
            later += targets
        self.plan = self._plan([*self._planned, *later])
        self._settle_units(self.plan.units)
        self._staleness.save(self.plan.ids)
        self.folder.write(self.plan)

    def pending(self) -> list[PlannedRun]:
        return [run for run in distinct(self.plan.runs) if not self.folder.run(run.id).has_ended()]

    def train(self) -> None:
        """Prepares, then does what has no result: runs, then those that they call for, then evaluations.

        Every process of a job calls this.
        """
        from scaling.devices import hosts
        from scaling.study import train_worker

        execution, taken = self.study.execution, set[str]()

        def check() -> None:
            self._corpora  # noqa: B018
            train_worker.check_fit(self._to_train(), execution)

        hosts.from_leader(check)
        while True:
            hosts.from_leader(self.prepare)
            plan = self.folder.read()
            fresh = [run.id for run in distinct(plan.runs) if run.id not in taken and self._is_asked_for(run.id)]
            if not hosts.from_leader(lambda: [name for name in fresh if not self.folder.run(name).has_ended()]):  # noqa: B023
                break
            train_worker.train_runs(self.folder, plan, fresh, execution)
            taken.update(fresh)
        if units := [unit for unit in plan.units if self._is_asked_for(unit.id)]:
            from scaling.study.score_worker import run_units

            run_units(self._inputs, units, execution)
