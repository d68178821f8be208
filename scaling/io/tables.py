"""Reads users' tables: CSV, TSV, JSON Lines, Parquet and xlsx."""

import io
import itertools
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from scaling.errors import InputError
from scaling.io import delimited, storage
from scaling.io.numbers import fold, parse_number

MAX_BYTES = 256 * 2**20  # after decompression
MAX_ROWS = 500_000
SUMMARIES = {"total", "totals", "sum", "average", "mean", "median"}  # a row that starts so is not data
_HEADER_WITHIN = 30  # rows
_MISSING = {"", "na", "n/a", "nan", "null", "none", "-", "–", "—"}
# The pattern of a number for each decimal mark. The other mark may separate thousands.
_NUMBER = {
    mark: re.compile(rf"[-+]?([1-9]\d{{0,2}}([{other} '_]\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d+)? ?[kmbgt%]?")
    for mark, other in (".,", ",.")
}

Row = tuple[int, Sequence[Any]]  # its number, as an editor shows it, and its cells


def is_missing(cell: object) -> bool:
    return fold(cell) in _MISSING


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    cells: pd.DataFrame  # as stored, with None where empty. The index numbers the rows as an editor does
    separator: str = ""

    def error(self, row: object, column: str, problem: str) -> InputError:
        return InputError(f"{self.name}, row {row}, column {column!r}: {problem}")

    def numbers(self, column: str, rows: pd.Index | None = None) -> pd.Series:
        """The column as floats, with NaN where a value is missing. Any other non-numeric cell is an error."""
        cells = self.cells[column] if rows is None else self.cells.loc[rows, column]
        readings = {row: _readings(cell) for row, cell in cells.items()}
        marks = {".", ","}
        for row, reading in readings.items():
            if not reading:
                raise self.error(row, column, f"{cells[row]!r:.60} is not a number (write it like 1500, 70M or 1.4e12)")
            marks &= reading.keys()
            if not marks:
                raise self.error(row, column, f"{cells[row]!r} has another decimal mark than the rows above it")
        ambiguous = [row for row, reading in readings.items() if len(marks) == 2 and _is_ambiguous(reading)]
        for row in ambiguous:
            # 3.512 is a decimal unless other cells use decimal commas. 3,512 is a decimal only if other cells do.
            marks &= {"," if "," in cells[row] else "."}
            if not marks or marks != (self._decimal_marks or {"."}):
                meanings = " or ".join(f"{value:g}" for value in readings[row].values())
                advice = "use one decimal mark in the whole table, and no thousands separators"
                raise self.error(row, column, f"{cells[row]!r} could be {meanings}; {advice}")
        mark = max(marks)
        return pd.Series([reading[mark] for reading in readings.values()], index=cells.index, dtype=float)

    def labels(self, column: str, rows: pd.Index | None = None) -> pd.Series:
        """The column as text. Labels are merged if they differ only in case, a final full stop, or as 1 and 1.0."""
        spellings: dict[str, str] = {}
        labels = {}
        for row, cell in (self.cells[column] if rows is None else self.cells.loc[rows, column]).items():
            if cell is None:
                raise self.error(row, column, "the value is missing")
            text = re.sub(r"^(\d+)\.0$|^'(?=[-=+@])", r"\1", str(cell).strip())  # csv_bytes adds that apostrophe
            labels[row] = spellings.setdefault(fold(text).rstrip(".\0"), text)
        return pd.Series(labels, dtype=object)

    @cached_property
    def _decimal_marks(self) -> set[str]:
        marks: set[str] = set()
        for cell in self.cells.head(1000).to_numpy().flat:
            reading = _readings(cell)
            if len(reading) == 1:
                marks |= reading.keys()
            elif self.separator == ";" and _is_ambiguous(reading) and "," in cell:
                marks.add(",")
        return marks


