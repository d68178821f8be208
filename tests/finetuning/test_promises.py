"""What the manual promises of a fine-tune's folder and its command."""

import json
import shutil

import pandas as pd
import pytest

import scaling
from scaling.errors import InputError
from scaling.evaluate import Evaluation, Protocol, load_task
from scaling.finetuning.finetune import draw_examples
from scaling.finetuning.options import Finetuning
from scaling.hub.export import write_model
from scaling.runs import provenance
from tests.inference.tiny import tiny
from tests.support import contents, exit_code

SETTINGS = {"batch": 8, "epochs": 1, "max_tokens": 8, "precision": "float32"}
LONG = "1234567890"
pytestmark = pytest.mark.usefixtures("one_device")


def write_rows(path, texts):
    pd.DataFrame({"text": texts, "label": [number % 2 for number in range(len(texts))]}).to_csv(path, index=False)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("promises")
    write_model(tiny("gpt1", layers=1).model.stored, folder / "model")
    (folder / "task.yaml").write_text('data: .\nprompt: "{{text}}"\nchoices: [low, high]\nlabel: "{{label}}"\n')
    write_rows(folder / "train.csv", [*(f"t{number}" for number in range(30)), f"{LONG}a", f"{LONG}b"])
    write_rows(folder / "validation.csv", ["t1", "T2", "t3", "v1", f"{LONG}c"])
    return folder


def tune(home, out, **options):
    return scaling.finetune(home / "model", home / "task.yaml", out, settings=SETTINGS, **options)


@pytest.fixture(scope="module")
def tuned(home):
    tune(home, home / "tuned")
    return home / "tuned"


def test_cut_inputs_and_items_that_were_trained_on_are_counted(tuned):
    outcome = json.loads((tuned / "result.json").read_text())
    assert (outcome["result"]["cut"], outcome["examples_cut"], outcome["items_seen"]) == (1, 2, 3)


def test_the_last_checkpoint_has_no_optimizer_state(tuned):
    (record,) = tuned.glob("trials/*/checkpoints/*.json")
    names = json.loads(record.read_text())["checksums"]
    assert {name.partition(".")[0] for name in names} == {"params"}
    assert {"params.task_head", "params.task_bias"} <= names.keys()


def test_a_folder_tuned_on_other_data_or_by_other_code_is_refused(home, tuned, tmp_path, monkeypatch):
    before = contents(tuned)
    shutil.copy(home / "validation.csv", tmp_path)
    (tmp_path / "train.csv").write_text((home / "train.csv").read_text().replace("t29", "t99"))
    with pytest.raises(InputError, match="training examples"):
        tune(home, tuned, data=tmp_path)
    monkeypatch.setattr(provenance, "package_digests", lambda _: {"scaling/finetuning/task_head.py": "edited"})
    with pytest.raises(InputError, match="another version of scaling/"):
        tune(home, tuned)
    assert contents(tuned) == before


def test_a_smaller_draw_is_part_of_a_larger(home):
    evaluation = Evaluation(load_task(home / "task.yaml"), Protocol())

    def drawn(count, seed=0):
        examples, _ = draw_examples(evaluation, Finetuning(examples=count, seed=seed, rate=1e-3))
        return {example.item.row for example in examples}

    assert drawn(5) < drawn(12) < drawn(20) != drawn(20, seed=1)


def test_the_command_exits_1_if_every_rate_diverges(home, tmp_path):
    options = [f"--{key.replace('_', '-')}={value}" for key, value in (SETTINGS | {"rate": 1e9}).items()]
    assert exit_code("finetune", home / "model", "--task", home / "task.yaml", "--out", tmp_path, *options) == 1
    outcome = json.loads((tmp_path / "result.json").read_text())
    assert outcome["status"] == "diverged" and "result" not in outcome
