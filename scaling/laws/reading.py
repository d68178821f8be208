"""From a user's table to checked numbers, a row a run."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.io import storage
from scaling.io.numbers import fold
from scaling.io.tables import SUMMARIES, Table, is_missing, read_table
from scaling.laws import columns
from scaling.laws.columns import Column
from scaling.laws.consistency import check_flops
from scaling.laws.losses import name_the_loss

Source: TypeAlias = storage.PathLike | pd.DataFrame
PARAM_COUNTS = {"total": "params", "nonembed": "params_nonembed", "with_head": "params_with_head"}
FLOP_COUNTS = ("exact", "6nd")
_SIZES = ("params", "tokens", "flops")
_LOSSES = ("loss", "perplexity", "bits_per_byte", "train_loss")
_FINISHED = {"done", "finished", "complete", "completed", "success", "succeeded", "successful", "ok", "converged"}
_FAILED = {"failed", "diverged", "crashed", "killed", "oom"}  # these count in any column of notes
_UNFINISHED = _FAILED | {"fail", "error", "pending", "running", "queued", "stopped", "cancelled", "canceled"}
_UNFINISHED |= {"preempted", "timeout", "aborted", "incomplete", "stale"}
_GROUPS = {"dataset", "corpus", "data", "tokenizer", "experiment", "variant", "optimizer", "condition", "architecture"}
_TOKENIZERS = {"tokenizer", "tokeniser", "vocab", "vocab_size", "vocab size", "vocabulary"}


@dataclass(frozen=True)
class Reading:
    """How to read a table."""

    mapping: Mapping[str, str] = field(default_factory=dict)  # quantity -> header
    where: Mapping[str, str] = field(default_factory=dict)  # header -> value
    params: str | None = None
    flops: str | None = None
    by: str | None = None  # the header that names each run's variant, where variants are to be compared

    def __post_init__(self) -> None:
        for option, value, choices in (("params", self.params, PARAM_COUNTS), ("flops", self.flops, FLOP_COUNTS)):
            if value is not None and value not in choices:
                raise InputError(f"--{option} is one of {', '.join(choices)}, not {value!r}")


@dataclass(frozen=True, eq=False)
class Runs:
    frame: pd.DataFrame  # the usable runs, indexed by their rows in the table
    names: pd.Series  # of every row
    left_out: pd.Series  # row -> why
    origins: dict[str, str]  # quantity -> the header or formula that it came from
    count: str  # of parameters: a key of PARAM_COUNTS
    loss_is_nats: bool  # a token, so that it has a perplexity
    variants: pd.Series  # of the rows that were asked for, finished or not. Empty without `Reading.by`

    def listing(self, *reasons: pd.Series) -> pd.DataFrame:
        """The row, run and reason of all that was left out, in reading and for these further reasons."""
        why = pd.concat([self.left_out, *reasons]).sort_index()
        return pd.DataFrame({"row": why.index, "run": self.names[why.index].array, "reason": why.array})


@dataclass(eq=False)
class _Reader:
    table: Table
    mapping: Mapping[str, str]
    rows: pd.Index
    origins: dict[str, str] = field(default_factory=dict)

    def first(self, *quantities: str) -> tuple[str, Column] | tuple[None, None]:
        """The first of these that the table has. One that the user mapped comes before the rest."""
        for quantity in sorted(quantities, key=lambda quantity: quantity not in self.mapping):
            if column := columns.find(self.table, quantity, self.mapping):
                return quantity, column
        return None, None

    def values(self, column: Column, above: float = 0, below: float = math.inf, required: bool = True) -> pd.Series:
        values = columns.numbers(self.table, column, self.rows)
        for row in values.index[~values.between(above, below, inclusive="neither") & (values.notna() | required)]:
            if math.isnan(values[row]):
                problem = "the value is missing; fill it in, or mark the run as failed in a 'status' column"
            else:
                problem = f"{values[row]:g} must be above {above:g}" + (f" and below {below:g}" * (below < math.inf))
            raise self.table.error(row, column.header, problem)
        return values

    def read(self, frame: pd.DataFrame, name: str, *quantities: str, required: bool = True) -> str | None:
        quantity, column = self.first(*quantities)
        if column:
            above, below = (1 if quantity == "perplexity" else 0), (1 if name == "error" else math.inf)
            frame[name] = self.values(column, above, below, required)
            self.origins[name] = column.header
        return quantity

    def require(self, frame: pd.DataFrame, needed: Collection[str]) -> None:
        for name in needed:
            if name not in frame:
                hint = " (any two of params, tokens and flops will do)" * (name in _SIZES)
                raise InputError(
                    f"{self.table.name} has no column for the {name}{hint}; it has {columns.listing(self.table)}. "
                    f"Name one with --column '{name}=HEADER'"
                )


def _in_folder(folder: str) -> Source:
    """A study's runs are read from their records, since its results.csv is only as new as its last report."""
    if not storage.exists(storage.join(folder, "study.json")):
        return storage.join(folder, "results.csv")
    from scaling.runs.table import current_runs

    return current_runs(folder)


