"""The limits that the manual states, at their stated values, and what it promises of files."""

import errno
import json
import os

import numpy as np
import pandas as pd
import pytest

import scaling
from scaling import api
from scaling.config import Source
from scaling.data import sources
from scaling.errors import InputError
from scaling.io import storage
from scaling.io.settings import parse_yaml
from scaling.io.tables import read_table
from scaling.laws import compare, fit
from tests.laws.sweeps import TRUE, ablation, sweep
from tests.support import write_study


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    storage.write_bytes(tmp_path / "old", b"old")
    monkeypatch.setattr(os, "fsync", full)
    for write, name in ((storage.write_bytes, "old"), (storage.write_bytes, "new"), (storage.create, "new")):
        with pytest.raises(OSError, match="No space"):
            write(tmp_path / name, b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old": b"old"}


def test_a_study_file_may_hold_1_mb(tmp_path):
    study = write_study(tmp_path)
    study.write_text(study.read_text().ljust(1_000_000, "#"))
    assert len(scaling.plan(study)) == 2
    study.write_text(study.read_text() + "#")
    with pytest.raises(InputError, match="too large"):
        scaling.plan(study)


def test_settings_may_nest_20_deep():
    assert parse_yaml("[" * 20 + "a" + "]" * 20, "study.yaml")
    with pytest.raises(InputError, match="nested"):
        parse_yaml("[" * 21 + "a" + "]" * 21, "study.yaml")


def test_a_run_may_take_a_billion_steps_of_a_billion_tokens(tmp_path):
    def plan(steps, batch):
        return scaling.plan(write_study(tmp_path, tokens=steps * batch, train={"batch_tokens": batch}))

    assert [(row["steps"], row["batch_tokens"]) for row in plan(10**9, 10**9)] == [(10**9, 10**9)]
    for steps, batch, message in ((10**9 + 1, 32, "steps"), (30, 10**9 + 32, "batch_tokens")):
        with pytest.raises(InputError, match=message):
            plan(steps, batch)


def test_a_budget_must_buy_25_steps(tmp_path):
    a_step = scaling.plan(write_study(tmp_path, tokens=256))[0]["flops"]
    assert scaling.plan(write_study(tmp_path, tokens=None, budgets=[24.6 * a_step]))[0]["steps"] == 25
    with pytest.raises(InputError, match="raise the budget"):
        scaling.plan(write_study(tmp_path, tokens=None, budgets=[24.4 * a_step]))


def test_each_part_of_a_run_changes_its_id(tmp_path):
    study = write_study(tmp_path, tokens=30 * 256)
    changes = {"train.optimizer": "adamw", "train.weight_decay": 0.5, "train.warmup": 0.3, "train.init_scale": 2}
    changes |= {"data.held_out_bytes": 999, "data.unique_tokens": 999, "data.tokenizer.sample_bytes": 999}
    ids = [scaling.plan(study, settings=one)[0]["id"] for one in ({}, *({key: changes[key]} for key in changes))]
    assert len(set(ids)) == len(ids)


def test_one_json_line_may_hold_64_million_characters(tmp_path):
    def lengths(characters):
        (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a" * (characters - 13)}) + "\n")
        (part,) = sources.open_source(Source(path="a.jsonl"), str(tmp_path))
        return [len(text) for text in part.read()]

    assert lengths(63_999_990) == [63_999_977]
    with pytest.raises(InputError, match="line 1: longer than"):
        lengths(64_000_010)


def test_a_table_may_hold_500_000_rows_and_256_mib(tmp_path):
    assert len(read_table(pd.DataFrame({"loss": np.ones(500_000)}), bool).cells) == 500_000
    (tmp_path / "large.csv").touch()
    os.truncate(tmp_path / "large.csv", 256 * 2**20 + 1)
    for table in (pd.DataFrame({"loss": np.ones(500_001)}), tmp_path / "large.csv"):
        with pytest.raises(InputError, match="too large"):
            read_table(table, bool)


def test_an_ablation_may_have_200_variants():
    one = ablation(scales=1, seeds=2).query("variant == 'old'")
    with pytest.raises(InputError, match="200 variants"):
        compare(pd.concat([one.assign(variant=f"v{number}") for number in range(201)]))


def test_runs_of_over_4_epochs_are_left_out_and_listed():
    runs = sweep().assign(epochs=4.0)
    runs.loc[7, ["epochs", "loss"]] = 4.1, 9.0
    fitted = fit(runs, "chinchilla", samples=20)
    assert fitted.coefficients == pytest.approx(TRUE, rel=1e-4)
    assert fitted.left_out["row"].tolist() == [8] and "4 epochs" in fitted.left_out["reason"].item()


@pytest.mark.parametrize("on", ["tpu-v5e-16", "gke-v6e-32", "slurm"])
def test_job_files_hold_no_credentials(tmp_path, monkeypatch, on):
    made_up = "made-up-secret"
    (tmp_path / f"{made_up}.json").write_text(made_up)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / f"{made_up}.json"))
    monkeypatch.setenv("HF_TOKEN", made_up)
    files = api.launch(write_study(tmp_path), tmp_path / "out", on=on, dry_run=True)
    assert files and made_up not in "".join(files)
