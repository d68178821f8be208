"""Carries a study out. Each stage does only what is missing, so the whole can be run again at any time."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from scaling import provenance, storage
from scaling.config import DataConfig
from scaling.data.prepare import Preparation
from scaling.data.store import TokenStore
from scaling.errors import InputError
from scaling.records import RunFolder
from scaling.study import follow_ups
from scaling.study.comparison import Unit
from scaling.study.definition import Study
from scaling.study.folder import Plan, StudyFolder
from scaling.study.plan import PlannedRun, distinct, planners, runs_of
from scaling.study.repeats import Pools, check_repeats
from scaling.study.units import plan_units, write_generated_task

if TYPE_CHECKING:
    from scaling.study.scoring import Inputs

log = logging.getLogger(__name__)

Stale = Literal["stop", "keep", "redo"]
_CHOICE = "Run again with `--stale redo` to {redo}, or with `--stale keep` to {keep}."
Digests = Mapping[str, str]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


@dataclass
class Sweep:
    study: Study
    base: str  # where the study's relative paths start
    folder: StudyFolder
    stale: Stale = "stop"

    def __post_init__(self) -> None:
        self._planners = planners(self.study, self.base)
        self._planned, self._has_task = runs_of(self._planners), False
        self.plan = self._plan(self._planned)  # `prepare` adds the runs that the results so far call for

    def _plan(self, runs: Sequence[PlannedRun]) -> Plan:
        return Plan(self.study.title, runs, plan_units(self.study, self.base, runs), tuple(self.study.tune))

    def _store(self, preparation: Preparation) -> TokenStore:
        path = self.folder.tokens(preparation.data)
        if not TokenStore.exists(path):
            preparation.build(path)
        store = TokenStore.open(path)
        changed = preparation.changed_since(store)
        if not changed or self.stale == "keep":
            return store
        runs = (run for run in self._planned if run.spec.data == preparation.data)
        if self.stale == "stop" and any(self.folder.run(run.id).description() for run in runs):
            choice = _CHOICE.format(redo="tokenize and train again", keep="go on with the old tokens")
            raise InputError(
                f"the corpus has changed since runs in {self.folder.path} were trained: {_some(changed)}. {choice}"
            )
        preparation.build(path)
        return TokenStore.open(path)

    def _settle(self, kind: str, work: Sequence[tuple[RunFolder, Digests, Digests]]) -> None:
        """`work` has a folder, what its content was made from, and what it would be made from now."""
        changes = {
            folder: {name for name in before.keys() | now.keys() if before.get(name) != now.get(name)}
            for folder, before, now in work
            if before != now
        }
        if changes and self.stale == "stop":
            changed = _some(sorted(set().union(*changes.values())))
            choice = _CHOICE.format(redo="do them again", keep="use them as they are")
            raise InputError(f"{len(changes)} {kind} in {self.folder.path} predate a change to {changed}. {choice}")
        for folder in changes if self.stale == "redo" else []:
            folder.discard()

    def _settle_runs(self, runs: Sequence[PlannedRun], store: Callable[[DataConfig], TokenStore]) -> None:
        started = [(run, made) for run in runs if (made := self.folder.run(run.id).description())]
        now = provenance.code_digests()
        self._settle(
            "runs",
            [
                (
                    self.folder.run(run.id),
                    made["code"] | {"the tokens": made["tokens"]},
                    now | {"the tokens": store(run.spec.data).digest},
                )
                for run, made in started
            ],
        )

    @functools.cached_property
    def _inputs(self) -> "Inputs":
        from scaling.study.scoring import Inputs

        return Inputs(self.folder)

    def _settle_units(self, units: Sequence[Unit]) -> None:
        from scaling.study import scoring

        now = {unit.id: self._inputs.digests(unit) for unit in units}  # this also refuses a task whose data is faulty
        records = {unit.id: self.folder.unit(unit.id).file(scoring.RECORD) for unit in units}
        started = {name: storage.read_json(path)["inputs"] for name, path in records.items() if storage.exists(path)}
        self._settle("scores", [(self.folder.unit(name), before, now[name]) for name, before in started.items()])

    def check_sources(self) -> list[Preparation]:
        """Finds the corpus's files, and only then marks the output folder as this study's."""
        datas = {planner.data.digest(): planner.data for planner in self._planners}.values()
        preparations = [Preparation(data, self.base, self.folder.path) for data in datas]
        self.folder.reserve(self.plan)
        return preparations

    def prepare_share(self, index: int, count: int) -> None:
        """One of `count` jobs that tokenize a corpus together. The last to end makes the store whole."""
        for preparation in self.check_sources():
            if not TokenStore.exists(path := self.folder.tokens(preparation.data)):
                preparation.build(path, index, count)

    def prepare(self) -> None:
        """Tokenizes, refuses all that can be refused before any training, and records the plan."""
        stores = {preparation.data.digest(): self._store(preparation) for preparation in self.check_sources()}
        pools: Pools = {key: store.train_tokens for key, store in stores.items()}
        check_repeats(self.study, self.base, self._planned, pools)
        settle = functools.partial(self._settle_runs, store=lambda data: stores[data.digest()])
        settle(self._planned)
        added = follow_ups.bracketing(self._planners, self.folder, pools, settle)
        settle(targets := follow_ups.forecast_targets(self._planners, [*self._planned, *added], self.folder, pools))
        self.plan = self._plan([*self._planned, *added, *targets])
        if self.plan.units:
            if not self._has_task:
                write_generated_task(self.study, self.plan.runs, self.folder)
                self._has_task = True
            self._settle_units(self.plan.units)
        self.folder.write(self.plan)

    def pending(self) -> list[PlannedRun]:
        return [run for run in distinct(self.plan.runs) if not self.folder.run(run.id).has_ended()]

    def train(self, only: Sequence[str] = ()) -> None:
        """Prepares, then does what has no result: runs, then those that they call for, then evaluations.

        Every process of a job calls this.
        """
        from scaling import hosts
        from scaling.study import worker

        hosts.connect()
        execution, taken = self.study.execution, set[str]()
        worker.check_fit([run for run in self.pending() if not only or run.id in only], execution)
        while True:
            hosts.from_leader(self.prepare)
            plan = self.folder.read()
            if unknown := sorted(set(only) - plan.ids):
                raise InputError(f"the study has no run {_some(unknown)}; `scaling plan` lists the ids")
            fresh = [run.id for run in distinct(plan.runs) if run.id not in taken and (not only or run.id in only)]
            if not hosts.from_leader(lambda: [name for name in fresh if not self.folder.run(name).has_ended()]):  # noqa: B023
                break
            worker.train_runs(self.folder, plan, fresh, execution)
            taken.update(fresh)
        if plan.units:
            from scaling.study.scoring import run_units

            run_units(self._inputs, [unit for unit in plan.units if not only or unit.id in only], execution)
