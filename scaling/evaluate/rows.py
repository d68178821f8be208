"""The rows of a task's split, from TFDS or from files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scaling.data.numbered import missing_parts
from scaling.errors import InputError
from scaling.evaluate.task import Task
from scaling.evaluate.templates import Template, field_name
from scaling.io import storage, tables

_PLAIN_TEXT = re.compile(r"\.(txt|text|md|raw)(\.(gz|xz|zst|bz2))?$", re.IGNORECASE)


class Row(NamedTuple):
    origin: str
    number: int  # as an editor shows it
    fields: dict[str, Any]  # keyed by `field_name`. Empty cells are left out

    @property
    def where(self) -> str:
        return f"{self.origin}, row {self.number}"


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value.tolist()] if isinstance(value, np.ndarray) else value


def _text_rows(path: str) -> Iterator[Row]:
    text = tables.decoded(path, tables.read_whole(path))
    if "\0" in text or not text.strip():
        raise InputError(f"{path} " + ("holds a NUL byte, so it is not UTF-8 text" if text.strip() else "is empty"))
    yield Row(path, 1, {"text": re.sub("\r\n?", "\n", text)})


def table_rows(source: str | pd.DataFrame, wanted: set[str]) -> Iterator[Row]:
    table = tables.read_table(source, lambda name: field_name(name) in wanted)
    path = source if isinstance(source, str) else table.name
    names = [field_name(name) for name in table.cells.columns]
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise InputError(f"{path}: more than one column is named {twice[0]!r}")
    for number, cells in zip(table.cells.index, table.cells.to_numpy().tolist(), strict=True):
        if table.separator:
            cells = [cell and cell.replace("\r\n", "\n") for cell in cells]
        yield Row(path, number, {name: _plain(x) for name, x in zip(names, cells, strict=True) if x is not None})


@dataclass(frozen=True)
class Dataset:
    task: Task
    place: str  # a folder, a file, or a name in TFDS
    is_tfds: bool

    @classmethod
    def find(cls, task: Task, data: str | None) -> Dataset:
        """`data` overrides the task's own. It is one file, a folder of splits, or a folder of such folders."""
        if not (place := data or task.data.path):
            if not task.data.tfds:
                raise InputError(f"the task {task.name} needs --data: {task.data.origin or 'it names no data itself'}")
            return cls(task, task.data.tfds, True)
        if not storage.exists(place):
            raise InputError(f"the data {place} of the task {task.name} does not exist")
        inner = [storage.join(place, name) for name in (task.name, task.data.folder) if name]
        if own := next(filter(storage.is_folder, inner), None):
            if files := cls(task, place, False)._files(task.split):
                raise InputError(f"both {files[0]} and the folder {own} could be the data of {task.name}; name one")
            place = own
        names = storage.names_in(place) if storage.is_folder(place) else []
        has_records = any(".array_record" in name or ".tfrecord" in name for name in names)
        return cls(task, place, has_records and "dataset_info.json" in names)

    def _files(self, split: str) -> list[str]:
        if not storage.is_folder(self.place):
            return [self.place] if split == self.task.split else []
        pattern = re.compile(rf"{re.escape(split)}(-\d+-of-\d+(?:-[0-9a-f]+)?)?((\.\w+){{1,2}})", re.IGNORECASE)
        found = [match for name in storage.names_in(self.place) if (match := pattern.fullmatch(name))]
        names = [match[0] for match in found]
        if len({(bool(match[1]), match[2]) for match in found}) > 1:
            raise InputError(f"{self.place}: {' and '.join(names[:3])} each hold {split}; keep one")
        for absent in missing_parts(self.place, names):
            raise InputError(f"{self.place} lacks {absent}. Fetch them, or rename one part to {split} to score only it")
        return [storage.join(self.place, name) for name in names]

    def _builder(self) -> Any:
        from scaling.data import tfds

        return tfds.open_dataset(self.place, ".")

    def has(self, split: str) -> bool:
        if self.is_tfds:
            return self.task.data.tfds_splits.get(split, split).split("[")[0] in self._builder().info.splits
        return bool(self._files(split))

    def training_split(self) -> str:
        """The split that fine-tuning trains on."""
        task = self.task
        split = task.shots_from if task.shots_from != task.split else "train"
        if split == task.split or not self.has(split):
            raise InputError(
                f"fine-tuning on {task.name} needs a training split apart from the evaluation split, {task.split}: "
                f"its data must be a folder with both, and {self.place} has no {split} of its own"
            )
        return split

    def _tfds_rows(self, split: str) -> Iterator[Row]:
        from scaling.data import tfds

        split = self.task.data.tfds_splits.get(split, split)
        for number, example in enumerate(tfds.rows(self._builder(), split), 1):
            row = Row(f"{self.place}, split {split}", number, {field_name(name): x for name, x in example.items()})
            for name, source in self.task.data.tfds_fields.items():
                row.fields[field_name(name)] = Template.of(source).text(row.fields, row.where)
            yield row

    def rows(self, split: str) -> Iterator[Row]:
        if self.is_tfds:
            yield from self._tfds_rows(split)
            return
        if not (files := self._files(split)):
            found = ", ".join(storage.names_in(self.place)[:10]) or "nothing"
            raise InputError(f"{self.place} has no file of the split {split!r}, such as {split}.csv; it has {found}")
        task = self.task
        sources = (task.prompt, task.label, task.text, *task.choices, *task.labels, *task.target, *task.texts)
        wanted = {field for source in sources if source for field in Template.of(source).fields}
        for path in files:
            yield from _text_rows(path) if task.text and _PLAIN_TEXT.search(path) else table_rows(path, wanted)
