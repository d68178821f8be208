"""A study's corpora and their token stores: finding them where they have moved, and knowing when a store is stale."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from scaling.config import DataConfig
from scaling.data.held_out import leaked_share
from scaling.data.prepare import Preparation
from scaling.data.store import TokenStore
from scaling.errors import InputError
from scaling.study.folder import StudyFolder
from scaling.study.plan import Planner

NOTABLE_LEAK = 0.01  # of the validation text. Nearly every corpus shares a little boilerplate with it


def _without_paths(data: DataConfig) -> dict[str, Any]:
    sources = {"__all__": {"path"}}
    return data.model_dump(exclude={"sources": sources, "validation": sources, "tokenizer": {"path"}})


def find_corpora(planners: Sequence[Planner], base: str, folder: StudyFolder) -> dict[str, Preparation]:
    """By the digest of each variant's data settings.

    A run's id covers its corpus's path. So where the folder's runs were trained on the very same files under other
    paths, the preparation keeps their settings, and they keep their ids.
    """
    named = {planner.data.digest(): planner.data for planner in planners}
    earlier = {run.spec.data.digest(): run.spec.data for run in (folder.read().runs if folder.is_study() else ())}
    unclaimed = [data for key, data in earlier.items() if key not in named and TokenStore.exists(folder.tokens(data))]

    def find(data: DataConfig) -> Preparation:
        for old in unclaimed if data.digest() not in earlier else ():
            if _without_paths(old) == _without_paths(data) and bool(old.tokenizer.path) == bool(data.tokenizer.path):
                preparation = Preparation(old, base, folder.path, moved=data)
                if not preparation.changed_since(TokenStore.open(folder.tokens(old))):
                    unclaimed.remove(old)
                    return preparation
        return Preparation(data, base, folder.path)

    return {key: find(data) for key, data in named.items()}


def describe_leak(store: TokenStore) -> str | None:
    """For a store that was made before validation passages were kept out of training."""
    shares = {name: leaked_share(store, name) for name in store.validation}
    if leaks := [
        f"{share:.0%} of the validation set {name!r}" for name, share in shares.items() if share >= NOTABLE_LEAK
    ]:
        return f"at least {' and '.join(leaks)} is in the training text too, so the losses on it are too low"
    return None


def describe_leaks(stores: Iterable[TokenStore | None]) -> Iterator[str]:
    for store in {store.folder: store for store in stores if store}.values():
        with contextlib.suppress(InputError):  # a fit needs no shards, which may have been removed to save room
            if leak := describe_leak(store):
                yield f"In these tokens from an earlier release, {leak}. `--stale redo` trains again without that text."
