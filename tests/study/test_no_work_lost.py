"""No command loses a finished run, a score or a file of the user's, and a refused one changes nothing."""

import contextlib
import random
import shutil

import pandas as pd
import pytest

import scaling
from scaling import api
from scaling.errors import InputError
from scaling.io.outputs import Outputs, write_alone
from tests.evaluate.test_evaluation import write_task
from tests.support import contents, prose, run_folders, write_jsonl, write_study

ONE_DEVICE = {"data": 1}
pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Three runs with the study's own score, and one score each from `eval`."""
    folder = tmp_path_factory.mktemp("finished")
    (folder / "task").mkdir()
    write_task(folder / "task")
    study = write_study(folder, tokens=[2560, 3072, 3584], compare={"tasks": "task/pick.yaml", "runs": "all"})
    scaling.sweep(study, folder / "out")
    scaling.evaluate_model(folder / "out", folder / "task/pick.yaml", limit=5, mesh=ONE_DEVICE)
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "copy")
    return folder / "study.yaml", folder / "out"


def edit_corpus(study, seed=1):
    write_jsonl(study.with_name("corpus.jsonl"), prose(seed=seed))


def work(out):
    """The content of each finished run's files and of each score's record, wherever they lie."""
    runs = [path.parent for path in out.rglob("runs/*/result.json")]
    scores = [*out.rglob("scores/*/result.json"), *out.rglob("scores/evaluated/*.json")]
    return {content for run in runs for content in contents(run).values()} | {path.read_bytes() for path in scores}


def ids(out):
    return [run.spec().id for run in run_folders(out)]


@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_of_commands_loses_work(copy, seed):
    (study, out), chance = copy, random.Random(seed)
    task, known, refused = study.parent / "task/pick.yaml", ids(out), 0
    changes = [{}, {}, {"tokens": [2560, 4096]}, {"tokens": [2560, "1M"]}, {"compare.limit": 3}, {"train.seed": 5}]

    def options():
        return {"settings": chance.choice(changes), "stale": chance.choice(["stop", "keep", "redo", "redo"])}

    commands = [
        lambda: api.prepare(study, out, **options()),
        lambda: api.train(study, out, **options()),
        lambda: api.train(study, out, runs=chance.sample([*known, "0123456789ab"], 2), **options()),
        lambda: api.train(study, out, settings={"compare.tasks": "missing.yaml"}, stale="redo"),
        lambda: scaling.evaluate_model(out, task, limit=chance.choice([None, 5, 7, 0]), mesh=ONE_DEVICE),
    ]
    for _ in range(14):
        if (roll := chance.random()) < 0.3:
            edit_corpus(study, chance.randrange(3))
        elif roll < 0.4:
            write_task(task.parent, chance.randint(9, 13))
        kept, before = work(out), contents(out)
        try:
            chance.choice(commands)()
        except InputError:
            refused += 1
            assert contents(out).items() >= {(p, x) for p, x in before.items() if "-new" not in str(p)}
        assert work(out) >= kept
    assert 0 < refused < 14


def test_redo_sets_aside_only_the_named_run_and_says_where(copy, caplog):
    study, out = copy
    first, *others = ids(out)
    old = api.report(out)
    before = [contents(out / "runs" / name) for name in others]
    edit_corpus(study)
    api.train(study, out, runs=[first], stale="redo")
    assert f"Set aside 1 runs in {out / 'set-aside/1'}" in caplog.text
    assert [contents(out / "runs" / name) for name in others] == before

    # The others were scored on other text, so they are in no fit. The old run's scores went with it.
    now = api.report(out)
    assert list(now.runs["status"]) == ["done", "stale", "stale"] and others[0] in now.summary
    assert now.runs["loss"][1:].isna().all() and first not in set(now.tasks["model"])
    aside = api.report(out / "set-aside/1")
    assert aside.runs["loss"][0] == old.runs["loss"][0] != now.runs["loss"][0]
    assert list(aside.tasks["value"]) == list(old.tasks.query("model == @first")["value"])
    assert first in set(scaling.sweep(study, out, stale="keep").tasks["model"])
    assert scaling.load(out / "set-aside/1/runs" / first, mesh=ONE_DEVICE).generate("a", max_tokens=1)[0].tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runs": ["0123456789ab"]}, "no run 0123456789ab"),
        ({"settings": {"compare.split": "test"}}, "no file of the split"),
        ({"settings": {"compare.models": "./missing"}}, "does not exist"),
        ({"settings": {"execution.mesh": {"data": 3}}}, "needs 3 devices"),
        ({"stale": "again"}, "stop, keep or redo"),
    ],
)
def test_a_refused_redo_changes_nothing(copy, options, message):
    study, out = copy
    edit_corpus(study)
    before = contents(out)
    with pytest.raises(InputError, match=message):
        api.train(study, out, **{"stale": "redo"} | options)
    assert contents(out) == before


def test_a_new_corpus_that_is_too_small_leaves_the_old_tokens_in_use(copy):
    study, out = copy
    write_jsonl(study.with_name("corpus.jsonl"), prose(5, seed=1))
    before = contents(out)
    with pytest.raises(InputError, match="would repeat data"):
        api.train(study, out, stale="redo")
    assert contents(out).items() >= before.items()
    assert list(scaling.sweep(study, out, stale="keep").runs["status"]) == ["done"] * 3


