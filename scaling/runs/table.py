"""The tables of a study's runs and tokenizers, from the records in its folder."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from scaling.data.store import TokenStore
from scaling.runs.comparability import comparability_warnings
from scaling.runs.planned import PlannedRun, trained_tokens
from scaling.runs.pretrained import StudyRuns
from scaling.runs.records import Record

log = logging.getLogger(__name__)

_FIRST = "run status budget params params_nonembed tokens flops loss perplexity bits_per_byte".split()  # noqa: SIM905


def _scores(result: Record, main: str) -> dict[str, Any]:
    sets = result.get("validation", {})
    scores = {"seconds": result.get("seconds"), "reason": result.get("reason")}
    if first := sets.get(main):
        scores |= {
            "loss": first["loss"],
            "perplexity": math.exp(first["loss"]),
            "bits_per_byte": first["bits_per_byte"],
        }
    if len(sets) > 1:
        scores |= {f"{key}_{name}": found[key] for name, found in sets.items() for key in ("loss", "bits_per_byte")}
    return scores


def _stores_by_run(folder: StudyRuns, runs: Sequence[PlannedRun]) -> dict[str, TokenStore | None]:
    opened = functools.cache(lambda path: TokenStore.open(path) if TokenStore.exists(path) else None)
    return {run.id: opened(folder.tokens(run.spec.data)) for run in runs}


def stores_of(folder: StudyRuns, runs: Sequence[PlannedRun]) -> list[TokenStore]:
    """Each once, and only those that exist."""
    return list({store.folder: store for store in _stores_by_run(folder, runs).values() if store}.values())


def _tokenizer(store: TokenStore) -> str:
    return f"{store.vocab} ({store.tokenizer_sha256[:6]})"


def on_other_tokens(folder: StudyRuns, runs: Sequence[PlannedRun]) -> set[str]:
    """Where finished runs of one corpus had different tokens, their losses do not compare. Today's tokens count."""
    groups: dict[str, dict[str, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for run in runs:
        if folder.run(run.id).has_ended() and (made := folder.run(run.id).description()):
            groups[run.spec.data.digest()][made["tokens"]].append(run.id)
    current = {store.digest for store in stores_of(folder, runs)}
    ranked = (
        sorted(group.items(), key=lambda item: (item[0] not in current, -len(item[1]))) for group in groups.values()
    )
    return {run for versions in ranked for _, ids in versions[1:] for run in ids}


def run_table(folder: StudyRuns, runs: Sequence[PlannedRun]) -> pd.DataFrame:
    """results.csv."""
    stores, trained = _stores_by_run(folder, runs), trained_tokens(runs)
    outdated = on_other_tokens(folder, runs)
    several = len({store and store.tokenizer_sha256 for store in stores.values()}) > 1
    rows = []
    for run in runs:
        result, store = folder.run(run.id).result() or {"status": "pending"}, stores[run.id]
        if counts := (folder.run(run.id).description() or {}).get("counts"):  # its plug-in may have changed since
            run = dataclasses.replace(run, recorded_counts=counts)
        if run.id in outdated:
            result = {"status": "stale", "reason": "it was trained and scored on other tokens than the newer runs"}
        rows.append(
            {"run": run.id, "status": result["status"]}
            | run.row(store.train_tokens if store else None)
            | ({"trained_tokens": trained[run.id]} if run.branched else {})
            | ({"tokenizer": _tokenizer(store)} if several and store else {})
            | _scores(result, run.spec.data.main_validation)
        )
    table = pd.DataFrame(rows)
    return table.reindex(columns=_FIRST + [name for name in table if name not in _FIRST]).infer_objects()


def current_runs(path: str) -> pd.DataFrame:
    """For a fit to a study's folder."""
    folder = StudyRuns(path)
    runs = folder.planned()
    for warning in comparability_warnings(folder, runs, stores_of(folder, runs)):
        log.warning("%s", warning)
    return run_table(folder, runs)


def tokenizer_table(folder: StudyRuns, runs: Sequence[PlannedRun]) -> pd.DataFrame:
    """Each tokenizer's bytes per token, on each source and each validation set."""
    rows = []
    for store in stores_of(folder, runs):
        sizes = {source: (size["text_bytes"], size["tokens"]) for source, size in store.sources.items()}
        for name, shards in store.validation.items():
            tokens = sum(shard.tokens - shard.documents for shard in shards)
            sizes[f"{name} (validation)"] = sum(shard.text_bytes for shard in shards), tokens
        rows += [(_tokenizer(store), store.vocab, source, size / n) for source, (size, n) in sizes.items() if n]
    return pd.DataFrame(rows, columns=["tokenizer", "vocab", "source", "bytes_per_token"]).drop_duplicates(
        ["tokenizer", "source"]
    )