def _readings(cell: object) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a number."""
    text = fold(cell).replace("−", "-")
    if text in _MISSING:
        return dict.fromkeys(".,", math.nan)
    readings = {}
    for mark, pattern in _NUMBER.items():
        if len(text) < 100 and pattern.fullmatch(text):
            plain = re.sub(rf"[^-+\w{mark}]|_", "", text).replace(",", ".")
            try:
                readings[mark] = parse_number(plain) / (100 if text.endswith("%") else 1)
            except ValueError:
                return {}
    stored_as_number = not isinstance(cell, str) and "." in readings
    return dict.fromkeys(".,", readings["."]) if stored_as_number else readings


def _is_ambiguous(reading: dict[str, float]) -> bool:
    return len(reading) == 2 and abs(reading["."] - reading[","]) > 0


def read_table(source: storage.PathLike | pd.DataFrame, is_column: Callable[[str], bool]) -> Table:
    """Reads a DataFrame, or a file by its extension. The header is the row where most names pass `is_column`."""
    if isinstance(source, pd.DataFrame):
        return _from_frame("the table", source)
    name = os.fspath(source)
    endings = name.lower().rsplit("/", 1)[-1].split(".")[1:]
    data = read_whole(name)
    try:
        if {"parquet", "pq"} & set(endings[-2:]):
            return _from_parquet(name, data)
        if {"xlsx", "xlsm"} & set(endings[-2:]):
            return _from_workbook(name, data, is_column)
        if {"xls", "ods", "numbers"} & set(endings[-1:]):
            raise InputError(f"{name}: this format is not supported; save it as xlsx or CSV")
        text = decoded(name, data)
        if {"jsonl", "ndjson", "json"} & set(endings[-2:]):
            return _from_json_lines(name, text)
        return _from_text(name, text, is_column)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, KeyError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {name} as a table: {error}") from error


def read_whole(name: str) -> bytes:
    with storage.open_decompressed(name) as file:
        data = file.read(MAX_BYTES + 1)
    _check_size(name, len(data))
    return data


def decoded(name: str, data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: the text is not UTF-8; save it as UTF-8") from error


def _check_size(name: str, size: int = 0, rows: int = 0) -> None:
    if size > MAX_BYTES or rows > MAX_ROWS:
        raise InputError(f"{name} is too large: the limits are {MAX_BYTES // 2**20} MiB and {MAX_ROWS:,} rows")


def _from_frame(name: str, frame: pd.DataFrame) -> Table:
    _check_size(name, rows=len(frame))
    if any(level is not None and level not in frame.columns for level in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    cells = frame.astype(object).where(frame.notna(), None)
    return _assemble(name, list(frame.columns), enumerate(cells.to_numpy().tolist(), 1))


def _from_parquet(name: str, data: bytes) -> Table:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
    _check_size(name, rows=file.metadata.num_rows)
    return _from_frame(name, file.read().to_pandas())


def _from_json_lines(name: str, text: str) -> Table:
    _check_size(name, rows=text.count("\n"))
    records = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {number}: each line must be one JSON object ({error})") from error
        if not isinstance(record, dict):
            raise InputError(f"{name}, line {number}: each line must be one JSON object")
        records[number] = record
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    _check_size(name, size=8 * len(header) * len(records))
    return _assemble(name, header, ((number, [*map(record.get, header)]) for number, record in records.items()))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return record


def _find_header(rows: Iterable[Row], is_column: Callable[[str], bool]) -> tuple[tuple[int, int], int]:
    """The best header's score and row number. Rows rank by recognized names or, if they have none, by width."""

    def score(row: Row) -> tuple[int, int]:
        names = [str(cell) for cell in row[1] if fold(cell)]
        known = sum(map(is_column, names))
        return known, 0 if known else len(names)

    best = max(itertools.islice(rows, _HEADER_WITHIN), key=score, default=(0, ()))
    return score(best), best[0]


def _cells_at(rows: Iterator[Row], wanted: int) -> Sequence[Any]:
    return next((cells for number, cells in rows if number == wanted), ())


def _from_text(name: str, text: str, is_column: Callable[[str], bool]) -> Table:
    separators = sorted(delimited.SEPARATORS, key=lambda separator: (separator == "\t") != (".tsv" in name.lower()))
    headers = {each: _find_header(delimited.leading_rows(text, each), is_column) for each in separators}
    separator = max(headers, key=lambda separator: headers[separator][0])
    rows = delimited.rows_from(name, text, separator, header_row := headers[separator][1])
    return _assemble(name, _cells_at(rows, header_row), rows, separator)


def _from_workbook(name: str, data: bytes, is_column: Callable[[str], bool]) -> Table:
    import openpyxl

    _check_size(name, sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()))
    sheets = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets
    sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    for sheet in sheets:
        sheet.reset_dimensions()  # some writers store a wrong extent, which would cut the table short
    headers = {sheet: _find_header(enumerate(sheet.values, 1), is_column) for sheet in sheets}
    best = max(score for score, _ in headers.values())
    sheet, *rivals = [sheet for sheet in sheets if headers[sheet][0] == best]
    if rivals and best[0]:
        titles = " and ".join(repr(each.title) for each in (sheet, *rivals))
        raise InputError(f"{name}: the sheets {titles} each hold such a table; save the one you mean on its own")
    rows = enumerate(sheet.values, 1)
    return _assemble(name, _cells_at(rows, headers[sheet][1]), rows)


def _assemble(name: str, header: Sequence[Any], rows: Iterable[Row], separator: str = "") -> Table:
    names = ["" if cell is None else str(cell).strip() for cell in header]
    width = max((i + 1 for i, column in enumerate(names) if column), default=0)
    kept: dict[int, list[Any]] = {}
    for number, cells in rows:
        _check_size(name, size=8 * width * len(kept), rows=len(kept) + 1)
        values = [None if isinstance(cell, str) and not cell.strip() else cell for cell in cells]
        if separator and any(value is not None for value in values[width:]):
            raise InputError(f"{name}, row {number}: it has more cells than the header's {width}")
        if any(value is not None for value in values[:width]):
            kept[number] = values[:width] + [None] * (width - len(values))
    if not kept:
        raise InputError(f"{name} has no rows of data")
    frame = pd.DataFrame(list(kept.values()), index=list(kept), columns=names[:width], dtype=object)
    frame = frame.loc[:, frame.columns != ""]
    if frame.columns.has_duplicates:
        raise InputError(f"{name}: two columns are named {frame.columns[frame.columns.duplicated()][0]!r}")
    return Table(name, frame, separator)


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-=+@]|[\t\r]", cell) else cell

    safe = frame.rename(columns=as_text)
    for column in safe.select_dtypes(exclude="number"):
        safe[column] = pd.Series(map(as_text, safe[column]), index=safe.index, dtype=object)
    # CRLF, so that a cell holding either kind of line end is quoted.
    return safe.to_csv(index=False, lineterminator="\r\n").encode()
