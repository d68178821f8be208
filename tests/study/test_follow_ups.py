"""Bracketing and forecasts, on runs whose losses come from a known law instead of from training."""

import json

import pytest

import scaling
from scaling import api
from scaling.runs import provenance
from scaling.spec.counts import count_parameters
from scaling.study import train_worker
from tests.support import write_study

STUDY = {"tokens": None, "sizes": None, "budgets": [1e10, 3e10, 1e11, 3e11], "sizes_per_budget": 4}
DATA = {"sources": "corpus.jsonl", "tokenizer": {"vocab": 300}, "max_epochs": 1e6}


def law(params, tokens):
    return 1.8 + 40 / params**0.35 + 60 / tokens**0.35


@pytest.fixture
def trained(monkeypatch):
    order, code = [], provenance.Fingerprint(code=provenance.TRAINING).record()

    def by_law(spec, store, run, *_):
        order.append(spec)
        run.describe({"spec": spec.model_dump(mode="json"), "tokens": store.digest, "code": code})
        scores = {"loss": law(count_parameters(spec.model).total, spec.tokens), "bits_per_byte": 1.0}
        result = {"status": "done", "validation": {"held_out": scores}, "seconds": 0}
        run.finish(result | {"hardware": "none", "precision": "float32", "software": {}})
        return result

    monkeypatch.setattr(train_worker, "pretrain", by_law)
    monkeypatch.setattr(train_worker, "compile_run", lambda *_: None)
    monkeypatch.setattr("scaling.study.results.write_report", lambda *_, **__: "")
    return order


@pytest.mark.parametrize("guess", [2, 40])
def test_a_minimum_at_the_edge_gets_bracketed_within_the_stated_budget(tmp_path, trained, guess):
    study = write_study(tmp_path, **STUDY, data=DATA, tokens_per_param=guess**2 / 8, bracket=4)
    plan, table = api.describe_plan(study), scaling.sweep(study, tmp_path / "out").runs
    added = table[table["added"].notna()]
    assert 0 < added["flops"].sum() <= 1.02 * plan["bracket_flops"]
    for _, curve in table.sort_values("params").groupby("budget"):
        assert 0 < curve["loss"].argmin() < len(curve) - 1
        # No size was added once the minimum was inside.
        assert curve["added"].isna().all() or curve["loss"].argmin() in (1, len(curve) - 2)
    assert scaling.sweep(study, tmp_path / "out").runs.equals(table) and len(trained) == len(table)
    assert "added" not in scaling.sweep(study, tmp_path / "out", settings={"bracket": 0}).runs


def test_a_forecast_is_stored_before_its_run_and_never_changes(tmp_path, trained, monkeypatch):
    study = write_study(tmp_path, **STUDY, data=DATA, tokens_per_param=5, confirm=3e12)
    api.prepare(study, tmp_path / "out")
    assert not (tmp_path / "out/forecasts").exists()
    table = scaling.sweep(study, tmp_path / "out").runs
    (record,), target = (tmp_path / "out/forecasts").iterdir(), table.iloc[-1]
    made = json.loads(record.read_text())
    assert (trained[-1].id, made["fit"]["runs"] + len(made["fit"]["left_out"])) == (target["run"], len(table) - 1)
    assert target["flops"] == pytest.approx(3e12, rel=0.01)
    assert target["forecast"] == made["loss"] == pytest.approx(law(target["params"], target["tokens"]), rel=1e-3)
    monkeypatch.setattr("scaling.laws.fit", None)
    assert scaling.sweep(study, tmp_path / "out").runs.equals(table)


def added_runs(folder, name, **changes):
    runs = scaling.sweep(write_study(folder, **STUDY | {"data": DATA, "bracket": 4} | changes), folder / name).runs
    return runs[runs["added"].notna()]


def test_no_added_size_repeats_data_without_consent(tmp_path, trained):
    too_large = {"budgets": [1e10], "tokens_per_param": 0.5}  # each smaller size reads more tokens
    *allowed, last = added_runs(tmp_path, "any", **too_large)["epochs"]
    limited = added_runs(tmp_path, "limited", **too_large, data=DATA | {"max_epochs": 0.99 * last})
    assert list(limited["epochs"]) == allowed


def test_no_added_size_takes_under_25_steps(tmp_path, trained):
    too_small = {"budgets": [3e11], "tokens_per_param": 200}  # each larger size takes fewer steps
    tokens = added_runs(tmp_path, "any", **too_small)["tokens"]
    steps = added_runs(tmp_path, "limited", **too_small, train={"batch_tokens": int(tokens.min()) // 24 // 32 * 32})[
        "steps"
    ]
    assert len(steps) == len(tokens) - 1 and steps.min() >= 25
