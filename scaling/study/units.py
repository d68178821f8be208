"""Which evaluations and fine-tunes a study's runs get, and the data of its generated task."""

import collections
from collections.abc import Sequence

from scaling.study.comparison import CONTINUATION, Unit
from scaling.study.definition import Study
from scaling.study.folder import StudyFolder
from scaling.study.plan import PlannedRun


def _generated(study: Study, runs: Sequence[PlannedRun]) -> tuple[str, int] | None:
    """The folder of the `continuation` task, and the tokens of an item. All runs get the same items."""
    if not (runs and study.compare and any(each.task.lower() == CONTINUATION.name for each in study.compare.tasks)):
        return None
    from scaling.study.continuation import item_tokens

    tokens = item_tokens(min(run.spec.model.context for run in runs), study.compare.most_shots)
    return f"tasks/{CONTINUATION.name}-{runs[0].spec.data.digest()[:12]}-{tokens}", tokens


def plan_units(study: Study, base: str, runs: Sequence[PlannedRun]) -> list[Unit]:
    if not study.compare:
        return []
    groups = collections.defaultdict(list)
    for run in runs:
        groups[run.labels.get("variant"), run.budget or run.params].append(run.id)
    generated = _generated(study, runs)
    return study.compare.units(base, list(groups.values()), generated and generated[0])


def write_generated_task(study: Study, runs: Sequence[PlannedRun], folder: StudyFolder) -> None:
    if generated := _generated(study, runs):
        from scaling.data.store import TokenStore
        from scaling.study.continuation import write_continuation

        data = runs[0].spec.data
        write_continuation(
            folder.file(generated[0]), TokenStore.open(folder.tokens(data)), data.main_validation, generated[1]
        )
