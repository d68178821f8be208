"""tasks.csv. Each score has a record of its own, and the table is rebuilt from all, so none replaces another."""

import collections
import contextlib
import io
import json
import posixpath
from collections.abc import Iterator

import pandas as pd

from scaling.evaluate import Result
from scaling.evaluate.caveats import happened
from scaling.io import storage, tables
from scaling.io.outputs import Outputs
from scaling.io.settings import digest_of
from scaling.runs.records import Record
from scaling.study.folder import Plan, StudyFolder

VERSION = 1
TABLE = "tasks.csv"
_FIRST_COLUMNS = "model,step,params,task,setting,shots,metric,value,stderr,chance,split,items,shots_used,shortened,cut"
_IDS = ["dtype", "items_id", "protocol_id"]
_IDENTITY = ["model", "step", "task", "setting", "shots", "metric", "split", "items", *_IDS]


def score_rows(result: Result, fine_tuned: bool = False) -> list[Record]:
    """A row a score, as in tasks.csv."""
    setting = "fine-tuned" if fine_tuned else "few-shot" if result.shots else "zero-shot"
    counts = ("split", "items", "shots_used", "shortened", "cut", "ties", "unreachable", "unknown", *_IDS)
    return [
        {"model": result.model, "step": result.step, "params": result.params, "task": result.task}
        | {"setting": setting, "shots": result.shots, "metric": metric}
        | {"value": value, "stderr": result.stderr[metric], "chance": result.chance[metric]}
        | {key: getattr(result, key) for key in counts}
        for metric, value in result.metrics.items()
    ]


def _save(folder: StudyFolder, name: object, rows: list[Record], run: str | None, weights: str | None = None) -> None:
    """A score of one of the folder's own runs counts for as long as that `run` stays."""
    described = run and digest_of(folder.run(run).description())
    record = {"version": VERSION, "run": described, "weights": weights, "rows": rows}
    storage.write_json(folder.file("scores", "evaluated", f"{digest_of(name)[:12]}.json"), record)


def save_evaluated(folder: StudyFolder, result: Result, weights: str, is_own_run: bool) -> None:
    # The saved items' folders are named by a digest of all that decides a score.
    name = [result.split, *map(posixpath.basename, result.saved)]
    _save(folder, name, score_rows(result), result.model if is_own_run else None, weights)


def _unrecorded_table(folder: StudyFolder) -> pd.DataFrame | None:
    """Up to 0.3.0, `scaling eval` could write a table that was the only copy of its scores."""
    path = folder.file(TABLE)
    if TABLE in Outputs(folder.path).recorded() or not all(map(storage.exists, (path, folder.file("evaluations")))):
        return None
    with contextlib.suppress(ValueError):
        table = pd.read_csv(io.BytesIO(storage.read_bytes(path)), dtype={"model": str, "task": str, "split": str})
        if ",".join(table) == _FIRST_COLUMNS and not (folder.is_study() and not folder.read().runs):
            return table
    return None


def table_outputs(folder: StudyFolder) -> Outputs:
    """The folder's outputs, once it is sure that tasks.csv may be written. Nothing is changed."""
    is_rebuilt = storage.exists(folder.file("scores") if folder.is_study() else folder.file("scores", "evaluated"))
    outputs = Outputs(folder.path, [TABLE] if is_rebuilt or _unrecorded_table(folder) is not None else [])
    outputs.check([TABLE])
    return outputs


def record_old_table(folder: StudyFolder) -> None:
    """Gives each score of such a table a record, before the table or its runs can be replaced."""
    marker = folder.file("scores", "table-recorded")
    if not storage.exists(marker) and (table := _unrecorded_table(folder)) is not None:
        for model, rows in table.groupby("model"):
            run = model if model in storage.names_in(folder.file("runs")) else None
            _save(folder, ["table", model], json.loads(rows.to_json(orient="records", double_precision=15)), run)
        storage.write_bytes(marker, b"")


