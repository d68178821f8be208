"""Special tokens and other settings come from what a tokenizer's folder declares."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from scaling.data.declared import read_settings
from scaling.data.tokenizer import load_tokenizer, read_tokenizer, saved_tokenizer, train_tokenizer
from scaling.errors import InputError
from tests.data.test_prepare import build, preparation, token_lists
from tests.support import prose, write_jsonl

TEXTS = ["atupb cscs", " two  spaces", "a</s>b <eos>c", "猫 x\n", "<new> a"]


def byte_level(special=("<eos>",), words=()):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(prose(20), trainer)
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(words))
    return tokenizer


def like_llama_2():
    """With spaces marked by a normalizer, and a token for each byte."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "t", "▁t"]
    model = tokenizers.models.BPE(dict(zip(names, itertools.count())), [("▁", "a"), ("▁", "t")], byte_fallback=True)
    tokenizer, normalizers, decoders = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(names[:3])
    return tokenizer


def write(folder, tokenizer, **files):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"eos_token": "<end>"}},
        {"special_tokens_map": {"eos_token": {"content": "<end>"}}},
        {"config": {"eos_token_id": 292}},
    ],
    ids=lambda files: next(iter(files)),
)
def test_the_separator_is_the_declared_one_and_no_text_gives_it(tmp_path, files):
    tokenizer = load_tokenizer(write(tmp_path, byte_level(["<|endoftext|>"], ["</s>", "<end>"]), **files))
    tokenizer.save(str(tmp_path / "saved"))
    for each in (tokenizer, saved_tokenizer(str(tmp_path / "saved"))):
        (tokens,) = each.encode(["a<end>b"])
        assert (each.separator, 292 in tokens, each.decode(tokens)) == (292, False, "a<end>b")


def test_an_undeclared_separator_is_not_guessed(tmp_path):
    assert load_tokenizer(write(tmp_path, byte_level(["<eos>"], ["</s>"]))).separator == 290
    for special, message in ((["</s>", "<eos>"], "could be </s> or <eos>"), ([], "no special token")):
        with pytest.raises(InputError, match=message):
            load_tokenizer(write(tmp_path, byte_level(special, ["[SEP]"])))
    with pytest.raises(InputError, match="no end-of-text token '<gone>'"):
        load_tokenizer(write(tmp_path, byte_level(), tokenizer_config={"eos_token": "<gone>"}))


def test_a_run_of_an_earlier_release_keeps_the_separator_that_it_was_trained_with(tmp_path):
    assert saved_tokenizer(write(tmp_path, byte_level(["<eos>"], ["</s>"]))).separator == 291


def test_a_unigram_model_spells_the_separator_as_text(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in ["</s>", *"<>/sab"]], 0))
    tokenizer.add_special_tokens(["</s>"])
    assert load_tokenizer(write(tmp_path, tokenizer)).encode(["a</s>b"])[0].tolist() == [5, 1, 3, 4, 2, 6]


def test_a_store_is_stale_once_the_declared_separator_changes(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", prose(20))
    data = {"sources": "a.jsonl", "tokenizer": {"path": "own", "vocab": 292}}
    write(tmp_path / "own", byte_level(["<eos>", "<end>"]), tokenizer_config={"eos_token": "<eos>"})
    store = build(tmp_path, **data)
    (tmp_path / "own/tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    assert preparation(tmp_path, **data).changed_since(store) == ["the tokenizer"]


def test_special_tokens_among_imported_ones_are_no_text(tmp_path):
    theirs, texts = byte_level(["<eos>", "<bos>", "<pad>", "<user>"]), prose(100, words=40)
    write(tmp_path, theirs, tokenizer_config={f"{role}_token": f"<{role}>" for role in ("eos", "bos", "pad")})
    documents = [[293, *theirs.encode(text).ids] for text in texts]
    np.save(tmp_path / "a.npy", [token for own in documents for token in (291, *own, 292, 292)])
    data = {"sources": "a.npy", "tokenizer": {"path": ".", "vocab": 294}}
    shards = (store := build(tmp_path, **data)).train[0] + store.validation["held_out"]
    assert sorted(token_lists(store, shards)) == sorted(documents)
    assert sum(shard.text_bytes for shard in shards) == len("".join(texts))
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-800])
    with pytest.raises(InputError, match="cut short"):
        build(tmp_path, "other", **data)


def test_padding_that_only_the_settings_of_a_sentencepiece_model_declare(tmp_path):
    (ours := train_tokenizer(texts := prose(100, words=40), 300)).save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "<unk>"}')
    np.save(tmp_path / "a.npy", [np.pad([*tokens, 1], (0, 300 - len(tokens))) for tokens in ours.encode(texts)])
    store = build(tmp_path, sources="a.npy", tokenizer={"path": ".", "vocab": 300})
    assert sum(shard.text_bytes for shard in store.train[0] + store.validation["held_out"]) == len("".join(texts))


def test_a_prefix_space_that_only_the_settings_ask_for(tmp_path):
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    ours = load_tokenizer(write(tmp_path, theirs := byte_level(), tokenizer_config=settings))
    assert ours.encode(["atupb"])[0].tolist() == theirs.encode(" atupb").ids


def test_transformers_gives_the_same_tokens_under_each_setting(tmp_path, ask_peer):
    cases = [(byte_level(), "gpt2", kind, False) for kind in (None, "GPT2TokenizerFast", "PreTrainedTokenizerFast")]
    cases += itertools.product([like_llama_2()], ["llama"], [None, "LlamaTokenizer"], [False, True])
    folders = []
    for (tokenizer, model, kind, legacy), prefix in itertools.product(cases, [None, True, False]):
        given = {"tokenizer_class": kind, "add_prefix_space": prefix, "legacy": legacy}
        settings = {key: value for key, value in given.items() if value is not None}
        added = {token["id"]: token for token in json.loads(tokenizer.to_str())["added_tokens"]}
        settings["added_tokens_decoder"] = {
            number: {key: value for key, value in token.items() if key != "id"} for number, token in added.items()
        } | {tokenizer.get_vocab_size(): {"content": "<new>", "normalized": False}}
        folder = tmp_path / str(len(folders))
        folders.append(write(folder, tokenizer, tokenizer_config=settings, config={"model_type": model}))
    question = {"folders": folders, "texts": TEXTS}
    answers = ask_peer(Path(__file__).with_name("tokenizer_peer.py"), question)
    for folder, answer in zip(folders, answers, strict=True):
        ours = read_tokenizer(f"{folder}/tokenizer.json", read_settings(folder), special_as_text=False)
        tokens = [each.tolist() for each in ours.encode(TEXTS)]
        assert (tokens, list(map(ours.decode, tokens))) == (answer["tokens"], answer["texts"]), read_settings(folder)
