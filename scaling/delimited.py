"""The cells of CSV and TSV files. Python's csv module reads them; this decides how a file's writer meant them."""

import csv
import io
import re
from collections.abc import Iterator

from scaling.errors import InputError

SEPARATORS = ",;\t|"
_QUOTED_CELL = re.compile(r'(?<![^\t\r\n])"((?:[^"]|"")*+)"(?![^\t\r\n])')
Row = tuple[int, list[str]]


def leading_rows(text: str, separator: str) -> Iterator[Row]:
    """For finding the header, under a title that may follow no rule."""
    try:
        yield from enumerate(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True), 1)
    except csv.Error:
        return


def _quotes_are_text(name: str, table: str) -> bool:
    """A plain TSV has no quoting, so its quotation marks are text. Spreadsheets and pandas quote a TSV as a CSV."""
    if '"' in _QUOTED_CELL.sub("", table):  # a writer that quotes would have quoted this one
        return True
    header, *rows = (line.split("\t") for line in re.split("[\r\n]+", table) if line.strip())
    quoted = _QUOTED_CELL.findall(table)
    if not quoted or any(cell.startswith('"') for cell in header) or any(len(row) != len(header) for row in rows):
        return False
    if spanning := [cell for cell in quoted if re.search("[\t\r\n]", cell)]:
        if len(header) > 1 and all(cell.strip() for row in rows for cell in row):  # each line is a whole row
            return True
        raise InputError(
            f"{name}: the quotation marks around {spanning[0]!r:.60} may be text, or may join several lines into one "
            "cell. Save the table as CSV or JSON Lines"
        )
    is_needed = all(re.search('[",]', cell) for cell in quoted)
    return not (is_needed or any(all(cell.startswith('"') for cell in column) for column in zip(*rows, strict=True)))


def rows_from(name: str, text: str, separator: str, header_row: int) -> Iterator[Row]:
    """The header, and the rows below it."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    lines = io.StringIO(text, newline="")
    titles = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for _ in range(header_row - 1):
        next(titles)
    table = lines.read()
    # A space after a separator is text, unless the header has them too, as in a table that was typed.
    is_spaced = f"{separator} " in re.split("[\r\n]", table, maxsplit=1)[0]
    is_plain = separator == "\t" and '"' in table and _quotes_are_text(name, table)
    reader = csv.reader(
        io.StringIO(table, newline=""),
        delimiter=separator,
        skipinitialspace=is_spaced,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        strict=True,  # or a quote left open would swallow the rows after it
    )
    number = header_row - 1
    try:
        for number, cells in enumerate(reader, header_row):
            yield number, cells
    except csv.Error as error:
        raise InputError(f"{name}, row {number + 1}: check its quotes ({error})") from error
