"""Whatever is damaged, a command works or names the cause and a remedy. None ends in a traceback."""

import errno
import os
import re
import shutil
import subprocess

import pytest

import scaling
from scaling import api
from scaling.io import storage
from scaling.report.plot import Plot
from tests.evaluate.test_evaluation import write_task
from tests.support import Gate, exit_code, finish, run, run_folders, saved_steps, start, wait_until, write_study

pytestmark = pytest.mark.usefixtures("one_device")
RECORDS = [
    *("study.json", ".scaling-outputs.json", "tokens/*/store.json", "tokens/*/tokenizers/*/*", "tokens/*/shards/*"),
    *(f"runs/*/{name}" for name in ("run.json", "result.json", "progress.json", "metrics.jsonl", "tokenizer.model")),
    *(
        "runs/*/checkpoints/*.json",
        "scores/*/unit.json",
        "scores/*/result.json",
        "scores/evaluated/*",
        "evaluations/*/items*",
    ),
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    api.train(write_study(folder, tokens=2560, compare={"tasks": str(write_task(folder)[0])}), folder / "out")
    scaling.evaluate_model(folder / "out", folder / "pick.yaml", limit=5)
    return folder


@pytest.fixture
def copy(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(Plot, "render", lambda _: {"svg": b""})
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.mark.parametrize("content", ["cut", b'{"version": 1}\n'], ids=["cut", "hollow"])
@pytest.mark.parametrize("pattern", RECORDS)
def test_a_damaged_file_is_named_with_its_remedy(copy, capsys, pattern, content):
    out, paths = copy / "out", list((copy / "out").glob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 | 1] if content == "cut" else content)
    for command in (
        ["status", out],
        ["report", out],
        ["eval", out, "--task", copy / "pick.yaml", "--limit", 5],
        ["train", copy / "study.yaml", "--out", out],
    ):
        code, said = exit_code(*command), capsys.readouterr().err
        assert code == 0 or (code == 2 and str(out) in said and re.search("Remove|Restore", said)), said


@pytest.mark.parametrize("pattern", ["study.json", "runs/*/result.json", "scores/*/result.json", "tokens/*"])
def test_the_remedy_of_removing_a_file_loses_nothing(copy, pattern):
    before = api.report(copy / "out")
    (path,) = (copy / "out").glob(pattern)
    storage.remove(path)
    after = scaling.sweep(copy / "study.yaml", copy / "out")
    assert after.runs["loss"].equals(before.runs["loss"]) and after.tasks.equals(before.tasks)


def test_a_shard_with_other_bytes_is_refused_even_after_it_was_checked(copy, capsys):
    api.prepare(copy / "study.yaml", copy / "out")
    shard = max(copy.glob("out/tokens/*/shards/*"), key=os.path.getsize)
    shard.write_bytes(shard.read_bytes()[::-1])
    os.utime(shard, (0, 0))
    assert exit_code("train", copy / "study.yaml", "--out", copy / "out", "--set", "tokens=[2560, 5120]") == 2
    assert shard.name in capsys.readouterr().err and len(list(copy.glob("out/runs/*"))) == 1


def test_a_store_is_whole_after_a_file_comes_and_goes(tmp_path):
    study = write_study(tmp_path, data={"sources": "*.jsonl", "tokenizer": {"vocab": 300}})
    for change in (lambda _: None, lambda path: path.write_text('{"text": "more"}'), os.remove):
        change(tmp_path / "extra.jsonl")
        api.prepare(study, tmp_path / "out")
    api.train(study, tmp_path / "out")
    assert [row["state"] for row in api.status(tmp_path / "out")] == ["done"] * 2


def test_a_cache_that_cannot_be_written_to(copy, capsys, monkeypatch):
    def read_only(path, *_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    monkeypatch.setattr(os, "makedirs", read_only)
    assert exit_code("eval", run_folders(copy / "out")[0].path, "--task", copy / "pick.yaml") == 1
    assert "set XDG_CACHE_HOME" in capsys.readouterr().err


def test_a_pipe_in_the_corpus_is_refused_and_not_waited_for(tmp_path, capsys):
    (tmp_path / "texts").mkdir()
    os.mkfifo(tmp_path / "texts/a.txt")
    assert exit_code("prepare", "quickstart", "--corpus", tmp_path / "texts", "--out", tmp_path / "out") == 2
    assert "a pipe" in capsys.readouterr().err


def test_an_unforeseen_error_is_one_line(capsys, monkeypatch):
    monkeypatch.setattr(api, "status", lambda _: 1 / 0)
    assert exit_code("status", ".") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "ZeroDivisionError" in line and "SCALING_TRACEBACK=1" in line


def test_a_disk_that_really_fills_during_a_save(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"', str(disk)]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    study = write_study(tmp_path, sizes=[{"width": 128, "layers": 1}], tokens=2560)
    _, errors = run("train", study, "--out", disk / "out", prefix=mounted, code=1)
    assert "No space left on device" in errors and "Make room" in errors and "Traceback" not in errors


def test_an_overtaken_worker_leaves_the_finished_model_alone(tmp_path):
    study, out = write_study(tmp_path, tokens=30 * 256, execution={"save_every": 10}), tmp_path / "out"
    with Gate() as gate:
        older = start("train", study, "--out", out, env=gate.env)
        wait_until(gate.is_reached, older)
        api.train(study, out)
    finish(older, code=3)
    assert saved_steps(out) == [30]
