"""From a table to checked numbers, with one row per run."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.io import storage
from scaling.io.numbers import fold
from scaling.io.tables import Table, read_table
from scaling.laws import columns
from scaling.laws.columns import Column, TypedTable
from scaling.laws.consistency import check_flops
from scaling.laws.losses import name_the_loss
from scaling.laws.screening import GROUPS, refuse_mixtures, set_aside
from scaling.laws.selection import COPY

type TableSource = storage.PathLike | pd.DataFrame | TypedTable
PARAM_COUNTS = {"total": "params", "nonembed": "params_nonembed", "with_head": "params_with_head"}
FLOP_COUNTS = ("exact", "6nd")
SIZES = ("params", "tokens", "flops")
_LOSSES = ("loss", "perplexity", "bits_per_byte", "train_loss")
_CHECKED = (*SIZES, "loss", "unique_tokens")  # these must be positive, and can be derived from other columns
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
    loss_is_nats: bool  # per token, so that it has a perplexity
    variants: pd.Series  # of the rows that were asked for, finished or not. Empty without `Reading.by`
    mapping: Mapping[str, str]  # quantity -> header, where the user or a law's argument chose it
    # For a generic law: its name for each column of `frame` that it uses, and the labels that it does not read.
    arguments: Mapping[str, str] = field(default_factory=dict)
    unread: pd.DataFrame = field(default_factory=pd.DataFrame)

    def listing(self, *reasons: pd.Series) -> pd.DataFrame:
        """The row, run and reason of everything that was left out, in reading or for these further reasons."""
        why = pd.concat([self.left_out, *reasons]).sort_index()
        return pd.DataFrame({"row": why.index, "run": self.names[why.index].array, "reason": why.array})


@dataclass(eq=False)
class _Reader:
    table: Table
    mapping: Mapping[str, str]
    left_out: pd.Series = field(default_factory=lambda: pd.Series(dtype=object))
    origins: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rows = self.table.cells.index.difference(self.left_out.index)
        self.frame = pd.DataFrame(index=self.rows)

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

    def read(self, name: str, *quantities: str, required: bool = True) -> str | None:
        quantity, column = self.first(*quantities)
        if column:
            above, below = (1 if quantity == "perplexity" else 0), (1 if name == "error" else math.inf)
            self.frame[name] = self.values(column, above, below, required)
            self.origins[name] = column.header
        return quantity

    def read_plain(self, name: str, header: str | None) -> None:
        """A column that may hold any numbers. No unit is read from its header, which may be `top_k`."""
        header = columns.named(self.table, header) if header else columns.spelling(name, self.table.cells.columns)
        quantity = columns.quantity_of(name)
        if column := Column(header) if header else quantity and columns.find(self.table, quantity, self.mapping):
            self.frame[name], self.origins[name] = self.values(column, -math.inf), column.header

    def require(self, needed: Collection[str]) -> None:
        for name in needed:
            if name not in self.frame:
                hint = " (any two of params, tokens and flops will do)" * (name in SIZES)
                raise InputError(
                    f"{self.table.name} has no column for the {name}{hint}; it has {columns.listing(self.table)}. "
                    f"Name one with --column '{name}=HEADER' or, in a study file, in `law.columns`"
                )

    def runs(self, count: str, loss: str | None, variants: pd.Series, **generic: Any) -> Runs:
        cells = self.table.cells
        names = pd.Series([f"row {row}" for row in cells.index], index=cells.index, dtype=object)
        if label := columns.find(self.table, "run", self.mapping):
            names = cells[label.header].where(cells[label.header].notna(), names).map(str)
        in_nats = not (loss == "bits_per_byte" or re.search("bpb|bits", fold(self.origins.get("loss"))))
        frame = self.frame.assign(run=names[self.rows])
        return Runs(frame, names, self.left_out, self.origins, count, in_nats, variants, self.mapping, **generic)


def _open(source: TableSource, headers: Iterable[str]) -> Table:
    if isinstance(source, TypedTable):
        return source
    if not isinstance(source, pd.DataFrame) and storage.is_folder(source):
        from scaling.runs.pretrained import StudyRuns

        if StudyRuns(folder := storage.absolute(source)).is_study():
            from scaling.runs.table import current_runs

            return TypedTable.of(current_runs(folder))  # its results.csv is only as new as its last report
        source = storage.join(folder, "results.csv")
    wanted = set(map(fold, headers))
    return read_table(source, lambda header: fold(header) in wanted or columns.is_known(header))


def _with_loss(table: Table, mapping: dict[str, str]) -> dict[str, str]:
    if isinstance(table, TypedTable) or mapping.keys() & set(_LOSSES):
        return mapping
    first = next(((name, found.header) for name in _LOSSES[:3] if (found := columns.find(table, name, mapping))), None)
    return mapping | name_the_loss(table, dict([first] if first else []))


def read_runs(source: TableSource, reading: Reading, needed: Collection[str]) -> Runs:
    """All the known quantities that the table has, which must include those that are `needed`."""
    mapping = columns.canonical(reading.mapping)
    table = _open(source, mapping.values())
    mapping = _with_loss(table, mapping) if "loss" in needed else mapping
    unwanted, unfinished = set_aside(table, mapping, reading.where, reading.by)
    reader = _Reader(table, mapping, pd.concat([unwanted, unfinished]).sort_index())
    frame, count, variants = reader.frame, _read_sizes(reader, reading), pd.Series(dtype=object)
    if reading.by:
        variants = table.labels(columns.named(table, reading.by), table.cells.index.difference(unwanted.index))
    loss = _read_loss(reader, _comparable_losses(reader) if reading.by else _LOSSES)
    if "error" in needed and reader.read("error", "error", "accuracy") == "accuracy":
        frame["error"], reader.origins["error"] = 1 - frame["error"], f"1 - {reader.origins['error']}"
    for name in ("budget", "learning_rate", "batch", "step"):
        reader.read(name, name, required=name in needed or (name == "batch" and "learning_rate" in needed))
    _read_unique_tokens(reader, required="unique_tokens" in needed)
    reader.require(needed)
    if reading.by:
        frame["variant"] = variants[frame.index]
        if seed := columns.find(table, "seed", mapping):
            frame["seed"] = table.labels(seed.header, frame.index)
    for _, group in frame.groupby("variant") if reading.by else [(None, frame)]:
        refuse_mixtures(table, group[group.columns.intersection(SIZES)], GROUPS)
        if reading.flops is None:
            check_flops(table, group, reader.origins)
    return reader.runs(count, loss, variants)


def _bind(table: Table, arguments: Sequence[str], mapping: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Each argument under the name of its column in the frame, and the headers of the checked quantities."""
    bound, headers = {}, {key: header for key, header in mapping.items() if key not in arguments}
    for name in arguments:
        key = columns.quantity_of(name) or name
        is_free = key == name or not (key in bound or key in arguments)
        if key in _CHECKED and is_free and (name in mapping or columns.means_quantity(table, name, key)):
            own = None if key in (name, *headers) else columns.spelling(name, table.cells.columns)
            headers |= {key: header} if (header := mapping.get(name, own)) is not None else {}
        else:
            key = name
        bound[key] = name
    return bound, headers


