"""From new tokens to text, and what a model declares on its way through an export."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import scaling
from scaling.data.tokenizer import JsonTokenizer
from scaling.errors import InputError
from scaling.inference import Strategy
from scaling.inference.decoding import Search
from scaling.inference.text import Vocabulary
from tests.data.test_declared import byte_level, like_llama_2, write
from tests.inference.test_hub import change, exported
from tests.inference.tiny import ONE_DEVICE, tokenizer

TEXT = st.text("at 猫🙂é\n", max_size=12)


@pytest.fixture(scope="module", params=["sentencepiece", "byte level", "byte fallback"])
def any_tokenizer(request):
    if request.param == "sentencepiece":
        return tokenizer()
    return JsonTokenizer((byte_level() if request.param == "byte level" else like_llama_2()).to_str().encode())


def stream(tokenizer, prompt, tokens, **strategy):
    """The generation so far, as if the model wrote these tokens."""
    search = Search(0, prompt, 1000, Strategy(max_tokens=len(tokens), **strategy), Vocabulary(tokenizer, 0, ()))
    for token in tokens:
        if search.live:
            search.advance(np.array([[token]]), np.zeros((1, 1)))
            yield search.result()


@given(prompt=TEXT.filter(str.strip), new=TEXT.filter(bool), stop=st.none() | TEXT.map(lambda text: text[:2] or None))
def test_new_text_is_what_the_tokens_spell_and_only_grows(any_tokenizer, prompt, new, stop):
    own, whole = any_tokenizer.encode([prompt, prompt + new])
    if whole[: len(own)].tolist() == own.tolist():
        steps = list(stream(any_tokenizer, own, whole[len(own) :], stop=stop or ()))
        expected = new.partition(stop)[0] if stop else new
        assert (steps[-1].text, steps[-1].finish) == (expected, "stop" if expected != new else "max_tokens")
        assert all(expected.startswith(step.text) for step in steps)


def test_half_a_character_at_the_end_spoils_none_before_it(any_tokenizer):
    prompt, whole = any_tokenizer.encode(["猫" * 3, "猫" * 6])
    *_, last = stream(any_tokenizer, prompt, whole[len(prompt) : -1])
    assert last.text.rstrip("\ufffd") == "猫猫"


@pytest.fixture
def published(tmp_path):
    """A folder that declares more than its weights and tokens."""
    exported("LlamaForCausalLM", folder := tmp_path / "published")
    theirs = byte_level(["<eos>", "<turn>", "<pad>"])
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "bos_token": None, "eos_token": "<turn>"}
    generation = {"eos_token_id": [291, 290], "pad_token_id": 292, "do_sample": True, "temperature": 0.6}
    write(
        folder,
        theirs,
        tokenizer_config=settings | {"pad_token": "<pad>", "unk_token": None},
        generation_config=generation,
    )
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<turn>")
    change(folder / "config.json", bos_token_id=None, eos_token_id=290, pad_token_id=292)
    scaling.export_model(folder, tmp_path / "again")
    return folder, tmp_path / "again"


def test_what_a_model_declares_survives_its_export(published):
    before, after = (scaling.load(folder, mesh=ONE_DEVICE) for folder in published)
    assert (
        after.stored.declared["generation_config.json"].items()
        >= before.stored.declared["generation_config.json"].items()
    )
    assert after.stored.declared["config.json"] == {"bos_token_id": None, "eos_token_id": 290, "pad_token_id": 292}
    assert (after.vocabulary.start, after.vocabulary.ends) == (before.vocabulary.start, (291, 290))
    assert after.loglikelihood([("atupb", " cscs<turn>")]) == before.loglikelihood([("atupb", " cscs<turn>")])
    settings = json.loads((published[1] / "tokenizer_config.json").read_text())
    assert (settings["pad_token"], settings["chat_template"]) == ("<pad>", "{{ messages[0].content }}<turn>")


def test_transformers_reads_the_same_declarations_after_an_export(published, ask_peer):
    question = {"folders": list(map(str, published)), "texts": ["atupb cscs<turn>a", " 猫"]}
    before, after = ask_peer(Path(__file__).parents[1] / "data/tokenizer_peer.py", question)
    assert before == after and before["roles"]["pad_token"] == "<pad>"


def test_named_chat_templates_survive_an_export(published, tmp_path, ask_peer):
    (published[0] / "additional_chat_templates").mkdir()
    (published[0] / "additional_chat_templates/tools.jinja").write_text("tools")
    (published[0] / "additional_chat_templates/.DS_Store").write_bytes(b"\0\xff")
    scaling.export_model(published[0], tmp_path / "named")
    question = {"folders": [str(published[0]), str(tmp_path / "named")], "texts": ["a"]}
    before, after = ask_peer(Path(__file__).parents[1] / "data/tokenizer_peer.py", question)
    assert before == after and after["roles"]["chat_template"]["tools"] == "tools"


def test_a_second_export_keeps_the_users_edits(published):
    change(published[1] / "generation_config.json", temperature=0.1)
    scaling.export_model(*published)
    assert "0.1" in (published[1] / "generation_config.json").read_text()


def test_an_adapter_beside_the_weights_is_not_ignored(published):
    (published[0] / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="adapter"):
        scaling.load(published[0])