def _of_units(folder: StudyFolder, plan: Plan) -> Iterator[Record]:
    """The study's own first. Then those that it had before it was edited, if their runs are still its own."""
    runs = {run.id for run in plan.runs}
    notes = {unit.published.model: unit.published.note for unit in plan.units if unit.published}
    planned, found, ids = [unit.id for unit in plan.units], [], dict[str, Record]()
    for name in dict.fromkeys([*planned, *folder.started_units()]):
        if not (rows := (folder.unit(name).result() or {}).get("rows")) or not (about := folder.unit_record(name)):
            continue
        unit, inputs = about["unit"], about["inputs"]
        is_current = unit["published"] or (
            rows[0]["model"] in runs and inputs["the model"] == folder.digest_of_runs(unit["candidates"])
        )
        if name in planned or is_current:
            note = notes.get(rows[0]["model"]) or (unit["published"] or {}).get("note")
            work = [unit[key] for key in ("task", "protocol", "finetune", "dtype")]
            work.append([digest for part, digest in inputs.items() if part.startswith("the data of")])
            for row in rows:
                found.append((key := digest_of([work, row["shots"]]), row | ({"note": note} if note else {})))
                ids |= {key: {column: row[column] for column in _IDS}} if "items_id" in row else {}
    # Rows from up to 0.3.0 have no ids, and take those of the same work on another model.
    return (row if "items_id" in row else row | ids.get(key, {}) for key, row in found)


def _evaluated(folder: StudyFolder, plan: Plan) -> list[Record]:
    order, rows = {run.id: number for number, run in enumerate(plan.runs)}, []
    records, weights = folder.evaluated().values(), collections.defaultdict(set)
    for record in records:
        weights[record["rows"][0]["model"], record["rows"][0]["step"]].add(record.get("weights"))
    for record in records:
        model, step = record["rows"][0]["model"], record["rows"][0]["step"]
        if record["run"] is None:
            # Another model may go by the same name, such as a run of another study.
            if model in order or len(weights[model, step] - {None}) > 1:
                model = f"{model} ({(record['weights'] or 'earlier')[:7]})"
        elif model not in order or record["run"] != digest_of(folder.run(model).description()):
            continue
        rows += [row | {"model": model} for row in record["rows"]]
    rows.sort(key=lambda row: (row["model"], row["step"] or 0, row["task"], row["shots"], -row["items"]))
    return sorted(rows, key=lambda row: order.get(row["model"], len(order)))


def all_scores(folder: StudyFolder, plan: Plan, runs: pd.DataFrame) -> pd.DataFrame:
    """The study's own units, and what `scaling eval` added, with those whose shots never fitted."""
    if not (rows := [*_of_units(folder, plan), *_evaluated(folder, plan)]):
        return pd.DataFrame()
    table = pd.DataFrame(rows).astype({"step": "Int64"})
    table = table.reindex(columns=list(dict.fromkeys([*table, *_IDS]))).astype(dict.fromkeys(_IDS, object))
    table = table[~table.assign(value=table["value"].map("{:.5g}".format)).duplicated([*_IDENTITY, "value"])]
    # What is left twice was scored by two versions of the code, which disagree.
    version = table.groupby(_IDENTITY, dropna=False, sort=False).cumcount()
    table["protocol_id"] = table["protocol_id"].mask(
        version > 0, table["protocol_id"].fillna("") + "+" + version.astype(str)
    )
    if runs.empty:
        return table
    known = runs.drop_duplicates("run").rename(columns={"run": "model", "steps": "step"})
    # A run's compute and loss are those of its last step.
    about = known.filter(["model", "step", "tokens", "flops", "loss", "bits_per_byte", "variant", "tokenizer"])
    return table.merge(about, "left", ["model", "step"])


def write_table(folder: StudyFolder, scores: pd.DataFrame) -> pd.DataFrame:
    """Writes tasks.csv, and gives it."""
    table = scores[happened(scores)].reset_index(drop=True) if len(scores) else scores
    if len(scores):
        table_outputs(folder).write({TABLE: tables.csv_bytes(table)})
    elif storage.exists(folder.file("scores")) and storage.exists(folder.file(TABLE)):
        table_outputs(folder).write({}, remove=[TABLE])
    return table