def read_arguments(source: TableSource, reading: Reading, arguments: Sequence[str]) -> Runs:
    """Only the columns that a generic law names, the last being its target."""
    given = columns.canonical(reading.mapping, arguments)
    table = _open(source, [*arguments, *given.values()])
    bound, mapping = _bind(table, arguments, given)
    mapping, is_study = _with_loss(table, mapping) if "loss" in bound else mapping, isinstance(table, TypedTable)
    left_out = pd.concat(set_aside(table, mapping, reading.where))
    copies = table.cells.drop(left_out.index).map(fold).duplicated()
    reader = _Reader(table, mapping, pd.concat([left_out, pd.Series(COPY, copies.index[copies], object)]).sort_index())
    sizes = [name for name in bound if name in (*SIZES, "unique_tokens")]
    count = _read_sizes(reader, reading, sizes) if sizes else "total"
    loss = _read_loss(reader, _comparable_losses(reader) if is_study else _LOSSES) if "loss" in bound else None
    if "unique_tokens" in bound:
        _read_unique_tokens(reader, required=True)
    for name in bound:
        if name not in _CHECKED:
            reader.read_plain(name, given.get(name))
    reader.require(bound)
    if reading.flops is None:
        check_flops(table, reader.frame, reader.origins)
    unread = table.cells.loc[reader.rows].drop(columns=[reader.origins[name] for name in bound], errors="ignore")
    if is_study:  # its variants are pooled on purpose, so their names alone are no cause for a warning
        planned = [name for name in unread if name in ("variant", "params", "tokens") or "." in name]
        unread = unread[planned].apply(lambda cells: pd.factorize(cells)[0])
    else:
        refuse_mixtures(table, reader.frame[list(bound)[:-1]], {*GROUPS, "group"} & set(map(fold, unread)))
    return reader.runs(count, loss, pd.Series(dtype=object), arguments=bound, unread=unread)


