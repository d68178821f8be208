"""Real processes, really killed."""

import contextlib
import errno
import os
import shutil
import signal
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

import scaling
from scaling import api
from scaling.errors import InputError, Superseded
from scaling.io import storage
from scaling.runs import checkpoint
from scaling.runs.records import RunFolder
from scaling.study.folder import StudyFolder
from tests import chaos
from tests.support import (
    Gate,
    contents,
    finish,
    hosts,
    outcome,
    run,
    run_folders,
    saved_steps,
    start,
    wait_until,
    write_study,
)

STEPS = 500  # about two epochs


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    data = {"sources": "corpus.jsonl", "tokenizer": {"vocab": 300}, "max_epochs": 3}
    study = write_study(folder, tokens=STEPS * 256, data=data, execution={"save_every": 50})
    run("train", study, "--out", folder / "unbroken")
    return study


def test_kills_and_signals_change_no_bit(study, tmp_path):
    out, unbroken = tmp_path / "out", study.parent / "unbroken"
    (row,) = api.plan(study, out=unbroken)
    edge = int(STEPS / row["epochs"])

    def stop(after, number, code, *options):
        with Gate(after) as gate:
            process = start("train", study, "--out", out, *options, env=gate.env)
            wait_until(gate.is_reached, process)
            process.send_signal(number)
            return finish(process, code)[1]

    def saved(step):
        return rf"/checkpoints/{step:09}-\d+\.json"

    stop(r"progress\.json", signal.SIGKILL, -9)  # before any checkpoint
    assert "saved at step" in stop(saved(50), signal.SIGTERM, 42)
    assert [(row["state"], row["restarts"]) for row in api.status(out)] == [("pending", 1)]
    stop(saved(edge), signal.SIGKILL, -9, f"--set=execution.save_every={edge}")
    # One flipped bit in the newest checkpoint's largest file.
    newest = max(out.glob("runs/*/checkpoints/*.json")).with_suffix("")
    largest = max((path for path in newest.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    errors = stop(saved(edge // 50 * 50 + 50), signal.SIGINT, 130)
    assert f"Checkpoint {newest.name}" in errors and "Run the same command again" in errors
    run("train", study, "--out", out)
    assert outcome(out) == outcome(unbroken)
    assert saved_steps(out) == [STEPS]


@pytest.mark.slow
def test_chaos(tmp_path):
    assert chaos.kill_repeatedly(tmp_path, kills=4, seed=0)["kills"] == 4


def test_the_newest_claim_wins(study, tmp_path):
    out = tmp_path / "out"
    with Gate(r'progress\.json.*"step": 100,') as gate:
        older = start("train", study, "--out", out, env=gate.env)
        wait_until(lambda: gate.is_reached() and saved_steps(out), older)
        run("train", study, "--out", out)
        before = {path: data for path, data in contents(out).items() if not path.name.startswith(".partial-")}
    assert "a newer worker has taken over" in finish(older, code=3)[1]
    assert contents(out).items() >= before.items()
    assert outcome(out) == outcome(study.parent / "unbroken")


def test_a_worker_overtaken_in_the_middle_of_a_write_replaces_nothing(tmp_path, monkeypatch):
    folder = RunFolder(str(tmp_path))
    claim = folder.claim()
    folder.write_metrics([{"step": 500}])
    monkeypatch.setattr(os, "fsync", lambda _: (tmp_path / "claims/2").touch())
    with pytest.raises(Superseded), storage.guarded(lambda: folder.check_claim(claim)):
        folder.write_metrics([{"step": 50}])
    assert folder.metrics() == [{"step": 500}]


def test_a_checkpoint_goes_from_2_hosts_to_4_to_1(study, tmp_path):
    out, timer = tmp_path / "out", "--set=execution.save_seconds=1e-9"  # a save every few steps
    for count, mesh in ((2, "{fsdp: 2}"), (4, "{data: 2, tensor: 2}")):
        gate = Gate()
        with hosts(
            count, "train", study, "--out", out, timer, f"--set=execution.mesh={mesh}", env=gate.env
        ) as processes:
            with gate:
                wait_until(gate.is_reached, *processes)
                processes[-1].terminate()  # one host is told, and all stop at one step
            stops = {finish(process, code=42)[1].partition("saved at step")[2].split()[0] for process in processes}
        assert stops == {str(max(saved_steps(out)))}
    carried = max(saved_steps(out))
    assert f"resuming at step {carried}" in run("train", study, "--out", out)[1]
    found, expected = (
        [row["loss"] for row in run_folders(path)[0].metrics()] for path in (out, study.parent / "unbroken")
    )
    assert len(found) == STEPS
    assert found[: carried + 10] == pytest.approx(expected[: carried + 10], abs=1e-5)


def test_a_lost_host_ends_the_job(study, tmp_path):
    gate, patience = Gate(), {"SCALING_HEARTBEAT_SECONDS": "20"}
    with hosts(2, "train", study, "--out", tmp_path / "out", env=gate.env | patience) as (first, second):
        with gate:
            wait_until(gate.is_reached, first, second)
            second.kill()
        finish(first, code=None)
    assert first.returncode not in (0, 2, 3)  # so the engine starts it again
    assert not run_folders(tmp_path / "out")[0].has_ended()


@pytest.mark.parametrize("failing_step", [20, 30])
@pytest.mark.parametrize("where", ["arrays", "record"])
def test_a_full_disk_at_any_save_fails_the_run_and_keeps_the_checkpoint_before(
    tmp_path, monkeypatch, failing_step, where
):
    study, out = write_study(tmp_path, tokens=30 * 256, execution={"save_every": 10}), tmp_path / "out"
    # Orbax ends its background save with this rename, and our record follows it.
    name = {"arrays": "rename", "record": "replace"}[where]
    real = getattr(os, name)

    def full(source, target):
        if f"checkpoints/{failing_step:09}" in str(target):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(os, name, full)
        api.train(study, out)
    assert [(row["state"], "No space" in row["reason"]) for row in api.status(out)] == [("failed", True)]
    assert max(saved_steps(out)) == failing_step - 10
    api.train(study, out)
    assert [row["step"] for row in run_folders(out)[0].metrics()] == list(range(1, 31))
    assert api.status(out)[0]["state"] == "done"


def test_readers_change_nothing_even_during_a_save(study, tmp_path):
    out = shutil.copytree(study.parent / "unbroken", tmp_path / "out")
    (folder,) = run_folders(out)
    storage.write_bytes(folder.file("checkpoints", "000000600-0001.orbax-checkpoint-tmp", "half"), b"written")
    before = contents(out)
    assert [step for step, _ in checkpoint.saved(folder)] == [STEPS]
    assert "1 done" in run("status", out)[0]
    scaling.load(folder.path).generate("a", max_tokens=2)
    with pytest.raises(InputError, match="600"):  # never "the latest" instead
        scaling.load(folder.path, step=600)
    assert outcome(out)[0][0] == STEPS
    assert contents(out) == before


@pytest.mark.parametrize("name", ["run [2]", "50% #1? 实验 *"])
def test_a_checkpoint_opens_whatever_its_folder_is_called(tmp_path, name):
    folder, state = RunFolder(str(tmp_path / name)), {"params": {"a": jnp.arange(5.0)}}
    with contextlib.closing(checkpoint.Saver(folder, folder.claim(), 1, lambda step: False)) as saver:
        saver.save(7, state)
        saver.wait()
    step, restored = checkpoint.restore_newest(folder, state)
    assert (step, restored["params"]["a"].tolist()) == (7, [0, 1, 2, 3, 4])


def test_a_checkpoint_that_does_not_open_is_never_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "glob", SimpleNamespace(has_magic=lambda path: False))
    folder = RunFolder(str(tmp_path / "run [2]"))
    with contextlib.closing(checkpoint.Saver(folder, folder.claim(), 1, lambda step: False)) as saver:
        saver.save(7, {"a": jnp.arange(5.0)})
        with pytest.raises(OSError, match="could not save"):
            saver.wait()
    assert checkpoint.saved(folder) == []


def test_claims_are_numbered_and_never_wait(tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    folder = StudyFolder(str(tmp_path)).run("a")
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: folder.claim(), range(40))) == list(range(1, 41))
    folder.check_claim(40)
    with pytest.raises(Superseded):
        folder.check_claim(39)
