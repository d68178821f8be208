"""No validation text is trained on, the held-out share is the stated one, and each file counts once."""

import gzip
import itertools
import logging
import random
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scaling.data import held_out
from scaling.data.overlap import PASSAGE_BYTES, Passages
from scaling.errors import InputError
from tests.data.test_prepare import build, texts_of
from tests.support import prose, write_jsonl

LICENCE = (
    "Permission is granted to anyone to use this text for any purpose, provided that this notice stays with it. " * 2
)


def compact(text):
    return "".join(text.split()).encode()


def windows(texts):
    """Every stretch of `PASSAGE_BYTES`, by brute force."""
    return {t[at : at + PASSAGE_BYTES] for t in map(compact, texts) for at in range(len(t) - PASSAGE_BYTES + 1)}


def training(store):
    return [text for pool in store.train for text in texts_of(store, pool)]


def size(texts):
    return sum(len(compact(text)) for text in texts)


def lines(count, seed):
    """Of words drawn independently, so that no long passage comes twice by chance."""
    chance, words = random.Random(seed), [*prose(1, words=400)[0].split()[:-1], "三国", "café"]
    return [" ".join(chance.choices(words, k=chance.randint(3, 30))) + "\n" for _ in range(count)]


def save(folder, name, own, chance):
    """In some format, and cut into documents in some way."""
    cuts = sorted(chance.sample(range(1, len(own)), chance.choice([0, 2, len(own) // 9, len(own) - 1])))
    texts = ["".join(own[start:end]) for start, end in itertools.pairwise([0, *cuts, len(own)])]
    kind = chance.choice(["txt", "crlf.txt", "txt.gz", "jsonl", "parquet"])
    path, whole = folder / f"{name}.{kind}", "".join(own)
    if kind == "jsonl":
        write_jsonl(path, [text.strip() for text in texts])
    elif kind == "parquet":
        pd.DataFrame({"text": texts}).to_parquet(path)
    else:
        content = (whole.replace("\n", "\r\n") if kind == "crlf.txt" else whole).encode()
        path.write_bytes(gzip.compress(content) if kind == "txt.gz" else content)
    return path


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.booleans())
def test_no_passage_of_validation_is_trained_on_in_any_layout(seed, is_named):
    chance, text = random.Random(seed), lines(700, seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (corpus := folder / "corpus").mkdir()
        edges = [0, *sorted(chance.sample(range(20, 680, 20), chance.randint(0, 5))), 700]
        files = [save(corpus, f"part{a}", text[a:b], chance) for a, b in itertools.pairwise(edges)]
        if has_overlap := chance.random() < 0.5:
            start = chance.randrange(500)
            save(corpus, "again", text[start : start + chance.randint(30, 200)], chance)
        if chance.random() < 0.5:
            (corpus / f"link-{files[0].name}").symlink_to(files[0])
        data = {"sources": ["corpus", *map(str, chance.sample(files, chance.randint(0, 1)))]}
        if is_named:
            start = chance.randrange(600)
            valid = save(chance.choice([folder, corpus]), "valid", text[start : start + 80], chance)
            data["validation"] = {"valid": str(valid)}
        store = build(folder, **data)
        (validation,), trained = (texts_of(store, shards) for shards in store.validation.values()), training(store)
    assert not windows(["".join(validation)] if is_named else validation) & windows(trained)
    # Nothing else is lost, but for a few bytes that happen to match at the edge of a passage.
    assert size(trained) + size(validation) > 0.995 * size(text)
    if is_named:
        assert compact("".join(validation)) == compact("".join(text[start : start + 80]))
    elif not has_overlap:
        assert size(trained) + size(validation) <= size(text)
        assert 0.044 < size(validation) / size(text) < 0.052


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 260)), max_size=12), st.randoms(use_true_random=True))
def test_shared_passages_are_those_that_brute_force_finds(stretches, chance):
    chance.seed(len(stretches))
    known = chance.randbytes(3000)
    starts = (chance.randrange(2700) for _ in stretches)
    content = b"".join(
        known[(at := next(starts)) : at + n] if shared else chance.randbytes(n) for shared, n in stretches
    )
    found = [at for at in range(len(content) - PASSAGE_BYTES + 1) if content[at : at + PASSAGE_BYTES] in known]
    spans = Passages(known).spans_in(content)
    assert {i for a, b in spans for i in range(a, b)} == {at + i for at in found for i in range(PASSAGE_BYTES)}


def test_the_tokenizer_learns_nothing_from_validation_text(tmp_path):
    (tmp_path / "text").mkdir()
    (tmp_path / "text/train.txt").write_text("".join(lines(200, 0)))
    (tmp_path / "text/valid.txt").write_text("".join(lines(400, 1)).upper())
    store = build(tmp_path, sources="text", validation={"valid": "text/valid.txt"})
    assert not any(piece.piece.isupper() for piece in store.tokenizer.proto.pieces if piece.type == piece.NORMAL)


