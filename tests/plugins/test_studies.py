"""The shipped ideas in whole studies: on a mesh, across a kill, through the commands, and after an edit."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import scaling
from scaling import InputError, api, plugins
from tests.support import (
    ROOT,
    Gate,
    contents,
    finish,
    outcome,
    own_plugins,
    run,
    run_folders,
    start,
    wait_until,
    write_study,
)

IDEAS = ROOT / "experiments/ideas"
FLAGS = [f"--plugin={IDEAS / name}.py" for name in ("mixed_heads", "schedule_free", "z_loss")]


def write_task(folder):
    rows = "text,label\n" + "".join(f"{word} {number},{number % 2}\n" for number, word in enumerate(["no", "yes"] * 12))
    for split in ("train", "validation"):
        (folder / f"{split}.csv").write_text(rows)
    (folder / "task.yaml").write_text('data: .\nprompt: "{{text}}"\nchoices: [a, b]\nlabel: "{{label}}"\n')
    return folder / "task.yaml"


def test_three_ideas_on_a_mesh_across_a_kill_and_through_the_commands(tmp_path, ideas):
    train = {"batch_tokens": 256, "precision": "float32", "optimizer": "schedule_free", "loss_terms": "z_loss"}
    execution = {"mesh": {"data": 2, "fsdp": 2, "tensor": 2}, "save_every": 5}
    model = {"context": 32, "attention": "mixed_heads"}
    study, out = write_study(tmp_path, tokens=30 * 256, model=model, train=train, execution=execution), tmp_path / "out"
    with Gate() as gate:
        process = start("train", study, "--out", out, *FLAGS, env=gate.env | {"JAX_NUM_CPU_DEVICES": "8"})
        wait_until(gate.is_reached, process)
        process.kill()
        finish(process, None)
    api.train(study, out)
    api.train(study, tmp_path / "unbroken")
    (folder,) = run_folders(out)
    assert folder.claims() == 2 and outcome(out) == outcome(tmp_path / "unbroken")
    assert {"z_loss/term", "z_loss/log_z"} < folder.metrics()[-1].keys()

    # The folder says what it needs, and runs none of it. Its tables need nothing.
    assert "needs the plug-in mixed_heads.py" in run("generate", folder.path, "--prompt=a", code=2)[1]
    assert json.loads(run("report", out, "--json")[0])["runs"][0]["params"] == scaling.plan(study)[0]["params"]
    kept = f"--plugin={folder.file('plugins', 'mixed_heads.py')}"
    (generation,) = json.loads(run("generate", folder.path, "--prompt=a", "--json", kept)[0])["generations"]
    assert generation["tokens"] == scaling.load(folder.path, mesh=execution["mesh"]).generate("a")[0].tokens
    task = write_task(tmp_path)
    assert scaling.evaluate_model(out, task)[0].items == 24
    tuned = scaling.finetune(
        folder.path, task, tmp_path / "tuned", settings={"epochs": 40, "rate": 0.01}, execution=execution
    )
    assert tuned.metrics["acc"] == 1
    with pytest.raises(InputError, match="lacks attention"):
        scaling.export_model(folder.path, tmp_path / "exported")


def test_a_part_with_no_cached_form_is_scored_and_fine_tuned(tmp_path, ideas, one_device):
    compare = {"tasks": str(write_task(tmp_path)), "finetune": {"epochs": 30, "optimizer": "adafactor", "rate": 0.03}}
    study = write_study(tmp_path, tokens=2560, model={"context": 32, "attention": "running_mean"}, compare=compare)
    scores = scaling.sweep(study, tmp_path / "out").tasks.query("metric == 'acc'").set_index("setting")["value"]
    assert scores["fine-tuned"] == 1 > scores["zero-shot"]


IDEA = """
from scaling import plugins
from scaling.model import swiglu
from helper_of_idea import factor

@plugins.mlp(cached=True)
def scaled(block, x):
    return swiglu(block, x) * factor()
