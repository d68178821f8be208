import shutil

import pytest
import yaml

import scaling
from scaling import api
from scaling.runs import provenance
from scaling.train import loop
from tests.support import outcome, prose, run_folders, write_jsonl, write_study

LENGTHS = [n * 256 for n in (10, 20, 40, 80, 160)]


@pytest.fixture
def steps(monkeypatch):
    """One entry for each step that is really taken."""
    taken, pack = [], loop.pack_hyperparameters
    monkeypatch.setattr(loop, "pack_hyperparameters", lambda *arguments: taken.append(1) or pack(*arguments))
    return taken


def test_a_branch_equals_the_run_trained_alone_and_five_cost_under_two_thirds(tmp_path, steps, monkeypatch):
    study = write_study(tmp_path, tokens=LENGTHS, branched=True, train={"batch_tokens": 256, "warmup": 0.001})
    api.train(study, tmp_path / "out", settings={"tokens": LENGTHS[:3]})
    api.train(study, tmp_path / "out")  # an extension goes on from the trunk
    assert len(steps) * 256 == sum(row["trained_tokens"] for row in scaling.plan(study)) <= 0.65 * sum(LENGTHS)

    api.train(study, tmp_path / "alone", settings={"tokens": LENGTHS[3]})
    assert outcome(tmp_path / "alone") == outcome(tmp_path / "out")[3:4]

    # A trunk that older code made is no start for a new run, even if the user keeps its runs.
    shutil.rmtree(run_folders(tmp_path / "out")[1].path)
    monkeypatch.setattr(provenance, "package_digests", lambda patterns: {patterns: "edited"})
    steps.clear()
    api.train(study, tmp_path / "out", stale="keep")
    assert len(steps) == 20


def test_tokenizers_are_compared_in_bits_a_byte(tmp_path):
    write_jsonl(tmp_path / "other.jsonl", ["三国演义，" * 9 + text for text in prose(30, seed=3)])
    study = write_study(tmp_path, tokens=2560, axes={"data.tokenizer.vocab": [300, 340]})
    results = scaling.sweep(study, tmp_path / "out", settings={"data.sources": ["corpus.jsonl", "other.jsonl"]})
    assert results.runs["tokenizer"].nunique() == 2 and "bits" in results.summary
    page = (tmp_path / "out/report.html").read_text()
    assert "other.jsonl" in page and all(name in page for name in results.runs["tokenizer"])
    assert len({folder.result()["validation"]["held_out"]["bytes"] for folder in run_folders(tmp_path / "out")}) == 1


def test_a_tuning_study_writes_rules_from_real_runs(tmp_path):
    study = write_study(tmp_path, tokens=30 * 256, tune={"init_scale": [1e-6, 1e-3, 1]})
    results = scaling.sweep(study, tmp_path / "out")
    best = results.runs.set_index("train.init_scale")["loss"].idxmin()
    assert results.runs["loss"].nunique() == 3 and "init_scale" in results.summary
    assert 0.01 < yaml.safe_load((tmp_path / "out/rules.yaml").read_text())["init_scale"]["value"] / best < 100
    (row,) = scaling.plan(study, settings={"tune": None, "train.rules": "out"})
    assert row["tokens"] == 30 * 256
