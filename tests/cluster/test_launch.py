"""SkyPilot and Kubernetes are played by a script that keeps a list of jobs. The job files themselves are run."""

import base64
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from scaling import api, plugins
from scaling.cluster.launch import share_out
from scaling.errors import InputError
from tests.support import finish, free_port, own_plugins, run, run_folders, write_study

AWKWARD = """it's "$HOME" $(touch x) $$ `id` %j 三"""
PRETEND = f"""#!{sys.executable}
import json, pathlib, sys, yaml
words, state = sys.argv[1:], pathlib.Path(__file__).with_name("jobs.json")
jobs = json.loads(state.read_text())
if state.with_name("full").exists() and {{"launch", "create"}} & set(words):
    sys.exit("quota exceeded")
if "launch" in words:
    job = yaml.safe_load(pathlib.Path(words[-1]).read_text())
    jobs[job["name"]] = job
elif "create" in words:
    code, *sets = yaml.safe_load_all(sys.stdin)
    jobs |= {{job["metadata"]["name"]: job | {{"code": code}} for job in sets}}
elif "queue" in words:
    print("Connecting [ok]", json.dumps([{{"job_name": name, "job_id": name}} for name in jobs], indent=2), sep="\\n")
elif "get" in words:
    print(json.dumps({{"items": list(jobs.values())}}))
else:
    jobs = {{name: job for name, job in jobs.items() if name not in words}}
state.write_text(json.dumps(jobs))
"""
SECTIONS = {
    "skypilot": {"accelerators": "none", "nodes": 2},
    "jobset": {"image": "scaling", "accelerator": "none", "topology": "1x1", "chips_per_host": 1},
}


@pytest.fixture
def engine(tmp_path, monkeypatch):
    (programs := tmp_path / "bin").mkdir()
    (programs / "jobs.json").write_text("{}")
    for name, script in {
        "sky": PRETEND,
        "kubectl": PRETEND,
        "python": f'#!/bin/sh\nexec {sys.executable} "$@"',
    }.items():
        (programs / name).write_text(script)
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}:/usr/bin:/bin")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return programs / "jobs.json"


@pytest.fixture
def z_loss():
    with own_plugins():
        plugins.load("ideas/z_loss")
        yield


def profile(folder, kind, **changes):
    (folder / "profile.yaml").write_text(yaml.safe_dump({"chip": "cpu", "chips": 2, kind: SECTIONS[kind]} | changes))
    return folder / "profile.yaml"


def start_job(kind, job, folder, nodes=2):
    """Runs a job file's command as its engine would, with a process for each host."""
    folder.mkdir()
    environment, port = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "HOME": str(folder)}, free_port()
    for rank in range(nodes):
        if kind == "skypilot":
            (folder / "scaling-venv").mkdir(exist_ok=True)
            shutil.copytree(Path(shutil.which("sky")).parent, folder / "scaling-venv/bin", dirs_exist_ok=True)
            command, cwd = ["bash", "-c", job["run"].replace(':8476"', f':{port}"')], job["workdir"]
            own = {"SKYPILOT_NODE_RANK": rank, "SKYPILOT_NUM_NODES": nodes, "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.1"}
        else:
            (container,) = job["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"]
            (cwd := folder / str(rank)).joinpath("archive").mkdir(parents=True)
            (cwd / "archive/code.zip").write_bytes(base64.b64decode(job["code"]["binaryData"]["code.zip"]))
            # Kubernetes's own rule for arguments. The variables stand in for the TPU's discovery of its hosts.
            expanded = (
                re.sub(r"\$\$|\$\(\w+\)", lambda m: "$" if m[0] == "$$" else "?", word) for word in container["args"]
            )
            command = [*container["command"], *expanded]
            own = {"SCALING_COORDINATOR": f"127.0.0.1:{port}", "SCALING_PROCESSES": nodes, "SCALING_PROCESS_ID": rank}
        variables = environment | {name: str(value) for name, value in own.items()}
        yield subprocess.Popen(
            command, cwd=cwd, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )


