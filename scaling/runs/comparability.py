"""Reasons why the losses of a study's runs may not compare. The report and a fit to the study's folder give them."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from scaling.data.held_out import describe_leaks
from scaling.data.store import TokenStore
from scaling.io.settings import digest_of
from scaling.runs.planned import PlannedRun, distinct
from scaling.runs.pretrained import StudyRuns
from scaling.runs.provenance import PROGRAM
from scaling.runs.records import Record


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def made_from(description: Record) -> dict[str, str]:
    """The fingerprint that a run recorded when it started."""
    return description["code"] | {"the tokens": description["tokens"]}


def differ_in_validation(stores: Iterable[TokenStore]) -> bool:
    return len({sum(shard.text_bytes for shard in next(iter(store.validation.values()))) for store in stores}) > 1


def _differing(records: Iterable[Record]) -> dict[str, list[str]]:
    values = collections.defaultdict(set)
    for record in records:
        for key, value in record.items():
            values[key].add(value)
    return {key: sorted(found) for key, found in values.items() if len(found) > 1}


def comparability_warnings(
    folder: StudyRuns, runs: Sequence[PlannedRun], stores: Sequence[TokenStore]
) -> Iterator[str]:
    yield from describe_leaks(stores)
    if differ_in_validation(stores):
        yield "The variants were scored on different text, so their losses do not compare."
    notes, code, software, precisions = folder.stale_notes(), [], [], []
    for run in distinct(runs):
        if made := folder.run(run.id).description():
            note = notes.get(run.id, {})
            is_unchanged = note.get("made") == digest_of(made_from(made)) and not note["cause"]
            code.append(note["now"] if is_unchanged else made["code"])
            for record in (made, folder.run(run.id).result() or {}):  # a run may be resumed on another machine
                software.append(record.get("software", {}))
                precisions += [{str(run.spec.precision): record["precision"]}] if "precision" in record else []
    kept = collections.defaultdict(list)
    for name, note in notes.items():
        if note["kept"]:
            kept[note["cause"]].append(name)
    for cause, names in kept.items():
        yield f"Stale results were kept with `--stale keep` ({some(names)}): {cause}."
    if files := sorted(_differing(code).keys() - {PROGRAM, "the tokens"}):
        yield f"These runs were trained by several versions of {some(files)}, so their losses may not compare."
    if versions := {name: found for name, found in _differing(software).items() if name not in ("scaling", "commit")}:
        listed = "; ".join(f"{name} {' and '.join(found)}" for name, found in versions.items())
        yield f"These runs were trained with several versions of their libraries ({listed}), which may shift a loss."
    if "auto" in _differing(precisions):
        yield "`precision: auto` gave bfloat16 on some machines and float32 on others, which may shift a loss."
