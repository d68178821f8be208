"""What the manual promises of a study's folder, its runs and its commands."""

import contextlib
import errno
import json
import os
import shutil
import signal

import pytest

import scaling
from scaling import api
from scaling.errors import Diverged, InputError
from scaling.io import storage
from scaling.runs import checkpoint, provenance
from scaling.train import pretrain
from tests.support import contents, exit_code, prose, run_folders, saved_steps, write_jsonl, write_study

ONE_RUN = {"tokens": 30 * 256}
pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("promises")
    (folder / "texts").mkdir()
    write_jsonl(folder / "texts/a.jsonl", prose(60))
    write_jsonl(folder / "near.jsonl", prose(3, seed=5))
    data = {"sources": "texts", "tokenizer": {"vocab": 300}, "validation": {"near": "near.jsonl"}}
    write_jsonl(folder / "validation.jsonl", prose(4, words=2))
    (folder / "pick.yaml").write_text('data: validation.jsonl\nprompt: "{{text}}"\nchoices: [a, b]\nlabel: "0"\n')
    api.train(write_study(folder, **ONE_RUN, data=data, compare={"tasks": "pick.yaml"}), folder / "out")
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


def results(folder):
    return contents(folder / "out/runs") | contents(folder / "out/scores")


def train(folder, **options):
    return api.train(folder / "study.yaml", folder / "out", **options)


@pytest.fixture
def edit_source(tmp_path, monkeypatch):
    """Gives a function that edits one file of the source that the digests are taken from."""
    package = shutil.copytree(provenance.PACKAGE, tmp_path / "source", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(provenance, "PACKAGE", package)

    def edit(name):
        (package / name).write_text((package / name).read_text() + "EDITED = True\n")
        provenance.package_digests.cache_clear()

    yield edit
    provenance.package_digests.cache_clear()


@pytest.mark.parametrize("name", ["train/loop.py", "data/batches.py", "evaluate/metrics.py"])
def test_edited_source_stops_the_sweep_and_keep_holds_until_the_next_edit(copy, edit_source, name):
    before = results(copy)
    for _ in range(2):
        edit_source(name)
        with pytest.raises(InputError, match=f"scaling/{name}"):
            train(copy)
        train(copy, stale="keep")
        train(copy)
    assert results(copy) == before and f"scaling/{name}" in api.report(copy / "out").summary


def test_source_that_decides_no_result_may_change(copy, edit_source):
    before = results(copy)
    for name in ("report/page.py", "laws/forms.py", "train/bench.py"):
        edit_source(name)
    train(copy)
    assert results(copy) == before


@pytest.mark.parametrize("name", ["texts/new.jsonl", "near.jsonl"])
def test_an_added_file_or_an_edited_validation_set_stops_the_sweep(copy, name):
    write_jsonl(copy / name, prose(3, seed=9))
    with pytest.raises(InputError, match=name.rpartition("/")[2]):
        train(copy)


def test_an_unfinished_run_is_stale_too(copy, edit_source):
    next(copy.glob("out/runs/*/result.json")).unlink()
    edit_source("train/feeding.py")
    with pytest.raises(InputError, match=r"1 of the runs .*scaling/train/feeding\.py"):
        train(copy)


def test_a_score_is_stale_once_its_published_model_changes(copy):
    scaling.export_model(run_folders(copy / "out")[0].path, copy / "model")
    (copy / "study.yaml").write_text(json.dumps({"compare": {"models": "model", "tasks": "pick.yaml"}}))
    api.train(copy / "study.yaml", copy / "published")
    weights = bytearray((copy / "model/model.safetensors").read_bytes())
    weights[-4] ^= 1
    (copy / "model/model.safetensors").write_bytes(weights)
    os.utime(copy / "model/model.safetensors", (0, 0))  # another time, however coarse the disk's clock
    with pytest.raises(InputError, match="the model"):
        api.train(copy / "study.yaml", copy / "published")


def test_a_reader_is_told_of_an_unfinished_run_and_of_changed_code(copy, edit_source, caplog):
    (run,) = run_folders(copy / "out")
    scaling.load(run.path)
    assert run.path not in caplog.text
    for path in copy.glob("out/runs/*/checkpoints/*"):
        path.rename(path.with_name(path.name.replace("000000030", "000000020")))
    os.remove(run.file("result.json"))
    edit_source("model/decoder.py")
    scaling.load(run.path)
    assert "step 20 of 30" in caplog.text and "scaling/model/decoder.py" in caplog.text


def test_a_diverged_run_opens_at_a_named_step(copy):
    (run,) = run_folders(copy / "out")
    storage.write_json(run.file("result.json"), {"version": 1, "status": "diverged"})
    assert scaling.load(run.path, step=30).stored.step == 30


def test_a_result_is_written_once(copy):
    (run,) = run_folders(copy / "out")
    first = run.result()
    run.finish({"status": "diverged"})
    assert run.result() == first


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("study.json", api.status),
        ("runs/*/result.json", api.status),
        ("runs/*/run.json", lambda out: scaling.load(run_folders(out)[0].path)),
    ],
)
def test_a_record_of_a_newer_version_is_refused(copy, name, read):
    (path,) = (copy / "out").glob(name)
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"version": record["version"] + 100}))
    with pytest.raises(InputError, match="newer release"):
        read(copy / "out")


def test_sigterm_exits_42_and_an_unfinished_run_keeps_two_checkpoints(finished, tmp_path, monkeypatch):
    save = checkpoint.Saver.save

    def save_and_signal(saver, step, state):
        save(saver, step, state)
        if step == 15:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(checkpoint.Saver, "save", save_and_signal)
    assert exit_code("train", finished / "study.yaml", "--out", tmp_path, "--set=execution.save_every=5") == 42
    assert saved_steps(tmp_path) == [15, 18]


def test_an_error_that_is_not_the_inputs_exits_1(finished, tmp_path, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert exit_code("train", finished / "study.yaml", "--out", tmp_path) == 1
    assert "No space left" in capsys.readouterr().err
    assert contents(tmp_path) == {}  # nor is half a file left


def test_a_model_too_large_for_the_machine_is_refused_before_the_small_one_trains(tmp_path, monkeypatch):
    monkeypatch.setattr("scaling.train.setup.device_memory", lambda: 1e7)
    study = write_study(tmp_path, **ONE_RUN, sizes=[{"width": 32, "layers": 1}, {"width": 512, "layers": 1}])
    with pytest.raises(InputError, match="width 512 needs about"):
        api.train(study, tmp_path / "out")
    assert not (tmp_path / "out/runs").exists()


def test_a_long_run_logs_at_most_500_rows(finished, tmp_path):
    api.train(finished / "study.yaml", tmp_path, settings={"tokens": 501 * 256, "data.max_epochs": 9, "compare": None})
    steps = [row["step"] for row in run_folders(tmp_path)[0].metrics()]
    assert len(steps) <= 500 and steps[-1] == 501


@pytest.mark.parametrize(("last_tenth", "has_diverged"), [(3.55, False), (4.0, True)])
def test_a_rise_counts_as_diverged_only_beyond_a_fifth(last_tenth, has_diverged):
    losses = [3.0] * 180 + [last_tenth] * 20
    with pytest.raises(Diverged) if has_diverged else contextlib.nullcontext():
        pretrain.check_ending(losses, 3.0, vocab=512)
