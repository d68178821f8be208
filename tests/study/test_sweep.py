import json
import math
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import scaling
from scaling import api
from scaling.data.tokenizer import load_tokenizer
from scaling.devices.backend import Backend
from scaling.errors import Diverged, InputError
from scaling.model import Model
from scaling.runs import checkpoint
from scaling.train.pretrain import check_ending
from tests.support import ROOT, contents, prose, run, run_folders, saved_steps, write_jsonl, write_study

NEAR = "".join(prose(3, seed=5)) + "é三"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    write_jsonl(folder / "near.jsonl", [NEAR])
    write_jsonl(folder / "far.jsonl", ["三国演义" * 30])
    data = {
        "sources": "corpus.jsonl",
        "tokenizer": {"vocab": 300},
        "validation": {"near": "near.jsonl", "far": "far.jsonl"},
    }
    study = write_study(folder, data=data, execution={"validate_every": 20, "keep_every": 25})
    scaling.sweep(study, folder / "out")
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


def test_results_equal_a_plain_scoring_of_the_saved_model(finished):
    table, folder = pd.read_csv(finished / "out/results.csv"), run_folders(finished / "out")[1]
    assert list(table.status) == ["done", "done"]
    assert table.loss[1] < table.loss[0] < 0.7 * math.log(300) < table.loss_far[0]
    model, tokenizer = Model(folder.spec().model, Backend("cpu", "float32")), load_tokenizer(folder.path)
    params = checkpoint.restore(
        folder, checkpoint.saved(folder)[-1][1], {"params": jax.jit(model.init)(jax.random.key(0))}
    )["params"]
    tokens, nats = np.r_[tokenizer.separator, tokenizer.encode([NEAR])[0]], 0
    for start in range(0, len(tokens) - 1, 32):
        window = tokens[None, start : start + 33]
        logits = jax.jit(model.hidden)(params, window[:, :-1]) @ params["head"].T
        nats += float(optax.softmax_cross_entropy_with_integer_labels(logits, window[:, 1:]).sum())
    assert table.loss[1] == pytest.approx(nats / (len(tokens) - 1), rel=1e-5)
    assert table.perplexity[1] == pytest.approx(math.exp(table.loss[1]))
    assert table.bits_per_byte[1] == pytest.approx(nats / math.log(2) / len(NEAR.encode()), rel=1e-5)
    assert table.params[1] == sum(array.size for array in params.values())
    assert folder.spec().id in (finished / "out/report.html").read_text()


def test_metrics_reach_json_lines_and_tensorboard_and_checkpoints_follow_their_rule(finished):
    folder = run_folders(finished / "out")[1]
    rows, events = folder.metrics(), EventAccumulator(folder.file("tensorboard")).Reload()
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert [row["step"] for row in rows if "loss_near" in row] == [20, 40, 60]
    for tag in ("loss", "gradient_norm", "loss_near"):
        logged = {row["step"]: row[tag] for row in rows if tag in row}
        assert [(event.step, pytest.approx(event.value)) for event in events.Scalars(tag)] == list(logged.items())
    assert saved_steps(finished / "out") == [25, 25, 30, 50, 60]


def test_a_moved_study_trains_nothing_again_and_extends(copy):
    before, table = contents(copy / "out/runs"), (copy / "out/results.csv").read_bytes()
    scaling.sweep(copy / "study.yaml", copy / "out")
    assert (contents(copy / "out/runs"), (copy / "out/results.csv").read_bytes()) == (before, table)
    api.train(copy / "study.yaml", copy / "out", settings={"tokens": [2560, 30 * 256, 60 * 256]})
    assert contents(copy / "out/runs").items() > before.items()
    assert [row["state"] for row in api.status(copy / "out")] == ["done"] * 3


def test_an_edited_corpus_stops_the_sweep_until_the_user_chooses(copy):
    before = contents(copy / "out/runs")
    write_jsonl(copy / "corpus.jsonl", prose(seed=1))
    with pytest.raises(InputError, match=r"corpus has changed .* corpus\.jsonl"):
        scaling.sweep(copy / "study.yaml", copy / "out")
    api.train(copy / "study.yaml", copy / "out", stale="keep")
    assert contents(copy / "out/runs") == before
    losses = [folder.result()["validation"] for folder in run_folders(copy / "out")]
    api.train(copy / "study.yaml", copy / "out", stale="redo")
    assert all(folder.result()["validation"] not in losses for folder in run_folders(copy / "out"))