def _read_loss(reader: _Reader, quantities: Sequence[str]) -> str | None:
    loss = reader.read("loss", *quantities)
    if loss == "perplexity" or re.search(r"(?<![a-z])ppl|perplexity", fold(reader.origins.get("loss"))):
        reader.frame["loss"] = np.log(reader.values(Column(reader.origins["loss"]), above=1))
        reader.origins["loss"] = f"log({reader.origins['loss']})"
    return loss


def _comparable_losses(reader: _Reader) -> tuple[str, ...]:
    """Losses per token cannot be compared across tokenizers."""
    for header in reader.table.cells:
        if fold(header) in _TOKENIZERS and reader.table.cells.loc[reader.rows, header].map(fold).nunique() > 1:
            if reader.first("bits_per_byte")[1] and not reader.mapping.keys() & {"loss", "perplexity", "train_loss"}:
                return ("bits_per_byte",)
            if not re.search("bpb|bits", fold(reader.mapping.get("loss"))):
                raise InputError(
                    f"{reader.table.name}: the runs differ in {header!r}, so only their bits per byte are comparable. "
                    "Name that column with --column 'bits_per_byte=HEADER'"
                )
    return _LOSSES


def read_queries(source: TableSource, reading: Reading, fitted: Runs, needed: Collection[str]) -> pd.DataFrame:
    """The rows to predict, as given. A missing one of params, tokens and flops is left for the caller to derive."""
    mapping = fitted.mapping if fitted.arguments else columns.canonical(reading.mapping)
    table = _open(source, [*mapping.values(), *fitted.arguments.values()])
    present = partial(columns.spelling, choices=table.cells.columns)
    reader = _Reader(table, {quantity: header for quantity, header in mapping.items() if not header or present(header)})
    frame, derivable = reader.frame, set(SIZES) <= set(fitted.frame)
    wanted = {*needed, *(SIZES if derivable or not fitted.arguments else ())}
    counts = [PARAM_COUNTS[fitted.count]] + ["params"] * (reading.params is None)
    if "params" in wanted and not reader.read("params", *counts) and reader.first(*PARAM_COUNTS.values())[0]:
        raise InputError(f"{table.name} must count parameters as the fit does, in a column {counts[0]!r}")
    if "tokens" in wanted:
        reader.read("tokens", "tokens")
    if "flops" in wanted and len(frame.columns) < 2:
        reader.read("flops", "flops", "budget")
    derivable &= len(frame.columns) == 2
    if "loss" in needed and reader.read("loss", *_LOSSES) == "perplexity":
        frame["loss"] = np.log(frame["loss"])
    if "unique_tokens" in needed:
        _read_unique_tokens(reader, required=True)
    for name in needed:
        if name not in _CHECKED:
            reader.read_plain(name, present(fitted.origins[name]))
    reader.require([name for name in needed if not (derivable and name in SIZES)])
    return frame


def _read_sizes(reader: _Reader, reading: Reading, needed: Sequence[str] = SIZES) -> str:
    """Any two of the sizes give the third. Where only one is needed and the table has it, the others are ignored."""
    frame, counts = reader.frame, [PARAM_COUNTS[reading.params]] if reading.params else PARAM_COUNTS.values()
    alone = needed[0] if len(needed) == 1 and needed[0] in SIZES[:2] and reader.first(needed[0])[0] else None
    counted = None if alone == "tokens" else reader.read("params", *counts)
    if reading.params and not counted:
        reader.require(counts)
    if alone != "params":
        reader.read("tokens", "tokens")
    if not alone and (reading.flops != "6nd" or len(frame.columns) < 2):
        reader.read("flops", *["flops", "budget"][: 2 if len(frame.columns) < 2 else 1])
    if not alone and reading.flops == "exact":
        reader.require(["flops"])
    if len(frame.columns) == 2:
        (missing,) = set(SIZES) - set(frame.columns)
        if missing == "flops":
            frame["flops"], reader.origins["flops"] = 6 * frame["params"] * frame["tokens"], "6ND"
        else:
            known, formula = ("params", "C/6N") if missing == "tokens" else ("tokens", "C/6D")
            frame[missing], reader.origins[missing] = frame["flops"] / (6 * frame[known]), formula
    return next((count for count, quantity in PARAM_COUNTS.items() if quantity == counted), "total")


def _read_unique_tokens(reader: _Reader, required: bool) -> None:
    quantities = ["unique_tokens"] + ["epochs"] * ("tokens" in reader.frame)
    if reader.read("unique_tokens", *quantities, required=required) == "epochs":
        reader.frame["unique_tokens"] = reader.frame["tokens"] / reader.frame["unique_tokens"]
