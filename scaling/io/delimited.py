"""Reads CSV and TSV files. Python's csv module parses them, and this module detects their quoting and spacing."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator

from scaling.errors import InputError

SEPARATORS = ",;\t|"
_QUOTED_CELL = re.compile(r'(?<![^\t\r\n])"((?:[^"]|"")*+)"(?![^\t\r\n])')
_INDENT = re.compile(' ++(?!")')
_LINE = re.compile(r"(?!\Z)[^\r\n]*+\r?\n?")
Row = tuple[int, list[str]]


def leading_rows(text: str, separator: str) -> Iterator[Row]:
    """Parses rows lazily, to find the header. Title lines above it need not be valid CSV."""
    lines = (match[0] for match in _LINE.finditer(text))
    with contextlib.suppress(csv.Error):
        yield from enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1)


def _quotes_are_text(name: str, table: str) -> bool:
    """A plain TSV has no quoting, so its quotation marks are text. Spreadsheets and pandas quote a TSV as a CSV."""
    if '"' in _QUOTED_CELL.sub("", table):  # a program that quotes cells would have quoted this one
        return True
    header, *rows = (line.split("\t") for line in re.split("[\r\n]+", table) if line.strip())
    quoted = _QUOTED_CELL.findall(table)
    width = max((number for number, cell in enumerate(header, 1) if cell), default=0)  # some lines end in a spare tab
    is_ragged = any(len(row) < width or any(row[width:]) for row in rows)
    if not quoted or is_ragged or any(cell.startswith('"') for cell in header) or any('""' in cell for cell in quoted):
        return False
    if spanning := [cell for cell in quoted if re.search("[\t\r\n]", cell)]:
        if any("\n\t" in cell for cell in spanning):  # indented code
            return False
        if width > 1 and all(cell.count("\t") > 1 for cell in spanning):  # too many tabs to fall into columns by chance
            return True
        raise InputError(
            f"{name}: the quotation marks around {spanning[0]!r:.60} may be text, or may join several lines into one "
            "cell. Save the table as CSV or JSON Lines"
        )
    columns = list(zip(*(row[:width] for row in rows), strict=True))
    as_excel = all(("," in cell) == cell.startswith('"') for column in columns for cell in column)
    return not (as_excel or any(all(cell.startswith('"') for cell in column) for column in columns))


def rows_from(name: str, text: str, separator: str, header_row: int) -> Iterator[Row]:
    """The header, and the rows below it."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    lines = io.StringIO(text, newline="")
    titles = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for _ in range(header_row - 1):
        next(titles)
    table = lines.read()
    # A space after a separator is text, unless the header has them too, as in a hand-typed table.
    is_spaced = f"{separator} " in re.sub('"[^"]*"', '""', re.split("[\r\n]", table, maxsplit=1)[0])
    is_plain = separator == "\t" and '"' in table and _quotes_are_text(name, table)
    reader = csv.reader(
        lines := io.StringIO(table, newline=""),
        delimiter=separator,
        skipinitialspace=is_spaced,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        strict=True,  # otherwise an unclosed quote would swallow the rows after it
    )
    number, start = header_row - 1, 0
    try:
        for number, cells in enumerate(reader, header_row):
            if is_spaced and cells and (indent := _INDENT.match(table, start)):  # keep the first cell's own indentation
                cells[0] = indent[0] + cells[0]
            start = lines.tell()
            yield number, cells
    except csv.Error as error:
        raise InputError(f"{name}, row {number + 1}: check its quotes ({error})") from error
