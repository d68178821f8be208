"""Refuses runs that would take more epochs than `data.max_epochs` allows."""

import math
from collections.abc import Mapping, Sequence

from scaling.errors import InputError
from scaling.io.numbers import format_count, number
from scaling.runs.planned import PlannedRun
from scaling.study.definition import Study
from scaling.study.plan import plan_runs

Pools = Mapping[str, Sequence[int]]  # `TokenStore.train_tokens` of each corpus, by the digest of its data settings


def _pools(run: PlannedRun, pools: Pools) -> Sequence[int]:
    return pools[run.spec.data.digest()]


def too_long(runs: Sequence[PlannedRun], pools: Pools) -> list[PlannedRun]:
    def epochs(run: PlannedRun) -> float:  # the last tokens of a source, which do not fill a sequence, are never read
        return run.passes([max(1, tokens - run.spec.model.context) for tokens in _pools(run, pools)])

    return [run for run in runs if epochs(run) > run.max_epochs]


def _suggest_shorter(study: Study, base: str, pools: Pools) -> str:
    """An option that makes the runs fit the corpus. Smaller budgets get other model sizes, so each is planned again."""
    key = "budgets" if study.budgets else "tokens"
    for steps in range(1, 80):
        values = tuple(float(f"{value / 1.5**steps:.2g}") for value in getattr(study, key))
        try:
            shorter = study.model_copy(update={key: values if study.budgets else tuple(map(math.ceil, values))})
            if not too_long(plan_runs(shorter, base), pools):
                listed = ", ".join(map(number, values))
                return f"--set '{key}=[{listed}]'"
        except InputError:
            break
    return "smaller models and batches"


def check_repeats(study: Study, base: str, runs: Sequence[PlannedRun], pools: Pools) -> None:
    if not (over := too_long(runs, pools)):
        return
    worst = max(over, key=lambda run: run.passes(_pools(run, pools)))
    epochs, size = worst.passes(_pools(worst, pools)), format_count(sum(_pools(worst, pools)))
    if (unique := worst.spec.unique_tokens) and unique < worst.spec.tokens:
        raise InputError(
            f"data.unique_tokens is {format_count(unique)}, but a source is too small to supply its share of that. "
            f"The whole corpus has {size} tokens"
        )
    raise InputError(
        f"{len(over)} of {len(runs)} runs would repeat data, which distorts a scaling law: the longest reads "
        f"{format_count(worst.spec.tokens)} tokens, or {epochs:.3g} epochs of a source, and the corpus has "
        f"{size}. Add text, shorten the runs with {_suggest_shorter(study, base, pools)}, "
        f"or allow it with --set data.max_epochs={math.floor(epochs) + 1}"
    )
