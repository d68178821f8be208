import json
import shutil

import pandas as pd
import pytest

import scaling
from scaling import api
from scaling.data.store import TokenStore
from scaling.errors import InputError
from scaling.study.eval_command import evaluate
from tests.support import contents, prose, run_folders, write_study

TASK = 'data: words\nprompt: "{{word}}:"\nchoices: [short, long]\nlabel: "{{label}}"\n'


def write_words(folder, split, texts):
    rows = [{"word": word, "label": int(len(word) > 4)} for word in " ".join(texts).split()[:64]]
    folder.mkdir(exist_ok=True)
    pd.DataFrame(rows).to_csv(folder / f"{split}.csv", index=False)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    (folder / "length.yaml").write_text(TASK)
    write_words(folder / "words", "train", prose(1, seed=1))
    write_words(folder / "words", "validation", prose(1, seed=2))
    tasks = [{"task": "continuation", "finetune": False}, {"task": "length.yaml", "shots": 0, "limit": 40}]
    study = write_study(folder, compare={"tasks": tasks, "shots": [0, 2], "finetune": {"epochs": 1}})
    scaling.sweep(study, folder / "out")
    return folder


@pytest.fixture
def copy(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("scaling.study.results.write_report", lambda *_, **__: "")  # drawing is slow
    return shutil.copytree(finished, tmp_path / "moved")


def test_the_best_run_is_scored_in_three_settings_on_the_same_items(finished, tmp_path):
    table, runs = pd.read_csv(finished / "out/tasks.csv"), pd.read_csv(finished / "out/results.csv")
    best, accuracy = runs.loc[runs["loss"].idxmin()], table[table["metric"] == "acc"].set_index(["task", "setting"])
    assert set(zip(table["model"], table["params"], table["loss"], strict=True)) == {(best.run, best.params, best.loss)}
    assert list(accuracy.loc["length", "items"].items()) == [("zero-shot", 40), ("fine-tuned", 40)]
    assert accuracy.loc[("continuation", "few-shot"), "shots_used"] == 2
    (alone,) = evaluate(finished / "out/runs" / best.run, finished / "length.yaml", limit=40, out=tmp_path)
    assert accuracy.loc[("length", "zero-shot"), "value"] == alone.metrics["acc"]
    assert [row["state"] for row in api.status(finished / "out")] == ["done"] * 5


def test_the_generated_items_are_held_out_text_with_balanced_choices(finished):
    store = TokenStore.open(next((finished / "out/tokens").iterdir()).as_posix())
    (shard,), (folder,) = store.validation["held_out"], (finished / "out/tasks").iterdir()
    text = store.tokenizer.decode(store.read([(shard, 0)], shard.tokens)[0].tolist())
    for split in ("train", "validation"):
        rows = [json.loads(line) for line in (folder / f"{split}.jsonl").read_text().splitlines()]
        right, wrong = ([row[("first", "second")[row["label"] ^ flip]] for row in rows] for flip in (0, 1))
        assert all(row["passage"] + ending in text for row, ending in zip(rows, right, strict=True))
        assert len(set(right) ^ set(wrong)) <= 2


def test_a_moved_study_does_nothing_again_and_keeps_scores_taken_by_hand(copy):
    before, table = contents(copy / "out/scores"), pd.read_csv(copy / "out/tasks.csv")
    evaluate(copy / "out", copy / "length.yaml", shots=1, limit=8)
    after = scaling.sweep(copy / "study.yaml", copy / "out").tasks
    assert contents(copy / "out/scores").items() > before.items()
    assert list(after["value"][: len(table)]) == pytest.approx(list(table["value"]))
    assert set(after["model"][after["shots"] == 1]) == {folder.spec().id for folder in run_folders(copy / "out")}


def test_edited_task_data_stops_the_sweep_until_the_user_chooses(copy):
    runs, before = contents(copy / "out/runs"), pd.read_csv(copy / "out/tasks.csv")
    write_words(copy / "words", "validation", prose(1, seed=3))
    with pytest.raises(InputError, match=r"2 of the scores .* the data of length"):
        scaling.sweep(copy / "study.yaml", copy / "out")
    after = scaling.sweep(copy / "study.yaml", copy / "out", stale="redo").tasks
    changed = (after["value"] - before["value"]).abs() > 1e-9
    assert set(after["task"][changed]) == {"length"} and contents(copy / "out/runs") == runs


def test_a_study_of_published_models_trains_nothing(finished, tmp_path):
    model = run_folders(finished / "out")[0].path
    compare = {"models": {"model": model, "note": "distilled"}, "tasks": str(finished / "length.yaml")}
    (tmp_path / "study.yaml").write_text(json.dumps({"compare": compare}))
    results = scaling.sweep(tmp_path / "study.yaml", tmp_path / "out")
    assert results.runs.empty and set(zip(results.tasks["model"], results.tasks["note"], strict=True)) == {
        (model, "distilled")
    }
    drawn = api.report(tmp_path / "out/tasks.csv", to=tmp_path / "drawn")
    assert "length" in drawn.summary and (tmp_path / "drawn/report.html").exists()


def test_faulty_task_data_is_refused_before_any_training(copy):
    (copy / "words/train.csv").unlink()
    with pytest.raises(InputError, match="has no train of its own"):
        scaling.sweep(copy / "study.yaml", copy / "new")
    assert not (copy / "new/runs").exists()