def _open(source: Source, mapping: Mapping[str, str]) -> Table:
    if not isinstance(source, pd.DataFrame) and storage.is_folder(source):
        source = _in_folder(storage.absolute(source))
    headers = {fold(header) for header in mapping.values()}
    return read_table(source, lambda header: fold(header) in headers or columns.is_known(header))


def read_runs(source: Source, reading: Reading, needed: Collection[str]) -> Runs:
    mapping = columns.canonical(reading.mapping)
    table = _open(source, mapping)
    if not mapping.keys() & set(_LOSSES) and "loss" in needed:
        first = next(
            ((name, found.header) for name in _LOSSES[:3] if (found := columns.find(table, name, mapping))), None
        )
        mapping |= name_the_loss(table, dict([first] if first else []))
    unwanted, unfinished = _set_aside(table, mapping, reading)
    left_out = pd.concat([unwanted, unfinished]).sort_index()
    reader = _Reader(table, mapping, table.cells.index.difference(left_out.index))
    frame = pd.DataFrame(index=reader.rows)

    count = _read_sizes(reader, frame, reading)
    variants = pd.Series(dtype=object)
    if reading.by:
        variants = table.labels(columns.named(table, reading.by), table.cells.index.difference(unwanted.index))
    loss = reader.read(frame, "loss", *(_comparable_losses(reader) if reading.by else _LOSSES))
    if loss == "perplexity" or re.search(r"(?<![a-z])ppl|perplexity", fold(reader.origins.get("loss"))):
        frame["loss"] = np.log(reader.values(Column(reader.origins["loss"]), above=1))
        reader.origins["loss"] = f"log({reader.origins['loss']})"
    if "error" in needed and reader.read(frame, "error", "error", "accuracy") == "accuracy":
        frame["error"], reader.origins["error"] = 1 - frame["error"], f"1 - {reader.origins['error']}"
    for name in ("budget", "learning_rate", "batch", "step"):
        reader.read(frame, name, name, required=name in needed or (name == "batch" and "learning_rate" in needed))
    _read_unique_tokens(reader, frame, required="unique_tokens" in needed)
    reader.require(frame, needed)
    if reading.by:
        frame["variant"] = variants[frame.index]
        if seed := columns.find(table, "seed", mapping):
            frame["seed"] = table.labels(seed.header, frame.index)
    for _, group in frame.groupby("variant") if reading.by else [(None, frame)]:
        _refuse_mixtures(table, group)
        if reading.flops is None:
            check_flops(table, group, reader.origins)

    names = pd.Series([f"row {row}" for row in table.cells.index], index=table.cells.index, dtype=object)
    if label := columns.find(table, "run", mapping):
        names = table.cells[label.header].where(table.cells[label.header].notna(), names).map(str)
    in_bits = loss == "bits_per_byte" or any(word in fold(reader.origins.get("loss")) for word in ("bpb", "bits"))
    return Runs(frame.assign(run=names[frame.index]), names, left_out, reader.origins, count, not in_bits, variants)


def _comparable_losses(reader: _Reader) -> tuple[str, ...]:
    """A loss a token means something else under each tokenizer."""
    for header in reader.table.cells:
        if fold(header) in _TOKENIZERS and reader.table.cells.loc[reader.rows, header].map(fold).nunique() > 1:
            if reader.first("bits_per_byte")[1] and not reader.mapping.keys() & {"loss", "perplexity", "train_loss"}:
                return ("bits_per_byte",)
            if not re.search("bpb|bits", fold(reader.mapping.get("loss"))):
                raise InputError(
                    f"{reader.table.name}: the runs differ in {header!r}, so only their bits a byte compare. "
                    "Name that column with --column 'bits_per_byte=HEADER'"
                )
    return _LOSSES


def read_queries(source: Source, reading: Reading, fitted: Runs, needed: Collection[str]) -> pd.DataFrame:
    """The sizes to predict for, as given: a missing one of params, tokens and flops is left for the caller."""
    mapping = columns.canonical(reading.mapping)
    table = _open(source, mapping)
    present = {fold(header) for header in table.cells}
    mapping = {quantity: header for quantity, header in mapping.items() if not header or fold(header) in present}
    reader = _Reader(table, mapping, table.cells.index)
    frame = pd.DataFrame(index=reader.rows)
    counts = [PARAM_COUNTS[fitted.count]] + ["params"] * (reading.params is None)
    if not reader.read(frame, "params", *counts) and reader.first(*PARAM_COUNTS.values())[0]:
        raise InputError(f"{table.name} must count parameters as the fit does, in a column {counts[0]!r}")
    reader.read(frame, "tokens", "tokens")
    if len(frame.columns) < 2:
        reader.read(frame, "flops", "flops", "budget")
    if "loss" in needed and reader.read(frame, "loss", *_LOSSES) == "perplexity":
        frame["loss"] = np.log(frame["loss"])
    if "unique_tokens" in needed:
        _read_unique_tokens(reader, frame, required=True)
    derivable = _SIZES if len(frame.columns.intersection(_SIZES)) == 2 and "tokens" in fitted.frame else ()
    reader.require(frame, [name for name in needed if name not in derivable])
    return frame


