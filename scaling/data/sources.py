"""Corpora as streams of documents."""

import functools
import io
import json
import logging
import posixpath
import re
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from scaling.config import STDLIB, Source
from scaling.data.numbered import missing_parts
from scaling.data.token_files import TOKEN_FILE, read_token_file
from scaling.data.tokenizer import Tokenizer
from scaling.errors import InputError
from scaling.io import storage

log = logging.getLogger(__name__)

MAX_LINE = 64_000_000  # characters of one JSON line
WHOLE_FILE = 1_000_000  # a text file with more characters is split into several documents
PASSAGE = 16_000  # characters of each such document
PART_BYTES = 2**28

_COMPRESSED = r"(\.(gz|xz|zst|bz2))?$"
_JSON_LINES = re.compile(r"\.(jsonl|ndjson|json)" + _COMPRESSED, re.IGNORECASE)
_PARQUET = re.compile(r"\.parquet$", re.IGNORECASE)
_TXT = re.compile(r"\.(txt|text)" + _COMPRESSED, re.IGNORECASE)
_NOT_A_CORPUS = re.compile(r"\.(csv|tsv|xlsx|zip|tar|tgz|pdf|docx)" + _COMPRESSED, re.IGNORECASE)
# Tests and tables, which some installations lack, and what other packages put there.
_NOT_STDLIB = re.compile(r"^((site|dist)-packages|tests?|idlelib|encodings|pydoc_data|config-.*|_sysconfigdata.*)$")
_NOT_TEXT = re.compile("[\ud800-\udfff]")


class Stream(NamedTuple):
    """The documents of one file, or of one slice of a TFDS split."""

    name: str
    read: Callable[[], Iterator[str]]


@dataclass(frozen=True)
class SourcePart:
    """The portion of a corpus that one job tokenizes at a time."""

    files: dict[str, str]  # each file's path, by a name that does not change when the corpus is moved
    size: int  # bytes of the files
    streams: list[Stream]

    def read(self) -> Iterator[str]:
        return (text for stream in self.streams for text in stream.read())


def open_source(
    source: Source, folder: str, tokenizer: Tokenizer | None = None, out: str | None = None
) -> list[SourcePart]:
    """Lists a source's files without reading them. Paths are relative to `folder`, and files in `out` are skipped."""
    if source.tfds:
        return _tfds_parts(source, folder)
    files = _stdlib_files() if source.path == STDLIB else _find_files(storage.resolve(source.label, folder), out)

    def read(path: str) -> Iterator[str]:
        if TOKEN_FILE.search(path):
            return read_token_file(path, source.dtype, tokenizer)
        return _read_file(path, source.field, alone=len(files) == 1)

    groups: list[dict[str, str]] = []
    sizes: list[int] = []
    for name, path in files.items():
        if not groups or sizes[-1] >= PART_BYTES:
            groups.append({})
            sizes.append(0)
        groups[-1][name] = path
        sizes[-1] += storage.size(path)
    return [
        SourcePart(group, size, [Stream(path, functools.partial(read, path)) for path in group.values()])
        for group, size in zip(groups, sizes, strict=True)
    ]


def _tfds_parts(source: Source, folder: str) -> list[SourcePart]:
    from scaling.data import tfds

    builder = tfds.open_dataset(source.tfds or "", folder)
    splits, sizes = tfds.divide(builder, source.split or "train", PART_BYTES)
    names = list(sizes)

    def read(split: Any) -> Iterator[str]:
        for number, row in enumerate(tfds.rows(builder, split), 1):
            yield _text_of(row, source.field, f"{source.tfds}, example {number} of {split}")

    return [
        SourcePart(
            {name: storage.join(builder.data_dir, name) for name in names[index :: len(splits)]},
            sum(sizes.values()) // len(splits),
            [Stream(f"{source.tfds}, {split}", functools.partial(read, split))],
        )
        for index, split in enumerate(splits)
    ]


def _stdlib_files() -> dict[str, str]:
    root = sysconfig.get_path("stdlib")
    files = {}
    for top in storage.names_in(root):
        if not _NOT_STDLIB.match(top):
            inside = storage.files_under(storage.join(root, top)) if storage.is_folder(storage.join(root, top)) else []
            for name in [top, *(f"{top}/{inner}" for inner in inside)]:
                if name.endswith(".py") and not {"test", "tests"} & set(name.split("/")):
                    files[name] = storage.join(root, name)
    return files


