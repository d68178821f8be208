"""Which evaluations and fine-tunes a study's runs get, and the data of its generated task."""

import collections
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from scaling.runs.planned import PlannedRun
from scaling.study.comparison import CONTINUATION, ScoreJob
from scaling.study.definition import Study

if TYPE_CHECKING:
    from scaling.data.store import TokenStore


def _generated(study: Study, runs: Sequence[PlannedRun]) -> tuple[str, int] | None:
    """The folder of the `continuation` task, and the tokens of an item. All runs get the same items."""
    if not (runs and study.compare and any(each.task.lower() == CONTINUATION.name for each in study.compare.tasks)):
        return None
    from scaling.evaluate.continuation import item_tokens

    tokens = item_tokens(min(run.spec.model.context for run in runs), study.compare.most_shots)
    return f"tasks/{CONTINUATION.name}-{runs[0].spec.data.digest()[:12]}-{tokens}", tokens


def plan_units(study: Study, base: str, runs: Sequence[PlannedRun]) -> list[ScoreJob]:
    if not study.compare:
        return []
    groups = collections.defaultdict(list)
    for run in runs:
        groups[run.labels.get("variant"), run.budget or run.params].append(run.id)
    generated = _generated(study, runs)
    return study.compare.units(base, list(groups.values()), generated and generated[0])


def generated_task(study: Study, runs: Sequence[PlannedRun], stores: Mapping[str, TokenStore]) -> dict[str, bytes]:
    """The content of its files, by their paths within the study's folder."""
    if not (generated := _generated(study, runs)):
        return {}
    from scaling.evaluate.continuation import continuation_files

    data, (place, tokens) = runs[0].spec.data, generated
    files = continuation_files(stores[data.digest()], data.main_validation, tokens)
    return {f"{place}/{name}": content for name, content in files.items()}
