import os
from pathlib import Path

import numpy as np
import pytest

from scaling.config import DataConfig
from scaling.data import prepare, sources
from scaling.data.prepare import Preparation
from scaling.data.store import TokenStore
from scaling.data.tokenizer import train_tokenizer
from scaling.errors import InputError
from tests.support import prose, wait_until, write_jsonl


def preparation(folder, **data):
    return Preparation(DataConfig(**{"tokenizer": {"vocab": 300}} | data), str(folder), "/elsewhere")


def build(folder, name="store", **data):
    preparation(folder, **data).build(str(folder / name))
    return TokenStore.open(str(folder / name))


def token_lists(store, shards):
    tokens = np.concatenate([np.fromfile(Path(store.folder, shard.file), "<u2") for shard in shards])
    return [part[1:].tolist() for part in np.split(tokens, np.flatnonzero(tokens == store.separator))[1:]]


def texts_of(store, shards):
    return [store.tokenizer.decode(tokens) for tokens in token_lists(store, shards)]


def test_each_document_is_kept_or_held_out_and_no_duplicate_leaks(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_TOKENS", 4000)
    monkeypatch.setattr(prepare, "_GROUP_BYTES", 5000)
    texts = [f"{text}三" for text in prose(100, words=60)]
    files = [write_jsonl(tmp_path / "a.jsonl", texts), write_jsonl(tmp_path / "b.jsonl", texts[::-1])]
    store = build(tmp_path, sources=list(map(str, files)))
    held_out = texts_of(store, store.validation["held_out"])
    assert 4 <= len(held_out) == len(set(held_out)) <= 5
    assert texts_of(store, store.train[0]) == [text for text in texts + texts[::-1] if text not in held_out]
    assert len(store.train[0]) > 3
    assert store.validation["held_out"][0].text_bytes == len("".join(held_out).encode())


def test_named_validation_sets_are_whole_and_leave_training(tmp_path):
    texts = prose(30)
    for name, part in {"train": texts[:25], "near": texts[20:], "far": ["三国"]}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", part)
    store = build(tmp_path, sources="train.jsonl", validation={"near": "near.jsonl", "far": "far.jsonl"})
    assert texts_of(store, store.train[0]) == texts[:20]
    assert {name: texts_of(store, shards) for name, shards in store.validation.items()} == {
        "near": texts[20:],
        "far": ["三国"],
    }


def test_held_out_text_has_the_mixture_of_training(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", prose(1000, words=20))
    write_jsonl(tmp_path / "b.jsonl", [text.upper() for text in prose(1000, 1, words=20)])
    store = build(tmp_path, sources=[{"path": "a.jsonl", "weight": 3}, {"path": "b.jsonl", "weight": 1}])
    assert np.mean([text.isupper() for text in texts_of(store, store.validation["held_out"])]) == pytest.approx(
        0.25, abs=0.04
    )


@pytest.mark.parametrize("surveyed", [4e9, 0])
def test_jobs_that_share_the_work_make_the_same_store(tmp_path, monkeypatch, surveyed):
    monkeypatch.setattr(sources, "PART_BYTES", 1)
    monkeypatch.setattr(prepare, "SURVEYED_BYTES", surveyed)
    for number in range(17):
        write_jsonl(tmp_path / f"{number}.jsonl", prose(20, number))
    data = {"sources": "*.jsonl", "held_out_bytes": 4200, "tokenizer": {"vocab": 300, "sample_bytes": 8000}}
    for index in (2, 0, 2, 1):
        assert not TokenStore.exists(str(tmp_path / "shared"))
        preparation(tmp_path, **data).build(str(tmp_path / "shared"), index, 3)
    shared = TokenStore.open(str(tmp_path / "shared"))
    assert shared.digest == build(tmp_path, **data).digest
    assert sum(shard.documents for shard in shared.train[0] + shared.validation["held_out"]) == 17 * 20


@pytest.mark.parametrize("name", ["a.npy", "a.bin", "llmc.bin"])
def test_imported_tokens_stay_as_they_are(tmp_path, name):
    tokenizer = train_tokenizer(prose(20), 300)
    tokenizer.save(str(tmp_path))
    # Not the tokens that this tokenizer would choose for their text.
    documents = np.random.default_rng(0).integers(258, 300, (400, 500)).tolist()
    flat = np.array([[*document, tokenizer.separator] for document in documents], "<u2").ravel()
    if name == "a.npy":
        np.save(tmp_path / name, flat.astype("int64"))
    else:
        header = np.array([20240520, 1, len(flat)] + [0] * 253, "<i4").tobytes() if name == "llmc.bin" else b""
        (tmp_path / name).write_bytes(header + flat.tobytes())
    given = {"vocab": 300, "path": "tokenizer.model"}
    store = build(tmp_path, sources=[{"path": name, "dtype": "uint16"}], tokenizer=given)
    assert sorted(token_lists(store, store.train[0] + store.validation["held_out"])) == sorted(documents)
    for content, dtype in ((flat, "uint32"), (flat.astype("<u4"), "uint16"), (flat, None)):
        content.tofile(tmp_path / "wrong.bin")
        with pytest.raises(InputError, match=r"not tokens of a vocabulary of 300|its integer type"):
            build(tmp_path, "other", sources=[{"path": "wrong.bin", "dtype": dtype}], tokenizer=given)


def test_an_edit_is_seen_even_at_the_same_size_and_time_and_a_touch_is_not(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", prose(20))
    store, before = build(tmp_path, sources="a.jsonl"), path.stat()
    wait_until(lambda: path.touch() or path.stat().st_ctime_ns != before.st_ctime_ns)  # a disk's clock may be coarse
    assert preparation(tmp_path, sources="a.jsonl").changed_since(store) == []
    path.write_text(path.read_text().replace("a", "b", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert preparation(tmp_path, sources="a.jsonl").changed_since(store) == ["a.jsonl: a.jsonl"]


def test_a_store_refuses_another_tokenizer_a_short_shard_and_a_newer_format(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", prose(20))
    store = build(tmp_path, sources="a.jsonl")
    next((tmp_path / "store").rglob("tokenizer.model")).write_bytes(train_tokenizer(prose(9), 300).content)
    with pytest.raises(InputError, match="not the one that made its tokens"):
        store.tokenizer.encode(["a"])
    os.truncate(tmp_path / "store" / store.train[0][0].file, 100)
    with pytest.raises(InputError, match="cut short"):
        store.read([(store.train[0][0], 0)], 8)
    (tmp_path / "store/store.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="needs a newer release"):
        TokenStore.open(store.folder)


@pytest.mark.parametrize(
    ("texts", "message"), [([], "holds no text"), ([" \n"], "holds no text"), (["a"] * 9, "no text is left")]
)
def test_too_little_text_is_refused(tmp_path, texts, message):
    write_jsonl(tmp_path / "a.jsonl", texts)
    with pytest.raises(InputError, match=message):
        build(tmp_path, sources="a.jsonl")
    assert not (tmp_path / "store").exists()