def _in_folder(path: str) -> list[str]:
    names = [name for name in storage.files_under(path) if not re.search(r"(^|/)(\.|__pycache__|__MACOSX)|~$", name)]
    wanted = [name for name in names if _JSON_LINES.search(name) or _PARQUET.search(name) or TOKEN_FILE.search(name)]
    if wanted:  # other files beside a dataset's records are usually its README or index
        wanted += [name for name in names if _TXT.search(name)]
    else:
        wanted = [name for name in names if not _NOT_A_CORPUS.search(name)]
    if skipped := sorted(set(names) - set(wanted)):
        log.info("%s: leaving out %d files that are not corpus files: %s", path, len(skipped), ", ".join(skipped[:5]))
    if not wanted:
        raise InputError(f"the corpus folder {path} holds no text, JSON Lines or Parquet file")
    # People often fetch only the first parts of a large corpus, so missing ones are only a warning.
    for absent in missing_parts(path, wanted):
        log.warning("%s lacks %s.", path, absent)
    return sorted(wanted)


def _find_files(path: str, out: str | None) -> dict[str, str]:
    if storage.is_folder(path):
        if out and storage.is_inside(out, path):
            raise InputError(f"the output folder {out} lies inside the corpus {path}; choose one outside it")
        return {name: storage.join(path, name) for name in _in_folder(path)}
    matches = (found for found in storage.matching(path) if not (out and storage.is_inside(found, out)))
    if not (paths := [path] if storage.exists(path) else list(matches)):
        raise InputError(f"the corpus {path} does not exist")
    root = posixpath.commonpath([posixpath.dirname(found) for found in paths])
    return {posixpath.relpath(found, root): found for found in paths}


def _read_file(path: str, field: str, alone: bool) -> Iterator[str]:
    if _NOT_A_CORPUS.search(path):
        raise InputError(f"{path}: a corpus is text, JSON Lines or Parquet; convert or unpack this file first")
    with storage.open_decompressed(path) as file:
        if _PARQUET.search(path):
            yield from _parquet_documents(file, path, field)
            return
        # Invalid bytes are decoded as surrogates, so that the error can name their line.
        text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
        yield from _json_documents(text, path, field) if _JSON_LINES.search(path) else _passages(text, path, alone)


def _passages(file: IO[str], path: str, alone: bool) -> Iterator[str]:
    """A text file is one document. If it is very long, or its source's only file, it is split at line ends."""
    text, line = file.read(WHOLE_FILE), 1
    size = PASSAGE if alone or len(text) == WHOLE_FILE else WHOLE_FILE
    while text:
        end = text.find("\n", size, 2 * size) + 1 or 2 * size
        passage, text = text[:end], text[end:]
        if "\0" in passage or (not passage.isascii() and _NOT_TEXT.search(passage)):
            line += passage.count("\n", 0, next(re.finditer("[\0\ud800-\udfff]", passage)).start())
            raise InputError(
                f"{path}, line {line}: not UTF-8 text. Save it as UTF-8, or choose files by a pattern: 'folder/*.txt'"
            )
        line += passage.count("\n")
        yield passage
        if len(text) < 2 * size:
            text += file.read(4 * PASSAGE)


def _json_documents(file: IO[str], path: str, field: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        where = f"{path}, line {number}"
        if len(line) == MAX_LINE:
            raise InputError(f"{where}: longer than the limit of {MAX_LINE:,} characters")
        if not line.isspace():
            try:
                row = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                cause = "not UTF-8 text" if _NOT_TEXT.search(line) else getattr(error, "msg", error)
                raise InputError(f"{where}: expected one JSON object per line ({cause})") from None
            yield _text_of(row, field, where)


def _parquet_documents(file: IO[bytes], path: str, field: str) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        column = find_field(table.schema_arrow.names, field, path)
        rows = (row for batch in table.iter_batches(256, columns=[column]) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield _text_of(row, column, f"{path}, row {number}")
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def find_field(names: Any, field: str, where: str) -> str:
    """Returns the one of `names` that matches `field`, ignoring letter case."""
    matches = [field] if field in names else [name for name in names if name.strip().lower() == field.lower()]
    if len(matches) != 1:
        raise InputError(f"{where}: no field {field!r} among {list(names)[:20]}; name the right one with `field`")
    return matches[0]


def _text_of(row: Any, field: str, where: str) -> str:
    if not isinstance(row, dict):
        raise InputError(f"{where}: expected one JSON object per line, with the field {field!r}")
    value = row[find_field(row, field, where)]
    if value is None:
        return ""
    if not isinstance(value, str):
        raise InputError(f"{where}: the field {field!r} is not text, but {value!r:.40}")
    if not value.isascii() and _NOT_TEXT.search(value):
        raise InputError(f"{where}: not UTF-8 text")
    return value