def test_a_fit_reads_the_runs_as_they_are_now(copy):
    study, out = copy
    edit_corpus(study)
    api.train(study, out, stale="redo")
    losses = [run.result()["validation"]["held_out"]["loss"] for run in run_folders(out)]
    assert sorted(scaling.fit(out, "kaplan-d").table.frame["loss"]) == pytest.approx(sorted(losses))
    assert pd.read_csv(out / "results.csv")["loss"].tolist() != pytest.approx(losses)


def test_a_renamed_corpus_goes_on_with_the_same_runs(copy):
    study, out = copy
    before, known = contents(out / "runs"), ids(out)
    moved = [study.with_name("corpus.jsonl").rename(study.with_name("renamed.jsonl"))]
    assert [row["id"] for row in scaling.plan(study, out=out, corpus=moved)] == known
    api.train(study, out, corpus=moved, settings={"tokens": [2560, 3072, 3584, 4096]})
    assert ids(out)[:3] == known and contents(out / "runs").items() > before.items()
    write_jsonl(moved[0], prose(seed=1))
    with pytest.raises(InputError, match="corpus has changed"):
        api.train(study, out, corpus=moved)
    with pytest.raises(InputError, match="no run in common"):
        api.train(study, out, corpus=[shutil.copy(moved[0], study.with_name("another.jsonl"))])


def test_redo_of_one_variant_leaves_anothers_tokens_alone(tmp_path):
    for name, texts in (("other", prose(seed=1)), ("valid", prose(3, seed=2))):
        write_jsonl(tmp_path / f"{name}.jsonl", texts)
    data = {"sources": "corpus.jsonl", "tokenizer": {"vocab": 300}, "validation": {"valid": "valid.jsonl"}}
    study = write_study(tmp_path, tokens=2560, data=data, variants={"a": None, "b": {"data.sources": "other.jsonl"}})
    api.train(study, out := tmp_path / "out")
    write_jsonl(tmp_path / "other.jsonl", prose(seed=3))
    before = contents(out)
    api.train(study, out, runs=ids(out)[:1], stale="redo")
    assert contents(out) == before


def test_redo_sets_aside_the_runs_that_results_called_for(tmp_path):
    study, out = (
        write_study(tmp_path, tokens=None, sizes=[{"width": 8}, {"width": 16}], budgets=1e9, bracket=1),
        tmp_path / "out",
    )
    api.train(study, out)
    assert len(known := ids(out)) == 3
    edit_corpus(study)
    api.prepare(study, out, stale="redo")
    assert {path.name for path in (out / "set-aside/1/runs").iterdir()} == set(known)
    api.train(study, out)


def test_runs_that_a_study_no_longer_names_are_mentioned_and_come_back(copy):
    study, out = copy
    known = ids(out)
    assert known[1] in scaling.sweep(study, out, settings={"tokens": [2560, 4096]}).summary
    api.prepare(study, out, settings={"tokens": 4096})
    before = contents(out / "runs")
    api.train(study, out)
    assert (ids(out), contents(out / "runs")) == (known, before)


def test_a_table_that_the_user_edited_is_kept(copy, caplog):
    _, out = copy
    api.report(out)
    assert not (out / "set-aside").exists()
    (out / "results.csv").write_text("my notes")
    api.report(out)
    assert (out / "set-aside/1/results.csv").read_text() == "my notes" and "set-aside" in caplog.text
    assert len(pd.read_csv(out / "results.csv")) == 3


def test_eval_refuses_a_folder_with_the_users_table_before_it_scores(copy, tmp_path):
    study, out = copy
    (mine := tmp_path / "mine").mkdir()
    (mine / "tasks.csv").write_text("my,own\n1,2\n")
    with pytest.raises(InputError, match="did not write"):
        scaling.evaluate_model(out, study.parent / "task/pick.yaml", out=mine)
    assert contents(mine) == {mine / "tasks.csv": b"my,own\n1,2\n"}


def test_outputs_survive_a_kill_between_their_writes(tmp_path, monkeypatch):
    Outputs(str(tmp_path)).write({"a": b"1", "b": b"1"})
    write = scaling.io.storage.write_bytes

    def killed_at_b(path, content):
        if path.endswith("/b"):
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(scaling.io.storage, "write_bytes", killed_at_b)
        Outputs(str(tmp_path)).write({"a": b"2", "b": b"2"})
    Outputs(str(tmp_path)).write({"a": b"3"}, remove=["b"])
    assert {path.name for path in tmp_path.iterdir()} == {"a", ".scaling-outputs.json"}


def test_predictions_replace_only_untouched_predictions(tmp_path):
    path = tmp_path / "predictions.csv"
    for content in (b"first", b"second"):
        write_alone(str(path), content)
    with pytest.raises(InputError, match="would overwrite"):
        write_alone(shutil.copy(path, str(tmp_path / "final.csv")), b"third")
    path.write_bytes(b"second, corrected by hand")
    with pytest.raises(InputError, match="would overwrite"):
        write_alone(str(path), b"third")
    assert path.read_bytes() == b"second, corrected by hand"
