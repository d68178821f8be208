"""Whole fine-tunes of a tiny model, on tasks that it can learn in a second."""

import json
import random
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats
from typer.testing import CliRunner

import scaling
from scaling.cli import app
from scaling.errors import Diverged, InputError
from scaling.evaluate import Evaluation, Protocol, load_task
from scaling.finetuning.options import Finetuning
from scaling.finetuning.training import check_ending
from scaling.finetuning.trials import FinetuneFolder
from scaling.hub.export import write_model
from scaling.spec.shapes import build_model
from tests import support
from tests.cli.test_models import start_script
from tests.inference.tiny import tiny

SIGN = {"prompt": "{{text}}:", "choices": ["low", "high"], "label": "{{label}}", "metrics": ["acc", "f1", "mcc"]}
SETTINGS = {"batch": 16, "epochs": 4, "rate": 0.005, "dropout": 0.1, "precision": "float32"}
pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A model, and rows of digits all low or all high, which decides the class, the score and the target."""
    folder, chance = tmp_path_factory.mktemp("tuning"), random.Random(0)
    write_model(tiny("gpt1", layers=1).model.stored, folder / "model")
    for split, count in (("train", 160), ("validation", 24)):
        texts = ["".join(chance.choices(chance.choice(["12", "89"]), k=5)) + split[0] for _ in range(count)]
        rows = [{"text": x, "label": int(x[0] > "5"), "score": int(x[0]) / 2, "first": "28"[x[0] > "5"]} for x in texts]
        pd.DataFrame(rows).to_csv(folder / f"{split}.csv", index=False)
    return folder


def write_task(home, name, keys):
    (home / f"{name}.yaml").write_text(yaml.safe_dump(keys | {"data": "."}))
    return home / f"{name}.yaml"


def tune(home, out, keys=SIGN, name="sign", limit=None, **settings):
    return scaling.finetune(
        home / "model", write_task(home, name, keys), out, limit=limit, settings=SETTINGS | settings
    )


@pytest.fixture(scope="module")
def tuned(home):
    return home / "tuned", tune(home, home / "tuned", limit=20)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_it_learns_and_is_scored_like_zero_shot(home, tuned):
    out, result = tuned
    base = scaling.load(home / "model")
    (zero,) = Evaluation(load_task(home / "sign.yaml"), Protocol(limit=20)).run(base, str(home / "zero"))
    assert result.metrics["acc"] >= 0.9 and result.metrics.keys() == zero.metrics.keys()
    same = ("model", "params", "task", "split", "shots", "items", "cut")
    assert [getattr(result, key) for key in same] == [getattr(zero, key) for key in same]
    assert result.chance["acc"] == 0.5 and result.chance["logprob"] == pytest.approx(-np.log(2))
    assert FinetuneFolder(str(out)).progress().items() >= {"step": 40, "steps": 40}.items()


def test_a_finished_folder_answers_at_once_and_refuses_other_inputs(home, tuned, tmp_path):
    out, result = tuned
    before = support.contents(out)
    assert tune(home, out, limit=20) == result
    for changes, part in (
        ({"seed": 1}, "settings"),
        ({"limit": 9}, "items"),
        ({"keys": SIGN | {"texts": "{{text}}"}}, "task"),
    ):
        with pytest.raises(InputError, match=part):
            tune(home, out, **{"limit": 20} | changes)
    write_model(tiny("gpt1").model.stored, tmp_path / "model")
    with pytest.raises(InputError, match="another base model;"):
        scaling.finetune(tmp_path / "model", write_task(home, "sign", SIGN), out, limit=20, settings=SETTINGS)
    with pytest.raises(InputError, match="holds something else"):
        tune(home, home / "model")
    assert support.contents(out) == before


def test_the_saved_model_predicts_on_a_users_file(home, tuned, tmp_path):
    moved = shutil.copytree(tuned[0], tmp_path / "moved")
    texts = pd.read_csv(home / "validation.csv")["text"][:20].tolist()
    lines = ["My rows", "Id;TEXT", *(f"{n};{text}" for n, text in enumerate(texts)), ";", "x;=1+1"]
    (tmp_path / "mine.csv").write_text("\ufeff" + "\r\n".join(lines))
    printed = json.loads(command("predict", moved, tmp_path / "mine.csv", "--out", tmp_path / "p.csv", "--json"))
    found = pd.read_csv(tmp_path / "p.csv")
    scored = [json.loads(line)["logprobs"] for line in (moved / "items.jsonl").read_text().splitlines()]
    np.testing.assert_allclose(found[["p_low", "p_high"]][:20], np.exp(scored), atol=1e-5)
    assert found["prediction"].tolist() == [each["prediction"] for each in printed["predictions"]]
    assert found["prediction"][:20].tolist() == [("low", "high")[np.argmax(each)] for each in scored]
    assert found[["row", "text"]].iloc[-1].tolist() == [24, "'=1+1"]
    with pytest.raises(InputError, match="would overwrite"):
        command("predict", moved, tmp_path / "mine.csv", "--out", tmp_path / "mine.csv")
    with pytest.raises(InputError, match="which is the input file"):  # though we wrote it
        command("predict", moved, tmp_path / "p.csv", "--out", tmp_path / "p.csv")
    with pytest.raises(InputError, match="row 1: the field 'text' is missing"):
        scaling.load_tuned(moved).predict([{"sentence": "1"}])


def test_a_rate_is_selected_on_training_data_and_a_diverged_one_never_scores(home, tmp_path):
    result = tune(home, tmp_path / "several", rate=[1e-7, 1e6, 0.005], limit=20)
    outcome = FinetuneFolder(str(tmp_path / "several")).result()
    assert [trial["status"] for trial in outcome["trials"]] == ["done", "diverged", "done"]
    assert (outcome["rate"], outcome["examples"], outcome["held_out"]) == (0.005, 144, 16)
    assert result.metrics["acc"] >= 0.9
    assert [path.parent.name for path in tmp_path.glob("several/trials/*/checkpoints")] == ["2"]
    # With the reported labels turned round, the selection is the same.
    shutil.copy(home / "train.csv", tmp_path)
    pd.read_csv(home / "validation.csv").eval("label = 1 - label").to_csv(tmp_path / "validation.csv")
    settings = SETTINGS | {"rate": [1e-7, 0.005]}
    turned = scaling.finetune(
        home / "model", home / "sign.yaml", tmp_path / "t", data=tmp_path, limit=20, settings=settings
    )
    assert turned.metrics["acc"] == pytest.approx(1 - result.metrics["acc"])
    for _ in range(2):
        with pytest.raises(Diverged, match=r"with the learning rate 1e\+06"):
            tune(home, tmp_path / "diverged", rate=1e6)
    with pytest.raises(InputError, match="diverged"):
        scaling.load_tuned(tmp_path / "diverged")


def test_the_defaults_are_the_papers_and_suit_other_models():
    def chosen(preset, width, pretrained_with=None, **given):
        found = Finetuning(**given).for_model(build_model(preset, width=width), pretrained_with)
        return found.optimizer.name, found.rate, found.dropout

    assert chosen("gpt1", 768) == chosen("modern", 768) == ("adamw", (6.25e-5,), 0.1)
    assert chosen("modern", 32, "muon") == ("muon", (0.02,), 0)
    assert chosen("modern", 32, "muon", rate=[1, 1], dropout=0.2, optimizer="AdamW") == ("adamw", (1,), 0.2)
    schedule = Finetuning().schedule(1000)
    assert [schedule.factor(step) for step in (0, 1, 2, 501)] == [0.5, 1, 1, 0.5]


def test_a_finite_loss_that_has_blown_up_counts_as_diverged():
    check_ending([3, 3.4, 9, 2.5, 2.9, 2.4], 32)
    with pytest.raises(Diverged, match="rose from 3 to 6"):
        check_ending([3, 9, 7, 6, 5], 32)


def test_a_score_is_learnt_without_pretraining_too_and_pearson_is_scipys(home, tmp_path):
    keys = {"prompt": "{{text}}", "choices": [0, 2, 5], "values": [0, 2, 5], "label": "{{score}}"}
    result = tune(home, tmp_path, keys, "score", from_scratch=True, rate=3e-3, epochs=8)
    rows = pd.read_csv(home / "validation.csv")
    predicted = scaling.load_tuned(tmp_path).predict(rows)["prediction"]
    assert result.metrics["pearson"] == pytest.approx(stats.pearsonr(predicted, rows["score"])[0])
    assert (predicted - rows["score"]).abs().mean() < 0.7 and result.model.endswith("(from scratch)")
    base = scaling.load(home / "model")
    (zero,) = Evaluation(load_task(home / "score.yaml"), Protocol()).run(base, str(home / "zero"))
    chances = np.exp([[base.loglikelihood([(text, f" {n}")])[0][0] for n in (0, 2, 5)] for text in rows["text"]])
    expected = stats.pearsonr(chances @ [0, 2, 5] / chances.sum(1), rows["score"])[0]
    assert (zero.metrics["pearson"], zero.chance["pearson"]) == (pytest.approx(expected, abs=1e-3), 0)


def test_a_generative_task_learns_its_target_and_where_to_stop(home, tmp_path):
    result = tune(home, tmp_path, {"prompt": "{{text}}:", "target": "{{first}}", "max_tokens": 6}, "first", epochs=8)
    assert result.metrics["exact_match"] >= 0.9
    assert scaling.load_tuned(tmp_path).predict([{"text": "89988v"}])["prediction"].tolist() == ["8"]
    assert scaling.load(tmp_path).generate("21122v:")[0].text == " 2"


@pytest.mark.parametrize(
    ("keys", "data", "message"),
    [
        (SIGN, "validation.csv", "needs a training split"),
        (SIGN | {"split": "train"}, ".", "needs a training split"),
        ({"text": "{{text}}"}, ".", "scores whole texts"),
        (SIGN | {"texts": "{{review}}"}, ".", "the field 'review' is missing"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_anything_is_written(home, tmp_path, keys, data, message):
    with pytest.raises(InputError, match=message):
        scaling.finetune(home / "model", write_task(home, "bad", keys), tmp_path / "out", data=home / data)
    assert not (tmp_path / "out").exists()


def logged(out):
    return [(row["step"], row["loss"]) for row in FinetuneFolder(str(out / "trials" / "0")).metrics()]


def test_a_killed_fine_tune_ends_bit_for_bit_like_an_unbroken_one(home, tuned, tmp_path):
    script = (
        "import os, sys, scaling, scaling.runs.checkpoint as c\n"
        "c.prune = lambda run, step, *_: step == 30 and os.kill(os.getpid(), 9)\n"
        f"scaling.finetune(*sys.argv[1:], limit=20, settings={SETTINGS}, execution={{'save_every': 15}})"
    )
    arguments = home / "model", write_task(home, "sign", SIGN), tmp_path
    support.finish(start_script(script, *arguments, env={}), code=-9)
    with pytest.raises(InputError, match="not finished"):
        scaling.load_tuned(tmp_path)
    assert (tmp_path / "trials/0/checkpoints/000000030-0001.json").exists()
    assert tune(home, tmp_path, limit=20).metrics == tuned[1].metrics
    assert logged(tmp_path) == logged(tuned[0])
    (ours,), (unbroken,) = (folder.glob("trials/0/checkpoints/*.json") for folder in (tmp_path, tuned[0]))
    assert ours.read_text() == unbroken.read_text()


def test_two_hosts_with_split_weights_train_as_one_device_does(home, tmp_path):
    short = {"examples": 80, "epochs": 1, "optimizer": "muon"}
    alone = tune(home, home / "short", limit=20, **short)
    options = [word for key, value in (SETTINGS | short).items() for word in (f"--{key}", value)]
    arguments = "finetune", home / "model", "--task", write_task(home, "sign", SIGN), "--out", tmp_path, "--limit", 20
    with support.hosts(2, *arguments, *options, "--mesh", "fsdp=2", "--json") as processes:
        first, second = (support.finish(process)[0] for process in processes)
    np.testing.assert_allclose(logged(tmp_path), logged(home / "short"), rtol=1e-5)
    (result,) = json.loads(first[first.index("{") :])["results"]
    assert result["metrics"] == pytest.approx(alone.metrics, rel=1e-3) and "{" not in second
