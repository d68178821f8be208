"""What the manual promises of decoding, export and evaluation."""

import dataclasses
import io
import os

import pytest
import sentencepiece

import scaling
from scaling.data.tokenizer import SentencePiece
from scaling.errors import InputError
from scaling.evaluate import Evaluation, Protocol, Task, evaluation, load_task
from scaling.evaluate.items import Item
from scaling.evaluate.prompts import fit_prompts
from scaling.hub.export import write_model
from scaling.inference import LanguageModel, Strategy
from scaling.inference.text import Vocabulary
from scaling.io import storage
from scaling.runs import provenance
from tests.evaluate.test_evaluation import write_task
from tests.inference.tiny import ONE_DEVICE, tiny, tokenizer
from tests.support import contents, prose


@pytest.mark.parametrize(("beams", "max_tokens"), [(257, 1), (256, 257)])
def test_the_limits_of_beam_search(beams, max_tokens):
    Strategy(beams=256, max_tokens=256)
    with pytest.raises(InputError, match="beams"):
        tiny("modern").model.generate("a", beams=beams, max_tokens=max_tokens)


def test_an_export_cut_off_at_any_file_does_not_open_and_can_be_run_again(tmp_path, monkeypatch):
    stored, replace = tiny("modern").model.stored, os.replace
    write_model(stored, tmp_path / "whole")
    whole = {path.name: data for path, data in contents(tmp_path / "whole").items()}
    for name in whole:

        def cut_off(source, target, name=name):
            if os.path.basename(target) == name:
                raise KeyboardInterrupt
            replace(source, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "replace", cut_off)
            write_model(stored, out := tmp_path / f"without {name}")
        with pytest.raises(InputError):
            scaling.load(out, mesh=ONE_DEVICE)
        write_model(stored, out)
        assert {path.name: data for path, data in contents(out).items()} == whole


def test_a_tokenizer_that_normalizes_is_not_exported(tmp_path):
    options = {"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "add_dummy_prefix": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(9)), model_writer=(model := io.BytesIO()), minloglevel=2, **options
    )
    vocabulary = Vocabulary.of_run(SentencePiece(model.getvalue()))
    with pytest.raises(InputError, match="normalization"):
        write_model(dataclasses.replace(tiny("modern").model.stored, vocabulary=vocabulary), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_evaluation_reuses_nothing_after_a_change_of_shots_precision_or_code(tmp_path, monkeypatch):
    (task, _), reference = write_task(tmp_path), tiny("modern")
    monkeypatch.setattr(evaluation, "score_spans", lambda _, spans, advance: [(-1.0, False)] * len(spans))

    def folder(dtype="float32", seed=1):
        model = LanguageModel(reference.model.stored, dtype, ONE_DEVICE)
        return scaling.evaluate_model(model, task, shots=1, seeds=[seed])[0].saved[0]

    first, *others = folder(), folder(seed=2), folder("bfloat16")
    assert folder() == first and first.startswith(storage.join(storage.cache_folder(), "evaluations"))
    monkeypatch.setattr(provenance, "package_digests", lambda _: {"scaling/evaluate/prompts.py": "edited"})
    assert len({first, *others, folder()}) == 4


def test_an_empty_description_leaves_out_the_tasks_own(tmp_path):
    task, _ = write_task(tmp_path)
    task.write_text(task.read_text() + "\ndescription: Choose")
    found = [Evaluation(load_task(task), Protocol(description=given)).task.description for given in (None, "")]
    assert found == ["Choose", ""]


@pytest.mark.parametrize(("max_tokens", "room"), [(10, 10), (256, 32)])
def test_a_long_prompt_leaves_room_to_generate(max_tokens, room):
    task = Task(name="t", prompt="", target=("a",), max_tokens=max_tokens)
    item = Item(1, [prose(1)[0].strip()], ["a"], None)
    (prompt,) = fit_prompts(task, [item], [[]], Vocabulary.of_run(tokenizer()), context=64)
    assert prompt.spans[0].start == 64 - room
