"""Axes, variants, seeds, repeats, rules and the shipped studies, as far as planning goes."""

import math

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import scaling
from scaling import api
from scaling.errors import InputError
from scaling.study.definition import load_study
from scaling.study.hyperparameters import fit_rules
from scaling.study.plan import plan_runs
from tests.support import write_study


def specs(study, **settings):
    return [run.spec for run in plan_runs(*load_study(study, settings=settings))]


def test_each_combination_is_the_study_with_those_settings(tmp_path):
    variants = {"baseline": None, "plain": {"model": {"mlp": "gelu"}}}
    study = write_study(tmp_path, variants=variants, axes={"data.tokenizer.vocab": [300, "0.4K"]}, seeds=2)
    (alone := tmp_path / "alone").mkdir()
    expected = {
        (row["id"], f"{name}, data.tokenizer.vocab={vocab}", vocab, seed)
        for name, mlp in (("baseline", "swiglu"), ("plain", "gelu"))
        for vocab in (300, 400)
        for seed in (0, 1)
        for row in scaling.plan(
            write_study(alone), settings={"model.mlp": mlp, "data.tokenizer.vocab": vocab, "train.seed": seed}
        )
    }
    rows = scaling.plan(study)
    assert {(row["id"], row["variant"], row["data.tokenizer.vocab"], row["seed"]) for row in rows} == expected
    assert len(rows) == 16 and rows[0]["variant"] == "baseline, data.tokenizer.vocab=300"


def test_depth_against_width_keeps_the_size(tmp_path):
    rows = scaling.plan(write_study(tmp_path, sizes="200M", tokens="1M", axes={"model.layers": [2, 6, 18]}))
    assert [row["layers"] for row in rows] == [2, 6, 18]
    assert all(row["params"] == pytest.approx(200e6, rel=0.15) for row in rows)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"axes": {"model.contxt": [16, 32]}}, "did you mean 'context'"),
        ({"axes": {"model.context": 16}}, "needs a list of different values"),
        ({"axes": {"model.context": [16, "16"]}}, "needs a list of different values"),
        ({"axes": {"execution.remat": ["none", "full"]}}, "cannot vary"),
        ({"axes": {"model.layers": [2, 3]}}, "very same runs"),  # the size gives the layers
        ({"axes": {"data.sources": ["a.txt", "b.txt"]}}, "scored on different text"),
        ({"axes": {"train.rate": [1, 2]}, "variants": {"a": {"train.rate": 3}}}, "both an axis and"),
        ({"axes": {"train.rate": list(range(1, 100)), "train.clip": list(range(1, 100))}}, "past the limit"),
        ({"seeds": 2, "train": {"seed": 1}}, "either `seeds` or"),
        ({"seeds": "many"}, "seeds"),
        ({"branched": True, "train": {"schedule": "cosine"}}, "`branched` goes with"),
        ({"bracket": 1}, "goes with `budgets`"),
        ({"tune": {"rate_scale": [1, 2]}}, "at least 3"),
        ({"tune": {"batch_scale": [1, 2, 4]}}, "leave train.batch_tokens out"),
        ({"train": {"rules": "nowhere"}}, "nowhere"),
        ({"compare": {"tasks": "continuation", "shots": 8}}, "no room for 8 shots"),
        ({"compare": {"tasks": ["sst2", "SST2"]}}, "each task and each model once"),
        ({"compare": {"tasks": "sst2", "finetune": "perhaps"}}, "compare.finetune"),
    ],
)
def test_what_cannot_be_meant_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        scaling.plan(write_study(tmp_path, **changes))


@pytest.mark.parametrize("preset", ["modern", "gpt2"])
def test_five_lengths_an_octave_apart_share_one_trunk(tmp_path, preset):
    lengths = [f"{2**n}B" for n in range(5)]
    study = write_study(tmp_path, sizes="100M", tokens=lengths, train={}, model={"preset": preset}, branched=True)
    plan = api.describe_plan(study)
    assert len({row["trunk"] for row in plan["runs"]}) == 1
    assert plan["trained_flops"] / plan["flops"] == pytest.approx((0.8 * 16 + 0.2 * 31) / 31, abs=1e-3)


@given(st.lists(st.integers(1, 3000), min_size=2, max_size=4, unique=True), st.floats(0.05, 0.9), st.floats(0, 0.1))
def test_runs_on_one_trunk_have_the_same_rates_until_the_shorter_forks(lengths, cooldown, warmup):
    settings = {"budgets": None, "tokens": [n * 1024 for n in lengths], "sizes": "50K", "branched": True}
    settings |= {"train.cooldown": cooldown, "train.warmup": warmup, "compare": None}
    short, *others = specs("quickstart", **settings)
    for spec in (spec for spec in others if spec.trunk == short.trunk):
        assert (spec.optimizer, spec.batch) == (short.optimizer, short.batch)
        assert all(spec.schedule.factor(step) == short.schedule.factor(step) for step in range(short.fork_step))


def grid(best_rate, noise=0.0, scales=(0.125, 0.25, 0.5, 1, 2, 4, 8)):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {"params": n, "tokens": d, "length": d, "status": "done", "train.rate_scale": scale}
        | {"loss": 3 + 0.02 * math.log(scale / best_rate(n, d)) ** 2 + noise * random.normal()}
        for n in (1e5, 1e6, 1e7)
        for d in (1e7, 1e8, 1e9)
        for scale in scales
    )


def test_a_tuning_study_recovers_a_known_rule_which_plugs_into_the_next(tmp_path):
    def known(params, tokens):
        return 1.5 * (params / 1e6) ** -0.2 * (tokens / 1e8) ** 0.1

    (tmp_path / "rules.yaml").write_text(fit_rules(grid(known), ["rate_scale"])[1])
    study = write_study(tmp_path, sizes="300M", tokens="10B")
    (plain,), (ruled,) = specs(study), specs(study, **{"train.rules": "."})
    params = scaling.plan(study)[0]["params"]
    assert ruled.optimizer.head_rate / plain.optimizer.head_rate == pytest.approx(known(params, 1e10), rel=0.01)
    assert specs(study, **{"train.rules": "rules.yaml", "train.rate_scale": 1}) == [plain]


def test_noise_and_edges_give_no_exponent():
    flat = yaml.safe_load(fit_rules(grid(lambda *_: 2, noise=0.002), ["rate_scale"])[1])["rate_scale"]
    assert flat.keys() == {"value", "params", "tokens"} and flat["value"] == pytest.approx(2, rel=0.1)
    text, content = fit_rules(grid(lambda params, _: (params / 1e6) ** 0.5, scales=(0.5, 1, 2)), ["rate_scale"])
    assert "widen tune.rate_scale" in text and "exponent" not in content


@pytest.mark.parametrize(
    ("name", "runs", "largest", "repeats"),
    [("kaplan", 9, 1.558e9, 0), ("chinchilla", 54, 11.4e9, 1), ("gpt3", 8, 174.6e9, 8)],
)
def test_the_papers_studies_plan_for_a_pod(name, runs, largest, repeats):
    rows = scaling.plan(name, on="tpu-v5p-128")
    assert (len(rows), sum(row["repeats_data"] for row in rows)) == (runs, repeats)
    assert max(row["params"] for row in rows) == pytest.approx(largest, rel=0.01)
    assert all(row["epochs"] <= row["max_epochs"] and row["chip_hours"] > 0 for row in rows)
