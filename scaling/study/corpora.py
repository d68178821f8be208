"""A study's corpora and their token stores: finding them where they have moved, and knowing when a store is stale."""

from collections.abc import Mapping, Sequence
from typing import Any

from scaling.config import DataConfig
from scaling.data.prepare import Preparation
from scaling.data.store import TokenStore
from scaling.io import storage
from scaling.study.folder import StudyFolder
from scaling.study.plan import Planner


def _without_paths(data: DataConfig) -> dict[str, Any]:
    sources = {"__all__": {"path"}}
    return data.model_dump(exclude={"sources": sources, "validation": sources, "tokenizer": {"path"}})


def _move_note(folder: StudyFolder, key: str, old: DataConfig) -> str:
    return folder.file("moved", f"{old.digest()[:12]}-{key[:12]}")


def note_moves(corpora: Mapping[str, Preparation], folder: StudyFolder) -> None:
    """From now on, a change to the files at their new place is a change to the same corpus."""
    for key, found in corpora.items():
        if key != found.data.digest():
            storage.create(_move_note(folder, key, found.data), b"")


def find_corpora(planners: Sequence[Planner], base: str, folder: StudyFolder) -> dict[str, Preparation]:
    """By the digest of each variant's data settings.

    A run's id covers its corpus's path. So where the folder's runs were trained on the very same files under other
    paths, the preparation keeps their settings, and they keep their ids.
    """
    named = {planner.data.digest(): planner.data for planner in planners}
    earlier = {run.spec.data.digest(): run.spec.data for run in (folder.read().runs if folder.is_study() else ())}
    unclaimed = [data for key, data in earlier.items() if key not in named]

    def find(data: DataConfig) -> Preparation:
        for old in unclaimed if data.digest() not in earlier else ():
            if _without_paths(old) == _without_paths(data) and bool(old.tokenizer.path) == bool(data.tokenizer.path):
                preparation, tokens = Preparation(old, base, folder.path, moved=data), folder.tokens(old)
                is_known = storage.exists(_move_note(folder, data.digest(), old))
                if is_known or (TokenStore.exists(tokens) and not preparation.changed_since(TokenStore.open(tokens))):
                    unclaimed.remove(old)
                    return preparation
        return Preparation(data, base, folder.path)

    return {key: find(data) for key, data in named.items()}
