"""Runs the commands and programs on the pages in docs/jobs, with each study made small first."""

import argparse
import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import yaml

from scaling import api
from tests.laws.sweeps import sweep
from tests.support import ROOT, prose, run, run_folders, write_study

TINY = {"model": {"context": 16}, "data": {"sources": "texts", "tokenizer": {"vocab": 300}}}


def follow(page, folder, smaller=None):
    """Gives what the page's commands and programs printed."""
    printed, text = [], (ROOT / "docs/jobs" / page).read_text()
    text = re.sub(r"(hours[ =])88", r"\g<1>1e-8", text)  # the small study's law does not reach further
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language in ("yaml", "python") and block.startswith("# "):
            (folder / block.split()[1]).write_text(block)
        elif language == "python":
            command = [sys.executable, "-c", block]
            printed.append(subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout)
        for _, *words in map(shlex.split, block.splitlines() if language == "sh" else ()):
            if words[0] == "sweep" and smaller:
                study = folder / words[1]
                study.write_text(yaml.safe_dump(yaml.safe_load(study.read_text()) | smaller, sort_keys=False))
            printed.append(run(*words, cwd=folder)[0])
    return printed


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.delenv("XLA_FLAGS")
    (tmp_path / "texts").mkdir()
    for module in (argparse, inspect, subprocess):
        (tmp_path / f"texts/{module.__name__}.txt").write_text(inspect.getsource(module), "utf-8")
    (tmp_path / "texts/short.txt").write_text(inspect.getsource(shlex), "utf-8")


def test_sizing_a_run(tmp_path, texts):
    sizes = [{"width": width, "layers": 1} for width in (4, 8, 16)]
    smaller = TINY | {"budgets": None, "sizes": sizes, "tokens": ["8K", "24K", "72K"], "train": {"batch_tokens": 256}}
    _, plan, _, answer, program = follow("size-a-run.md", tmp_path, smaller)
    spent = float(re.search(r"30 runs, (\S+) FLOPs", plan)[1]) / (100 * 3600 * 989e12 * 0.4)
    assert spent == pytest.approx(0.09, abs=0.005)
    assert f"= {float(program.split()[2]):.4g} " in answer.partition("Best run for 1.42e10 FLOPs")[2]


def test_fitting_a_spreadsheet(tmp_path):
    table = sweep(noise=0.002)[["params", "tokens", "loss"]].set_axis(["Model Size", "Tokens", "Val loss"], axis=1)
    (tmp_path / "runs.csv").write_text("Our runs\n\n" + table.to_csv(sep=";", decimal=",", index=False))
    answer, _ = follow("fit-a-spreadsheet.md", tmp_path)
    assert "Best run for 1e22 FLOPs" in answer and list((tmp_path / "paper/figures").glob("*.pdf"))
    assert json.loads((tmp_path / "paper/fits.json").read_text())["law"]["runs"] == len(table)


def test_few_shot_or_fine_tune(tmp_path, texts):
    api.train(write_study(tmp_path, tokens=2560, model={"context": 64}), tmp_path / "trained")  # room for a shot
    shutil.copytree(run_folders(tmp_path / "trained")[0].path, tmp_path / "checkpoint")
    (tmp_path / "reviews").mkdir()
    for seed, name in enumerate(("reviews/train", "reviews/validation", "new")):
        words = prose(1, seed)[0].split()[:32]
        rows = pd.DataFrame({"text": words, "label": ["Positive" if "a" in word else "negative" for word in words]})
        rows.drop(columns="label" if name == "new" else []).to_csv(tmp_path / f"{name}.csv", index=False)
    follow("few-shot-or-fine-tune.md", tmp_path)
    scores = pd.read_csv(tmp_path / "compared/tasks.csv").query("metric == 'acc'")
    assert list(scores["setting"]) == ["zero-shot", "few-shot", "fine-tuned"]
    assert len(pd.read_csv(tmp_path / "labelled.csv")) == 32


def test_an_idea(tmp_path, texts):
    smaller = TINY | {"budgets": [3e8, 1e9], "sizes": [{"width": 8}], "seeds": 2, "train": {"batch_tokens": 256}}
    plan, jobs, answer, _ = follow("does-my-idea-scale.md", tmp_path, smaller)
    assert "18 runs" in plan and "tpu-v5litepod-16" in jobs and "own-value" in answer
    losses = pd.read_csv(tmp_path / "idea/results.csv").set_index(["variant", "budget", "seed"])["loss"]
    assert (losses["baseline"] != losses["own-value"]).all()
