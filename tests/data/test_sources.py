import gzip
import json
import lzma
import sys
from compression import zstd

import pyarrow
import pyarrow.parquet
import pytest

from scaling.config import Source
from scaling.data import sources
from scaling.errors import InputError
from tests.support import prose

TEXTS = ["one\n  two", "三国 \u2028 x\r\n", "last"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()


def read(folder, **source):
    return [text for part in sources.open_source(Source(**source), str(folder)) for text in part.read()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a b[1].jsonl", LINES),
        ("a.JSONL.GZ", gzip.compress(LINES)),
        ("a.jsonl.xz", lzma.compress(LINES)),
        ("a.json.zst", zstd.compress(LINES[:20]) + zstd.compress(LINES[20:])),
        ("windows.jsonl", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n").replace(b'"text"', b'"Text"')),
    ],
    ids=range(5),
)
def test_json_lines(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path, path=name) == TEXTS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"id": [1, 2, 3], "body": TEXTS}), tmp_path / "a.parquet", row_group_size=2
    )
    assert read(tmp_path, path="a.parquet", field="body") == TEXTS
    with pytest.raises(InputError, match=r"no field 'text' among \['id', 'body'\]"):
        read(tmp_path, path="a.parquet")


def test_folders_and_patterns(tmp_path):
    for name, content in {
        "b.txt": b"\xef\xbb\xbfb\r\n",
        "sub/a.py": b"a",
        ".git/x": b"\0",
        "index.csv": b"1,2",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert read(tmp_path, path=".") == ["b\n", "a"]
    assert read(tmp_path, path="**/*.py") == ["a"]
    (tmp_path / "c.jsonl").write_bytes(LINES)
    assert read(tmp_path, path=".") == ["b\n", *TEXTS]


@pytest.mark.parametrize("line_end", ["\n", ""])
def test_one_long_file_becomes_passages_and_loses_nothing(tmp_path, line_end):
    text = "".join(f"line {number} 三{line_end}" for number in range(150_000))
    (tmp_path / "a.txt").write_text(text, "utf-8")
    passages = read(tmp_path, path="a.txt")
    assert "".join(passages) == text
    assert all(len(passage) <= 32_000 and passage.endswith(line_end) for passage in passages)


def test_the_standard_library_needs_no_download(tmp_path):
    (part,) = sources.open_source(Source(path="stdlib"), str(tmp_path))
    assert {"argparse.py", "asyncio/events.py"} <= set(part.files)
    assert not any("site-packages" in name or name.startswith("test/") for name in part.files)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + b'{"text": "x\n', "a.jsonl, line 4: expected one JSON object"),
        ("a.jsonl", LINES + b'{"text": 7}\n', "line 4: the field 'text' is not text"),
        ("a.jsonl", LINES + b'{"text": "caf\xe9"}\n', "line 4: not UTF-8"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "line 1: not UTF-8"),
        ("a.json", b'[{"text": "x"}]', "line 1: expected one JSON object"),
        ("a.txt", b"fine\n" * 9000 + b"caf\xe9\n", "a.txt, line 9001: not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-12], "damaged or cut short"),
        ("a.jsonl.zst", zstd.compress(LINES)[:-5], "damaged or cut short"),
        ("a.parquet", b"nonsense", "not a readable Parquet file"),
        ("a.csv", b"text\nx", "convert or unpack"),
        ("a.bin", b"\0\0", "data.tokenizer.path must name"),
    ],
    ids=range(12),
)
def test_bad_files_are_refused_with_their_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path, path=name)


def test_a_tfds_dataset_by_name_and_by_folder_without_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    from scaling.data.tfds import tfds

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))  # read at import, perhaps by an earlier test
    texts = [*prose(300, words=5), "三国"]

    class MadeUpProse(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from enumerate({"text": text} for text in texts)

    assert read(tmp_path, tfds="made_up_prose") == texts  # prepared on first use
    assert read(tmp_path, tfds="made_up_prose/1.0.0", split="train[10:20]") == texts[10:20]
    monkeypatch.setattr(sources, "PART_BYTES", 2000)
    assert len(sources.open_source(Source(tfds="made_up_prose"), "/nowhere")) > 2
    assert read(tmp_path, tfds="made_up_prose") == texts
    assert "tensorflow" not in sys.modules
    with pytest.raises(InputError, match="no split 'test'; it has train"):
        read(tmp_path, tfds="made_up_prose", split="test")