@pytest.mark.parametrize("kind", SECTIONS)
def test_the_command_in_a_job_file_runs_the_study_to_its_report(tmp_path, engine, kind, z_loss):
    study = write_study(tmp_path, tokens=[512, 1024], train={"batch_tokens": 256, "loss_terms": "z_loss"})
    out, on = tmp_path / AWKWARD, profile(tmp_path, kind)
    (name,) = api.launch(study, out, on=on)  # both runs are short, and share a job
    job = json.loads(engine.read_text())[name]
    (tmp_path / "corpus.jsonl").rename(tmp_path / "away")  # a worker needs only the output folder
    if kind == "jobset":
        (alone,) = start_job(kind, job, tmp_path / "alone", nodes=1)
        assert "planned for 2 cpu devices, but JAX finds 1" in finish(alone, code=2)[1]
        assert not (out / "runs").exists()
    for process in list(start_job(kind, job, tmp_path / "job")):
        finish(process)
    assert [folder.result()["layout"]["mesh"] for folder in run_folders(out)] == [[2, 1, 1]] * 2
    assert (out / "report.html").exists()
    (tmp_path / "away").rename(tmp_path / "corpus.jsonl")
    engine.write_text("{}")
    assert api.launch(study, out, on=on) == []


@pytest.mark.parametrize("kind", SECTIONS)
def test_launching_again_submits_only_what_is_not_live(tmp_path, engine, kind):
    study, out = write_study(tmp_path, tokens=[2560, 5120, 7680]), tmp_path / "out"
    on = profile(tmp_path, kind, job_hours=1e-9, max_jobs=2)
    (engine.parent / "full").touch()
    with pytest.raises(InputError, match="was refused: quota exceeded"):
        api.launch(study, out, on=on)
    (engine.parent / "full").unlink()
    first, second = api.launch(study, out, on=on)
    assert api.launch(study, out, on=on) == []
    assert [row["state"] for row in api.status(out)] == ["queued"] * 3
    engine.write_text(json.dumps({second: json.loads(engine.read_text())[second]}))
    assert [row["state"] for row in api.status(out)] == ["queued", "queued", "failed"]
    assert first in api.status(out)[2]["log"]
    (third,) = api.launch(study, out, on=on)
    assert third in api.status(out)[2]["log"]
    assert api.cancel(out) == [second, third]
    assert (json.loads(engine.read_text()), [row["reason"] for row in api.status(out)]) == ({}, ["cancelled"] * 3)


def test_a_trunk_stays_in_one_job_which_then_scores_its_runs(tmp_path, engine):
    changes = {"branched": True, "tokens": [2560, 5120], "compare": {"tasks": "continuation", "limit": 8}}
    study, out = write_study(tmp_path, **changes, train={"batch_tokens": 256, "warmup": 0}), tmp_path / "out"
    on = profile(tmp_path, "jobset", job_hours=1e-9)
    (name,) = api.launch(study, out, on=on)
    assert [row["state"] for row in api.status(out)] == ["queued"] * 3
    for process in list(start_job("jobset", json.loads(engine.read_text())[name], tmp_path / "job")):
        finish(process)
    assert "zero-shot" in (out / "tasks.csv").read_text()
    assert api.launch(study, out, on=on) == []
    # Units whose runs have ended are jobs of their own.
    engine.write_text("{}")
    assert len(api.launch(study, out, on=on, settings={"compare.runs": "all"})) == 2


def test_jobs_can_prepare_the_corpus(tmp_path, engine):
    study, out = write_study(tmp_path), tmp_path / "out"
    names = api.launch(study, out, on=profile(tmp_path, "jobset"), prepare_jobs=2)
    assert not (out / "tokens").exists()
    for name in names:
        finish(*start_job("jobset", json.loads(engine.read_text())[name], tmp_path / name, nodes=1))
    api.prepare(study, tmp_path / "alone")
    assert (
        next(out.glob("tokens/*/store.json")).read_text()
        == next(tmp_path.glob("alone/tokens/*/store.json")).read_text()
    )


def test_a_silent_run_is_stalled(tmp_path):
    import time

    api.prepare(write_study(tmp_path), tmp_path / "out")
    for folder, age in zip(run_folders(tmp_path / "out"), (0, 3600), strict=True):
        folder.report_progress({"step": 15, "time": time.time() - age, "mfu": 0.4, "stopped": False})
    found = [(row["state"], row["progress"], row["mfu"]) for row in api.status(tmp_path / "out")]
    assert found == [("running", 0.5, 0.4), ("stalled", 0.25, 0.4)]


