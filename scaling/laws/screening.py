"""Which rows of a table are finished runs of one experiment."""

from collections.abc import Collection, Mapping

import pandas as pd

from scaling.errors import InputError
from scaling.io.numbers import fold
from scaling.io.tables import SUMMARIES, Table, is_missing
from scaling.laws import columns

_FINISHED = {"done", "finished", "complete", "completed", "success", "succeeded", "successful", "ok", "converged"}
_FAILED = {"failed", "diverged", "crashed", "killed", "oom"}  # these count in any column of notes
_UNFINISHED = _FAILED | {"fail", "error", "pending", "running", "queued", "stopped", "cancelled", "canceled"}
_UNFINISHED |= {"preempted", "timeout", "aborted", "incomplete", "stale"}
GROUPS = {"dataset", "corpus", "data", "tokenizer", "experiment", "variant", "optimizer", "condition", "architecture"}


def _mark(reasons: dict[int, str], rows: pd.Series, reason: str) -> None:
    for row in rows.index[rows]:
        reasons.setdefault(row, reason)


def set_aside(
    table: Table, mapping: Mapping[str, str], where: Mapping[str, str], by: str | None = None
) -> tuple[pd.Series, pd.Series]:
    """The rows that the user did not ask for, then the unfinished runs, with the reason for each."""
    unwanted: dict[int, str] = {}
    for header, wanted in where.items():
        own = table.cells[columns.named(table, header)].map(lambda cell: fold(cell).rstrip("."))
        as_number = pd.to_numeric(own, errors="coerce") == pd.to_numeric(fold(wanted), errors="coerce")
        matches = (own == fold(wanted)) | as_number
        if not matches.any():
            raise InputError(f"{table.name}: no row has {header} = {wanted!r}; it has {', '.join(own.unique()[:20])}")
        _mark(unwanted, ~matches, f"its {header} is not {wanted}")
    if isinstance(table, columns.TypedTable):
        unfinished = {row: status for row, status in table.cells.get("status", {}).items() if status != "done"}
    else:
        unfinished = _read_notes(table, mapping, {*GROUPS, *map(fold, [by, *where])}, unwanted)
    return pd.Series(unwanted, dtype=object), pd.Series(unfinished, dtype=object).drop(list(unwanted), errors="ignore")


def _read_notes(table: Table, mapping: Mapping[str, str], naming: set[str], unwanted: dict[int, str]) -> dict[int, str]:
    """The runs that a spreadsheet marks as unfinished. Its rows of totals are added to `unwanted`.

    A variant may be called `mean` or `failed`, so the columns in `naming` say nothing about a row.
    """
    words = table.cells.map(lambda cell: fold(cell).rstrip("."))
    first, label = words.iloc[:, 0], columns.find(table, "run", mapping)
    is_total = first.isin(SUMMARIES) & ~(first.duplicated(keep=False) & (fold(first.name) in naming))
    _mark(unwanted, is_total, "it sums up other rows")
    reasons = dict(unwanted)
    for header, own in words.items():
        if fold(header) in _FAILED:
            _mark(reasons, ~own.map(is_missing) & ~own.isin({"0", "0.0", "false", "no", "n"}), fold(header))
        is_name = fold(header) in naming or "." in header or (label and header == label.header)
        for word in () if is_name else _FAILED.intersection(own):
            _mark(reasons, own == word, word)
    if status := columns.find(table, "status", mapping):
        for row, word in words[status.header].items():
            if word in _UNFINISHED:
                reasons.setdefault(row, word)
            elif word not in _FINISHED and not is_missing(word) and row not in reasons:
                raise table.error(row, status.header, f"is {word!r:.60} a finished run? Write 'done' or 'failed'")
    return reasons


def refuse_mixtures(table: Table, inputs: pd.DataFrame, headers: Collection[str]) -> None:
    """One law cannot describe two experiments, and yet the fit would succeed."""
    for header in table.cells:
        if fold(header) in headers:
            groups = table.cells.loc[inputs.index, header].map(fold)
            # "small", "base" and "large" name the values of an input, not experiments.
            own = inputs.groupby(groups)
            is_constant = (own.max() - own.min() <= 0.1 * own.min().abs()).all()
            names_an_input = (is_constant & (inputs.max() - inputs.min() > 0.1 * inputs.min().abs())).any()
            mixed = groups.nunique() <= len(groups) / 3 and not names_an_input
            if groups.nunique() > 1 and (mixed or fold(header) == "tokenizer"):
                raise InputError(
                    f"{table.name} mixes runs of {groups.nunique()} kinds in column {header!r} "
                    f"({', '.join(groups.unique()[:12])}). Fit one with --where '{header}={groups.iloc[0]}', "
                    f"compare them with --compare {header!r}, or remove the column if they do belong to one law"
                )
