"""tests/formats/1 was written by release 0.1.0, 1-compared by 0.2.0 and 1-leaking by 0.3.0. None is written again."""

import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest

import scaling
from scaling import api
from scaling.config import Execution
from scaling.data.store import TokenStore
from scaling.errors import InputError
from scaling.io.settings import digest_of
from scaling.runs import checkpoint, legacy, provenance
from scaling.runs.records import RunFolder
from scaling.train.setup import set_up
from scaling.train.validation import validate_on
from tests.support import ROOT, contents, run_folders, write_study


def test_a_study_of_the_first_release_opens_whole(tmp_path):
    shutil.copytree(ROOT / "tests/formats/1", tmp_path, dirs_exist_ok=True)
    study, out = tmp_path / "study.yaml", tmp_path / "study"
    (run,), before = run_folders(out), contents(out / "runs")
    assert [row["state"] for row in api.status(out)] == ["done"]
    assert scaling.load(run.path).generate("a", max_tokens=2)[0].tokens

    spec, store = run.spec(), TokenStore.open(str(next((out / "tokens").iterdir())))
    trainer, layout = set_up(spec.model, spec.optimizer.name, spec.batch, spec.precision, Execution())
    step, state = checkpoint.restore_newest(run, trainer.abstract_state)
    assert step == 10 and all(leaf.any() for leaf in jax.tree.leaves(state.optimizer))
    loss = validate_on(store.validation["held_out"], store, trainer, state.params, layout)["loss"]

    with pytest.raises(InputError, match="predate a change to scaling's source code"):
        scaling.sweep(study, out)
    assert list(scaling.sweep(study, out, stale="keep").runs["loss"]) == [pytest.approx(loss, abs=1e-5)]
    (out / "tasks.csv").write_text("what `scaling eval` wrote")
    api.report(out=out)
    assert (out / "tasks.csv").read_text() == "what `scaling eval` wrote"
    assert contents(out / "runs") == before and store.digest == run.description()["tokens"]


def test_scores_and_a_tuned_model_of_the_second_release_open_whole(tmp_path):
    shutil.copytree(ROOT / "tests/formats/1-compared", tmp_path, dirs_exist_ok=True)
    out, before = tmp_path / "study", contents(tmp_path / "study/scores")
    assert [row["state"] for row in api.status(out)] == ["done"] * 3
    scores = scaling.sweep(tmp_path / "study.yaml", out, stale="keep").tasks.query("metric == 'acc'")
    assert scores[["setting", "value"]].to_numpy().tolist() == [["zero-shot", 0.5], ["fine-tuned", 0.25]]
    assert contents(out / "scores") == before

    (tuned,), (rows,) = out.glob("scores/*/model"), out.glob("tasks/*/validation.jsonl")
    stored = [json.loads(line)["logprobs"] for line in (tuned / "items.jsonl").read_text().splitlines()]
    np.testing.assert_allclose(scaling.load_tuned(tuned).predict(rows)[["p_0", "p_1"]][:4], np.exp(stored), atol=1e-5)


def test_scores_that_only_a_table_of_the_first_release_holds_stay(tmp_path):
    shutil.copytree(ROOT / "tests/formats/1", tmp_path, dirs_exist_ok=True)
    out, old = tmp_path / "study", pd.read_csv(tmp_path / "tasks-of-eval.csv")
    (out / "evaluations").mkdir()
    shutil.copy(tmp_path / "tasks-of-eval.csv", out / "tasks.csv")
    for _ in range(2):
        scaling.evaluate_model(out, ROOT / "tests/formats/1-leaking/mine.yaml", limit=3)
    table = api.report(out).tasks
    assert list(table["items"]) == [6] * 3 + [3] * 3 and list(table["value"][:3]) == pytest.approx(list(old["value"]))


def test_a_leaking_study_of_the_third_release_opens_whole_extends_and_says_so(tmp_path, one_device):
    shutil.copytree(ROOT / "tests/formats/1-leaking", tmp_path, dirs_exist_ok=True)
    study, out = tmp_path / "study.yaml", tmp_path / "study"
    old, before = pd.read_csv(out / "tasks.csv"), contents(out / "runs") | contents(out / "scores")
    reported = api.report(out)
    assert list(reported.tasks["value"]) == pytest.approx(list(old["value"]))
    assert "100% of the validation set 'valid' is in the training text" in reported.summary.splitlines()[0]
    assert "losses on it are too low" in (out / "report.html").read_text()
    with pytest.raises(InputError, match="in the training text too"):
        scaling.sweep(study, out)

    wider = {"sizes": [{"width": 4}, {"width": 8}]}
    extended = scaling.sweep(study, out, settings=wider, stale="keep")
    assert (contents(out / "runs") | contents(out / "scores")).items() > before.items()
    generated = extended.tasks.query("task == 'continuation'")
    assert (generated["model"].nunique(), generated["items_id"].nunique(dropna=False)) == (2, 1)
    (rows,) = out.glob("tasks/*/validation.jsonl")
    assert all(len(scaling.load_tuned(tuned).predict(rows)) for tuned in out.glob("scores/*/model"))

    mended = scaling.sweep(study, out, stale="redo")
    assert "too low" not in mended.summary and mended.runs["loss"][0] != reported.runs["loss"][0]
    assert set(contents(out / "set-aside").values()) > set(before.values())


def test_a_new_variant_is_not_compared_with_an_old_one_on_other_text(tmp_path, one_device, monkeypatch):
    study, out = write_study(tmp_path, tokens=2560), tmp_path / "out"
    with monkeypatch.context() as as_before:  # which held out a third of three files
        as_before.setattr("scaling.data.held_out.HELD_OUT_SHARE", 0.33)
        as_before.setattr("scaling.data.prepare.PASSAGE_BYTES", None)
        api.train(study, out)
    axis = {"axes": {"data.tokenizer.vocab": [300, 310]}}
    with pytest.raises(InputError, match="scored on different text"):
        api.train(study, out, settings=axis)
    assert "scored on different text" in scaling.sweep(study, out, settings=axis, stale="keep").summary
    api.train(study, out, settings=axis, stale="redo")
    assert len({run.result()["validation"]["held_out"]["bytes"] for run in run_folders(out)}) == 1


def test_the_presets_train_as_in_the_third_release(tmp_path, one_device):
    shutil.copytree(ROOT / "tests/formats/1", tmp_path, dirs_exist_ok=True)
    api.train(shutil.copy(ROOT / "tests/formats/presets.yaml", tmp_path), tmp_path / "study", stale="keep")
    for name, expected in json.loads((ROOT / "tests/formats/presets.json").read_text()).items():
        run = RunFolder(str(tmp_path / "study/runs" / name))
        found = [*(row["loss"] for row in run.metrics()), run.result()["validation"]["held_out"]["loss"]]
        assert found == pytest.approx(expected, abs=1e-5)

    today = provenance.package_digests(" ".join(provenance.TRAINING))
    (description,) = (ROOT / "tests/formats/1-leaking").glob("study/runs/*/run.json")
    assert legacy.is_equivalent(json.loads(description.read_text())["code"], today), (
        f"The training code has changed. If it still takes that release's steps, set SAME_TRAINING_CODE to "
        f"{digest_of(today)[:16]}. If not, remove `is_equivalent`, so that its runs are stale."
    )