def test_edited_attention_stops_the_sweep(copy):
    attention = shutil.copytree(ROOT / "scaling", copy / "scaling") / "model/kernels.py"
    attention.write_text(attention.read_text().replace("**-0.5", "**-1"))
    before = contents(copy / "out")
    _, errors = run("sweep", "study.yaml", "--out", "out", cwd=copy, code=2)
    assert "2 of the runs" in errors and "scaling/model/kernels.py" in errors and "Traceback" not in errors
    assert contents(copy / "out") == before


def test_a_diverged_run_is_recorded_and_the_sweep_goes_on(tmp_path):
    results = scaling.sweep(write_study(tmp_path), tmp_path / "out", settings={"train.rate": 1e4})
    assert list(results.runs.status) == ["diverged"] * 2
    assert results.runs.loss.isna().all()
    assert all("at step" in row["reason"] for row in api.status(tmp_path / "out"))


def test_a_finite_blow_up_counts_as_diverged():
    falling = list(np.linspace(6, 3, 200))
    check_ending(falling, 3.0, vocab=512)
    for losses, held_out in ((falling + [5.0] * 100, 5.0), (falling[:5], 7.0)):
        with pytest.raises(Diverged):
            check_ending(losses, held_out, vocab=512)


def test_a_batch_that_the_devices_do_not_divide_is_padded_and_not_changed(tmp_path):
    study, settings = write_study(tmp_path), {"train.batch_tokens": 5 * 32, "tokens": 10 * 5 * 32}
    api.train(study, tmp_path / "eight", settings=settings)
    # The process gets no network at all where the kernel allows that.
    isolated = ["unshare", "--net"] if shutil.which("unshare") and Path("/proc/self").stat().st_uid == 0 else []
    sets = [f"--set={key}={value}" for key, value in settings.items()]
    output, _ = run("sweep", study, "--out", tmp_path / "one", "--json", *sets, prefix=isolated)
    (eight,), (one,) = run_folders(tmp_path / "eight"), run_folders(tmp_path / "one")
    assert [row["loss"] for row in eight.metrics()] == pytest.approx([row["loss"] for row in one.metrics()], abs=1e-5)
    assert json.loads(output)["runs"][0]["loss"] == pytest.approx(
        eight.result()["validation"]["held_out"]["loss"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"execution.mesh": {"data": 3}}, "execution.mesh: data 3 .* needs 3 devices, but there are 8"),
        ({"execution.mesh": {"tensor": 8}}, "tensor 8 does not divide the model's kv_heads of 2"),
        ({"data.sources": "missing.txt"}, "missing.txt does not exist"),
        ({"data.sources": "."}, "lies inside the corpus"),
        ({"tokens": "1M"}, "would repeat data.* data.max_epochs="),
    ],
)
def test_refusals_come_before_any_training(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        scaling.sweep(write_study(tmp_path), tmp_path / "out", settings=settings)
    assert not (tmp_path / "out/runs").exists()


def test_consent_allows_repeats(tmp_path):
    settings = {"tokens": "200K", "data.max_epochs": 9}
    api.prepare(write_study(tmp_path), tmp_path / "out", settings=settings)
    (row,) = scaling.plan(tmp_path / "study.yaml", out=tmp_path / "out", settings=settings)
    assert row["repeats_data"] and row["epochs"] == pytest.approx(row["tokens"] / row["unique_tokens"])


def test_a_folder_that_holds_something_else_is_left_alone(copy):
    before = contents(copy)
    for out, settings, message in (
        (copy, {}, "holds something else"),
        (copy / "study.yaml", {}, "is a file"),
        (copy / "out", {"train.seed": 1}, "no run in common .*seed changed"),
    ):
        with pytest.raises(InputError, match=message):
            scaling.sweep(copy / "study.yaml", out, settings=settings)
    assert contents(copy) == before


def test_bench_times_the_step():
    shape = ["--layers", 1, "--width", 16, "--heads", 2, "--context", 8, "--vocab", 50, "--batch", 2]
    result = json.loads(run("bench", "--preset", "gpt2", *shape, "--seconds", 0.1, "--json")[0])
    assert (result["optimizer"], result["params"]) == ("adamw", 12 * 16**2 + (13 + 2 + 50 + 8) * 16)
    assert result["mfu"] == pytest.approx(
        result["tokens_per_second"] * result["flops_per_token"] / result["peak_flops"]
    )