"""


@pytest.fixture
def edit(tmp_path, one_device):
    """Writes the plug-in anew, and trains with it."""

    def edit(idea=IDEA, factor="2", **options):
        (tmp_path / "idea.py").write_text(idea)
        (tmp_path / "helper_of_idea.py").write_text(f"import os\ndef factor(): return {factor}\n")
        sys.modules.pop("helper_of_idea", None)
        plugins.load(tmp_path / "idea.py")
        api.train(study, tmp_path / "out", **options)

    compare = {"tasks": str(write_task(tmp_path))}
    study = write_study(
        tmp_path, tokens=2560, variants={"plain": None, "idea": {"model.mlp": "scaled"}}, compare=compare
    )
    with own_plugins(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        yield edit


def test_only_a_change_of_behaviour_makes_a_plug_ins_runs_stale(tmp_path, edit):
    edit()
    before, model = (
        contents(tmp_path / "out/runs") | contents(tmp_path / "out/scores"),
        run_folders(tmp_path / "out")[1].path,
    )
    with_setting = IDEA.replace("x):", "x, *, gain: float = 1.0, shift: bool = False):")
    for neutral in (
        IDEA + "# a comment\n",
        with_setting.replace("* factor()", "* factor() * gain").replace(
            "    return", "    if shift: x = x + 1\n    return"
        ),
    ):
        edit(neutral)
        assert scaling.load(model).generate("a", max_tokens=1)
    assert "several versions" not in api.report(tmp_path / "out").summary
    for changes, name in (({"idea": IDEA.replace("x) *", "x) /")}, "idea.py"), ({"factor": "3"}, "helper_of_idea.py")):
        with pytest.raises(InputError, match=f"^1 of the runs .* a change to the plug-in {name}"):
            edit(**changes)
        with pytest.raises(InputError, match="another version of the plug-in"):
            scaling.load(model)
    assert contents(tmp_path / "out/runs") | contents(tmp_path / "out/scores") == before

    edit(factor="3", stale="keep")
    edit(IDEA + "# a comment\n", factor="3")  # the choice is remembered
    assert "kept with `--stale keep`" in api.report(tmp_path / "out").summary
    assert "helper_of_idea.py" in (tmp_path / "out/report.html").read_text()
    with pytest.raises(InputError, match="predate"):
        edit(factor="4")
    edit(factor="3", stale="redo")
    assert "kept" not in api.report(tmp_path / "out").summary


def test_a_plug_in_that_reads_its_environment_is_stale_when_that_changes(edit, monkeypatch):
    edit(factor='float(os.environ.get("IDEA_FACTOR", 2))')
    monkeypatch.setenv("IDEA_FACTOR", "3")
    with pytest.raises(InputError, match="a change to what the plug-in"):
        edit(factor='float(os.environ.get("IDEA_FACTOR", 2))')


def test_the_examples_are_short():
    assert all(len(path.read_text().splitlines()) <= 40 for path in IDEAS.glob("*.py"))
    assert {path.stem for path in IDEAS.glob("*.py")} == {path.stem for path in IDEAS.glob("*.yaml")}


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    """Runs a command of the installed package, outside the checkout."""
    tmp_path = tmp_path_factory.mktemp("wheel")
    source = tmp_path / "source"
    for name in ("scaling", "experiments", "launch"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", source]
    subprocess.run(install, check=True, capture_output=True)
    shutil.rmtree(source)
    return lambda folder, *words: run(*words, cwd=folder, env={"PYTHONPATH": str(tmp_path / "site")})[0]


def test_a_wheel_has_the_examples(tmp_path, from_wheel):
    assert "8 runs" in from_wheel(tmp_path, "plan", "ideas/parallel", "--plugin=ideas/parallel")


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in IDEAS.glob("*.py")))
def test_an_example_runs_from_a_wheel(tmp_path, from_wheel, name):
    answer = from_wheel(tmp_path, "sweep", f"ideas/{name}", f"--plugin=ideas/{name}", "--out=out")
    assert set(pd.read_csv(tmp_path / "out/results.csv")["status"]) == {"done"}
    assert ("Law parallel" if name == "parallel" else "multiplier") in answer
