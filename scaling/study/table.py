"""The tables of a study, from the records in its folder: runs, task scores and tokenizers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from scaling import storage
from scaling.data.store import TokenStore
from scaling.evaluate import Result
from scaling.records import Record
from scaling.settings import digest_of
from scaling.study.folder import Plan, StudyFolder
from scaling.study.plan import PlannedRun, trained_tokens

VERSION = 1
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


def _stores(folder: StudyFolder, runs: Sequence[PlannedRun]) -> dict[str, TokenStore | None]:
    """By run."""
    opened = functools.cache(lambda path: TokenStore.open(path) if TokenStore.exists(path) else None)
    return {run.id: opened(folder.tokens(run.spec.data)) for run in runs}


def _tokenizer(store: TokenStore) -> str:
    return f"{store.vocab} ({store.tokenizer_sha256[:6]})"


def run_table(folder: StudyFolder, runs: Sequence[PlannedRun]) -> pd.DataFrame:
    """results.csv."""
    stores, trained = _stores(folder, runs), trained_tokens(runs)
    several = len({store and store.tokenizer_sha256 for store in stores.values()}) > 1
    rows = []
    for run in runs:
        result, store = folder.run(run.id).result() or {"status": "pending"}, stores[run.id]
        rows.append(
            {"run": run.id, "status": result["status"]}
            | run.row(store.train_tokens if store else None)
            | ({"trained_tokens": trained[run.id]} if run.branched else {})
            | ({"tokenizer": _tokenizer(store)} if several and store else {})
            | _scores(result, run.spec.data.main_validation)
        )
    table = pd.DataFrame(rows)
    return table.reindex(columns=_FIRST + [name for name in table if name not in _FIRST]).infer_objects()


def tokenizer_table(folder: StudyFolder, runs: Sequence[PlannedRun]) -> pd.DataFrame:
    """Each tokenizer's bytes a token, on each source and each validation set."""
    rows = []
    for store in {store.folder: store for store in _stores(folder, runs).values() if store}.values():
        sizes = {source: (size["text_bytes"], size["tokens"]) for source, size in store.sources.items()}
        for name, shards in store.validation.items():
            tokens = sum(shard.tokens - shard.documents for shard in shards)
            sizes[f"{name} (validation)"] = sum(shard.text_bytes for shard in shards), tokens
        rows += [(_tokenizer(store), store.vocab, source, size / n) for source, (size, n) in sizes.items() if n]
    return pd.DataFrame(rows, columns=["tokenizer", "vocab", "source", "bytes_per_token"]).drop_duplicates(
        ["tokenizer", "source"]
    )


def score_rows(result: Result, fine_tuned: bool = False) -> list[Record]:
    """A row a score, as in tasks.csv."""
    setting = "fine-tuned" if fine_tuned else "few-shot" if result.shots else "zero-shot"
    return [
        {"model": result.model, "step": result.step, "params": result.params, "task": result.task}
        | {"setting": setting, "shots": result.shots, "metric": metric}
        | {"value": value, "stderr": result.stderr[metric], "chance": result.chance[metric]}
        | {key: getattr(result, key) for key in ("split", "items", "shots_used", "shortened", "cut")}
        for metric, value in result.metrics.items()
    ]


def save_evaluated(folder: StudyFolder, result: Result) -> None:
    """Keeps a score that `scaling eval` took of one of the study's runs, for as long as that run stays."""
    name = digest_of([result.model, result.step, result.task, result.shots])[:12]
    record = {"version": VERSION, "run": digest_of(folder.run(result.model).description()), "rows": score_rows(result)}
    storage.write_json(folder.file("scores", "evaluated", f"{name}.json"), record)


def task_table(folder: StudyFolder, plan: Plan, runs: pd.DataFrame) -> pd.DataFrame:
    """tasks.csv: the study's own units, and what `scaling eval` added."""
    rows = []
    for unit in plan.units:
        note = {"note": unit.published.note} if unit.published and unit.published.note else {}
        rows += [row | note for row in (folder.unit(unit.id).result() or {}).get("rows", ())]
    known = runs.drop_duplicates("run").set_index("run")
    evaluated = []
    for name in storage.names_in(folder.file("scores", "evaluated")):
        record = storage.read_versioned(folder.file("scores", "evaluated", name), VERSION)
        run = record["rows"][0]["model"]
        if run in known.index and record["run"] == digest_of(folder.run(run).description()):
            evaluated += record["rows"]
    rows += sorted(
        evaluated, key=lambda row: (known.index.get_loc(row["model"]), row["step"], row["task"], row["shots"])
    )
    if not rows:
        return pd.DataFrame()
    table = pd.DataFrame(rows).drop_duplicates(["model", "step", "task", "setting", "shots", "metric"])
    if known.empty:
        return table
    # A run's compute and loss are those of its last step.
    about = known.filter(["tokens", "flops", "loss", "bits_per_byte", "variant", "tokenizer"]).assign(
        step=known["steps"]
    )
    return table.astype({"step": "Int64"}).merge(about.rename_axis("model").reset_index(), "left", ["model", "step"])