def test_boilerplate_stays_in_training_and_out_of_the_held_out_text(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", texts := [LICENCE + "".join(lines(4, seed)) for seed in range(300)])
    store = build(tmp_path, sources="a.jsonl")
    validation, trained = texts_of(store, store.validation["held_out"]), training(store)
    assert set(trained) < set(texts) and not windows(validation) & windows(trained)
    assert 0.044 < 1 - size(trained) / size(texts) < 0.052


@pytest.mark.parametrize("copies", [3, 40])
@pytest.mark.parametrize("mark", ["", "copy {}\n"], ids=["exact", "marked"])
def test_the_share_is_of_the_distinct_text_however_often_it_is_repeated(tmp_path, copies, mark):
    texts = ["".join(lines(6, seed)) for seed in range(100)]
    write_jsonl(tmp_path / "a.jsonl", [mark.format(copy) + text for copy in range(copies) for text in texts])
    store = build(tmp_path, sources="a.jsonl")
    validation, trained = texts_of(store, store.validation["held_out"]), set(training(store))
    assert 0.03 < size(validation) / size(texts) < 0.08 and not windows(validation) & windows(trained)


def test_a_corpus_that_only_repeats_itself_is_refused(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [f"{number} {LICENCE * 3}" for number in range(300)])
    with pytest.raises(InputError, match="repeats the same passages"):
        build(tmp_path, sources="a.jsonl")


@pytest.mark.parametrize("kind", ["jsonl", "txt"])
def test_a_named_set_leaves_its_template_in_training_and_none_of_its_items(tmp_path, kind):
    items = ["".join(lines(1, seed))[:70] + f" item number {seed} ends just here.\n" for seed in range(300)]
    for name, own in (("all", items), ("valid", items[::-7])):
        texts = [LICENCE + item for item in own]
        write_jsonl(tmp_path / f"{name}.jsonl", texts)
        (tmp_path / f"{name}.txt").write_text("".join(texts))
    store = build(tmp_path, sources=f"all.{kind}", validation={"valid": f"valid.{kind}"})
    validation, trained = (" ".join(texts) for texts in (texts_of(store, store.validation["valid"]), training(store)))
    assert [f"number {seed} " in trained for seed in range(300)] == [item not in items[::-7] for item in items]
    assert "Permission" not in validation and validation.count("item number") == len(items[::-7])
    assert trained.count(LICENCE) > 200


@pytest.mark.parametrize("kinds", [("jsonl", "txt"), ("txt", "jsonl")])
def test_short_sentences_leave_training_in_any_order(tmp_path, kinds):
    sentences = [f"Sentence number {seed} says: {lines(1, seed)[0][:40].strip()}" for seed in range(300)]
    for name, own in (("all", sentences), ("valid", sentences[::-7])):
        write_jsonl(tmp_path / f"{name}.jsonl", own)
        (tmp_path / f"{name}.txt").write_text("\n".join(own))
    store = build(tmp_path, sources=f"all.{kinds[0]}", validation={"valid": f"valid.{kinds[1]}"})
    assert set("\n".join(training(store)).splitlines()) - {""} == set(sentences) - set(sentences[::-7])


def test_the_held_out_text_does_not_depend_on_the_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr("scaling.data.prepare.BOILERPLATE_WITHIN", 0)
    write_jsonl(tmp_path / "a.jsonl", ["".join(lines(30, seed)) for seed in range(60)])
    tokenizers = [{"vocab": 300, "sample_bytes": 9000}, {"vocab": 310, "sample_bytes": 90_000}]
    stores = [build(tmp_path, str(t["vocab"]), sources="a.jsonl", held_out_bytes=5000, tokenizer=t) for t in tokenizers]
    first, second = (texts_of(store, store.validation["held_out"]) for store in stores)
    assert first == second


def test_validation_sets_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(held_out, "MAX_VALIDATION_BYTES", 100)
    write_jsonl(tmp_path / "a.jsonl", prose(9))
    with pytest.raises(InputError, match="use a subset"):
        build(tmp_path, sources="stdlib", validation={"a": "a.jsonl"})


def test_links_copies_and_overlapping_sources_count_once(tmp_path):
    (version := tmp_path / "corpus/v2").mkdir(parents=True)
    write_jsonl(version / "a.jsonl", prose(40))
    write_jsonl(version / "b.jsonl", prose(40, seed=1))
    once = build(tmp_path, "once", sources="corpus")
    (tmp_path / "corpus/latest").symlink_to(version)
    (version / "loop").symlink_to(tmp_path)
    (version / ".#a.jsonl").symlink_to("an editor's lock")
    (version / "a.jsonl.gz").write_bytes(gzip.compress((version / "a.jsonl").read_bytes()))
    pd.DataFrame({"text": prose(40, seed=1)}).to_parquet(version / "b.parquet")
    (version / "b.txt").write_text("\n".join(prose(40, seed=1)))
    again = build(tmp_path, "again", sources=["corpus", "corpus/v2/*.jsonl"])
    assert (again.train, again.validation) == (once.train, once.validation)


def test_a_weighted_source_inside_another_keeps_its_files(tmp_path):
    (tmp_path / "all/upper").mkdir(parents=True)
    write_jsonl(tmp_path / "all/a.jsonl", prose(40))
    write_jsonl(tmp_path / "all/upper/b.jsonl", [text.upper() for text in prose(40, seed=1)])
    store = build(tmp_path, sources=[{"path": "all", "weight": 1}, {"path": "all/upper", "weight": 3}])
    assert [{text.isupper() for text in texts_of(store, pool)} for pool in store.train] == [{False}, {True}]
    with pytest.raises(InputError, match="all of its files are in another source"):
        build(tmp_path, "other", sources=[{"path": "all/upper", "weight": 1}, {"path": "all/*/b.jsonl", "weight": 1}])


def test_empty_null_and_repeated_documents_are_counted(tmp_path, caplog):
    write_jsonl(tmp_path / "a.jsonl", [*prose(30), None, "", *prose(10)])
    with caplog.at_level(logging.INFO, "scaling"):
        build(tmp_path, sources="a.jsonl")
    assert "Skipped 2 documents" in caplog.text and "About 25% of the text is exact copies" in caplog.text