def test_a_missing_engine_and_a_folder_that_the_cloud_cannot_see(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for on, message in (("slurm", "`squeue` is not on the PATH"), ("tpu-v5e-16", "use a bucket")):
        with pytest.raises(InputError, match=message):
            api.launch("quickstart", tmp_path / "out", on=on)
    assert not (tmp_path / "out").exists()


@given(st.lists(st.floats(1e-3, 50), max_size=40), st.integers(0, 9))
def test_each_run_is_in_one_job_within_the_cap(hours, cap):
    jobs = share_out({(str(run),): time for run, time in enumerate(hours)}, cap, job_hours=2)
    assert len(jobs) <= cap and all(jobs)
    assert sorted(int(run) for job in jobs for run in job) == list(range(len(hours) if cap else 0))
    loads = [sum(hours[int(run)] for run in job) for job in jobs]
    assert not jobs or max(loads) - min(loads) <= max(hours) + 1e-9


@pytest.mark.parametrize("prepare_jobs", [None, 2])
@pytest.mark.parametrize("on", ["tpu-v5e-16", "tpu-v5e-256", "tpu-v5p-128", "gpu-h100-8"])
def test_skypilot_files_pass_its_schema(on, prepare_jobs):
    if not (folder := os.environ.get("SCALING_TEST_SKYPILOT")):
        pytest.skip("SCALING_TEST_SKYPILOT does not name a folder that holds SkyPilot's source")
    # Importing `sky` itself would call out, so only its schema and the constants that it names are loaded.
    modules = {
        name: mock.MagicMock(__version__="0.15.0")
        for name in ("sky", "sky.skylet", "sky.utils", "sky.setup_files", "sky.server")
    }
    with mock.patch.dict(sys.modules, modules):
        for name in ("skylet.constants", "utils.kubernetes_enums", "utils.schemas"):
            spec = importlib.util.spec_from_file_location(name, Path(folder, "sky", f"{name.replace('.', '/')}.py"))
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            setattr(modules[f"sky.{name.split('.')[0]}"], name.split(".")[1], module)
        schemas = module.get_task_schema(), module.get_resources_schema()
    # SkyPilot's addition to JSON Schema.
    keywords = {"case_insensitive_enum": lambda *_: ()}
    task, resources = map(jsonschema.validators.extend(jsonschema.Draft7Validator, keywords), schemas)
    for text in api.launch("quickstart", f"gs://bucket/{AWKWARD}", on=on, dry_run=True, prepare_jobs=prepare_jobs):
        job = yaml.safe_load(text)
        task.validate(job)
        resources.validate(job["resources"])
        assert not resources.is_valid(job["resources"] | {"use_spots": True})
        assert job["resources"]["job_recovery"]["recover_on_exit_codes"] == [42]


@pytest.mark.parametrize("prepare_jobs", [None, 2])
def test_jobset_files_pass_the_models_generated_from_its_schema(prepare_jobs):
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

    settings = {"profile.jobset.queue": "batch", "profile.jobset.service_account": "true", "profile.jobset.slices": 2}
    (text,) = api.launch(
        "quickstart", "gs://b/s", on="gke-v6e-32", dry_run=True, prepare_jobs=prepare_jobs, settings=settings
    )
    code, *jobs = yaml.safe_load_all(text)
    assert len(code["binaryData"]["code.zip"]) < 2**20
    for job in jobs:
        assert JobsetV1alpha2JobSet.from_dict(job).to_dict() == job  # an unknown field would be dropped
        (slices,) = job["spec"]["replicatedJobs"]
        assert slices["replicas"] * slices["template"]["spec"]["parallelism"] == (1 if prepare_jobs else 8)


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_a_dry_run_prints_a_script_that_passes_shellcheck_and_writes_nothing(tmp_path):
    script, _ = run("launch", "quickstart", "--on", "slurm", "--out", tmp_path / AWKWARD, "--dry-run")
    checked = subprocess.run(
        ["shellcheck", "--severity=warning", "-"], input=script.encode(), capture_output=True, check=False
    )
    assert checked.returncode == 0, checked.stdout
    assert list(tmp_path.iterdir()) == []


def test_the_plan_lays_out_a_large_run_or_says_what_would_fit(tmp_path):
    (study := tmp_path / "study.yaml").write_text("sizes: [gpt3-small, gpt3-175b]\ntokens: 300B\n")
    small, large = api.plan(study, on="tpu-v5p-128", settings={"profile.mfu": 0.5})
    assert small["mesh"] == {"data": 64, "fsdp": 1, "tensor": 1}
    assert large["mesh"]["data"] == 1
    assert large["state_bytes"] == pytest.approx(12 * large["params"] / 64, rel=0.02)
    assert large["chip_hours"] == pytest.approx(large["flops"] / 459e12 / 0.5 / 3600)
    with pytest.raises(InputError, match=r"does not fit 16 × v5e.* It would fit \d+ of these chips"):
        api.plan(study, on="tpu-v5e-16")


def test_skypilot_installs_the_packages_that_a_plug_in_needs():
    settings = {"profile.skypilot.packages": "einops==0.8.2"}
    text = api.launch("quickstart", "gs://bucket/out", on="tpu-v5e-16", dry_run=True, settings=settings)[0]
    assert yaml.safe_load(text)["setup"].split()[-1] == "einops==0.8.2"