def _read_sizes(reader: _Reader, frame: pd.DataFrame, reading: Reading) -> str:
    counts = [PARAM_COUNTS[reading.params]] if reading.params else PARAM_COUNTS.values()
    counted = reader.read(frame, "params", *counts)
    if reading.params and not counted:
        reader.require(frame, counts)
    reader.read(frame, "tokens", "tokens")
    if reading.flops != "6nd" or len(frame.columns) < 2:
        reader.read(frame, "flops", *["flops", "budget"][: 2 if len(frame.columns) < 2 else 1])
    if reading.flops == "exact":
        reader.require(frame, ["flops"])
    if len(frame.columns) == 2:
        (missing,) = set(_SIZES) - set(frame.columns)
        if missing == "flops":
            frame["flops"], reader.origins["flops"] = 6 * frame["params"] * frame["tokens"], "6ND"
        else:
            known, formula = ("params", "C/6N") if missing == "tokens" else ("tokens", "C/6D")
            frame[missing], reader.origins[missing] = frame["flops"] / (6 * frame[known]), formula
    return next((count for count, quantity in PARAM_COUNTS.items() if quantity == counted), "total")


def _read_unique_tokens(reader: _Reader, frame: pd.DataFrame, required: bool) -> None:
    quantities = ["unique_tokens"] + ["epochs"] * ("tokens" in frame)
    if reader.read(frame, "unique_tokens", *quantities, required=required) == "epochs":
        frame["unique_tokens"] = frame["tokens"] / frame["unique_tokens"]


def _set_aside(table: Table, mapping: Mapping[str, str], reading: Reading) -> tuple[pd.Series, pd.Series]:
    """The rows that the user did not ask for, then the unfinished runs, with the reason for each."""
    words = table.cells.map(lambda cell: fold(cell).rstrip("."))
    reasons: dict[int, str] = {}

    def mark(rows: pd.Series, reason: str) -> None:
        for row in rows.index[rows]:
            reasons.setdefault(row, reason)

    for header, wanted in reading.where.items():
        own = words[columns.named(table, header)]
        as_number = pd.to_numeric(own, errors="coerce") == pd.to_numeric(fold(wanted), errors="coerce")
        matches = (own == fold(wanted)) | as_number
        if not matches.any():
            raise InputError(f"{table.name}: no row has {header} = {wanted!r}; it has {', '.join(own.unique()[:20])}")
        mark(~matches, f"its {header} is not {wanted}")
    # A variant may be called `mean` or `failed`. Its name says nothing about a row.
    naming = {*_GROUPS, *map(fold, [reading.by, *reading.where])}
    first, label = words.iloc[:, 0], columns.find(table, "run", mapping)
    mark(
        first.isin(SUMMARIES) & ~(first.duplicated(keep=False) & (fold(first.name) in naming)), "it sums up other rows"
    )
    unwanted = list(reasons)
    for header in words:
        if fold(header) in _FAILED:
            mark(~words[header].map(is_missing) & ~words[header].isin({"0", "0.0", "false", "no", "n"}), fold(header))
        is_name = fold(header) in naming or "." in header or (label and header == label.header)
        for word in () if is_name else _FAILED.intersection(words[header]):
            mark(words[header] == word, word)
    if status := columns.find(table, "status", mapping):
        for row, word in words[status.header].items():
            if word in _UNFINISHED:
                reasons.setdefault(row, word)
            elif word not in _FINISHED and not is_missing(word) and row not in reasons:
                raise table.error(row, status.header, f"is {word!r:.60} a finished run? Write 'done' or 'failed'")
    found = pd.Series(reasons, dtype=object)
    return found.loc[unwanted], found.drop(unwanted)


def _refuse_mixtures(table: Table, frame: pd.DataFrame) -> None:
    """One law cannot describe two experiments, and it would be fitted without complaint."""
    for header in table.cells:
        if fold(header) in _GROUPS:
            groups = table.cells.loc[frame.index, header].map(fold)
            # "small", "base" and "large" name sizes, not experiments.
            sizes = frame[frame.columns.intersection(_SIZES)]
            own = sizes.groupby(groups)
            names_sizes = ((own.max() < 1.1 * own.min()).all() & (sizes.max() > 1.1 * sizes.min())).any()
            mixed = groups.nunique() <= len(groups) / 3 and not names_sizes
            if groups.nunique() > 1 and (mixed or fold(header) == "tokenizer"):
                raise InputError(
                    f"{table.name} mixes runs of {groups.nunique()} kinds in column {header!r} "
                    f"({', '.join(groups.unique()[:12])}). Fit one with --where '{header}={groups.iloc[0]}', "
                    f"compare them with --compare {header!r}, or remove the column if they do belong to one law"
                )
