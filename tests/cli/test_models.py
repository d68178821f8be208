import json
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

from scaling import api
from scaling.cli import models
from scaling.errors import InputError
from tests import bucket, support
from tests.evaluate.test_evaluation import write_task


def run(*arguments):
    app = typer.Typer(rich_markup_mode=None)
    app.command("eval")(models.evaluate)
    app.command()(models.generate)
    app.command()(models.export)
    one_device = [] if arguments[0] == "export" else ["--mesh", "data=1"]
    return CliRunner().invoke(app, [*map(str, arguments), *one_device], catch_exceptions=False).stdout


def results(*arguments):
    return json.loads(run("eval", *arguments, "--json"))["results"]


def start_script(code, *arguments, env):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | env
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)], env=environment, cwd=support.ROOT, **pipes
    )


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Its folder, the path of its longer run, and a task."""
    folder = tmp_path_factory.mktemp("study")
    support.run("train", support.write_study(folder, execution={"keep_every": 30}), "--out", folder / "out")
    return folder / "out", support.run_folders(folder / "out")[1].path, write_task(folder)[0]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("scaling.io.storage.cache_folder", lambda: str(tmp_path / "cache"))
    monkeypatch.setattr("scaling.hub.loading.use_compilation_cache", lambda: None)
    monkeypatch.setattr("scaling.study.eval_command.use_compilation_cache", lambda: None)


def test_a_study_and_its_kept_steps_in_one_command(study, caplog):
    out, longer, task = study
    before = support.contents(out / "runs")
    found = results(out, "--task", task, "--shots", "0,1", "--step", "all")
    short, long = (run["id"] for run in api.plan(out.parent / "study.yaml"))
    assert [(r["model"], r["step"]) for r in found[::2]] == [(short, 30), (long, 30), (long, 60)]
    assert len({result["metrics"]["logprob"] for result in found}) == 6
    table = pd.read_csv(out / "tasks.csv", dtype={"model": str})
    assert set(zip(table.setting, table.shots, strict=True)) == {("zero-shot", 0), ("few-shot", 1)}
    assert list(table[table.metric == "acc"].value) == pytest.approx([result["metrics"]["acc"] for result in found])
    assert {"model", "params", "task", "stderr", "chance"} <= set(table)
    assert results(longer, "--task", task)[0]["metrics"] == found[4]["metrics"]
    run("eval", longer, "--task", task, "--shots", "9")
    assert "prompts lost shots" in caplog.text
    assert support.contents(out / "runs") == before


def test_a_runs_own_held_out_loss_is_met_by_its_perplexity(study, tmp_path):
    _, longer, _ = study
    support.write_jsonl(tmp_path / "test.jsonl", support.prose(12, seed=5))
    (found,) = results(longer, "--task", "perplexity", "--data", tmp_path)
    trained = support.run_folders(study[0])[1].result()["validation"]["held_out"]
    assert found["metrics"]["bits_per_byte"] == pytest.approx(trained["bits_per_byte"], rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--step", "45"], "no checkpoint at step 45; it has 30, 60"),
        (["--step", "last"], "a number or `all`"),
        (["--shots", "five"], "shots"),
        (["--stride", "4"], "a stride goes with"),
        (["--task", "sst"], "neither a file nor one of"),
        (["--dtype", "float16"], "dtype"),
    ],
)
def test_bad_options_are_refused(options, message, study):
    with pytest.raises(InputError, match=message):
        run("eval", study[1], "--task", study[2], *options)


def test_a_diverged_or_damaged_run_gives_no_score(study, tmp_path):
    copy = shutil.copytree(study[1], tmp_path / "run")
    record = max(copy.glob("checkpoints/*.json"))
    record.write_text(record.read_text().replace('"params.head": ', '"params.head": -'))
    with pytest.raises(InputError, match="does not open"):
        run("eval", copy, "--task", study[2])
    (copy / "result.json").write_text('{"version": 1, "status": "diverged"}')
    with pytest.raises(InputError, match="diverged"):
        run("generate", copy, "--prompt", "a")


def test_generate_streams_compares_and_survives_export(study, tmp_path):
    longer, options = study[1], ["--prompt", "ab", "--max-tokens", 6]
    before = support.contents(longer)
    compared = json.loads(run("generate", longer, *options, "--compare", "--beams", 2, "--json"))["generations"]
    assert [row["strategy"] for row in compared] == ["greedy", "beam search", "sampling", "top-k", "top-p"]
    assert run("generate", longer, *options) == compared[0]["text"] + "\n"
    assert run("generate", longer, *options, "--top-p", 0.9) == compared[4]["text"] + "\n"
    assert "Qwen3ForCausalLM" in run("export", longer, "--out", tmp_path / "hub")
    assert run("generate", tmp_path / "hub", *options, "--beams", 2) == compared[1]["text"] + "\n"
    assert support.contents(longer) == before


def test_two_processes_count_each_of_13_items_once(study, tmp_path):
    _, longer, task = study
    code = """
import json, sys
from scaling.hub.loading import load
from scaling.study.eval_command import evaluate
model = load(sys.argv[1])
(result,) = evaluate(model, sys.argv[2], out=sys.argv[3])
print(json.dumps([result.items, result.metrics, model.mesh.size, model.generate("ab", max_tokens=3)[0].text]))
"""
    job = {"SCALING_COORDINATOR": f"127.0.0.1:{support.free_port()}", "SCALING_PROCESSES": "2"}
    processes = [start_script(code, longer, task, tmp_path, env=job | {"SCALING_PROCESS_ID": rank}) for rank in "01"]
    try:
        found = [json.loads(support.finish(process)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    text = run("generate", longer, "--prompt", "ab", "--max-tokens", 3)[:-1]
    assert found == [[13, pytest.approx(results(longer, "--task", task)[0]["metrics"], abs=1e-5), 2, text]] * 2


def test_export_and_evaluate_in_a_bucket(study, tmp_path):
    pytest.importorskip("gcsfs")
    _, longer, task = study
    code = """
import json, sys
from scaling.hub.export import export_model
from scaling.study.eval_command import evaluate
export_model(sys.argv[1], "gs://bucket/my model")
print(json.dumps(evaluate("gs://bucket/my model", sys.argv[2], out="gs://bucket/scores")[0].metrics))
"""
    with bucket.serve() as server:
        process = start_script(code, longer, task, env=server.environment | {"XDG_CACHE_HOME": str(tmp_path)})
        assert json.loads(support.finish(process)[0]) == pytest.approx(results(longer, "--task", task)[0]["metrics"])
        assert "scores/tasks.csv" in server.objects
