"""Each kind of study gets an answer and figures that suit it."""

import json

import numpy as np
import pandas as pd
import pytest

from scaling import plugins
from scaling.report import write_report
from scaling.report.plot import Plot
from tests.laws import made_up
from tests.laws.sweeps import ablation, grid, tiny_loss
from tests.report.pages import Page
from tests.report.test_scores import scores


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Gives the answer, fits.json and each figure's numbers. The pictures, which take the time, are not rendered."""
    figures = {}

    def keep(plot):
        figures[plot.name] = plot.numbers
        return {"svg": b""}

    def write(runs, **rest):
        if len(runs):
            usual = {"run": [f"r{i}" for i in range(len(runs))], "status": "done", "budget": np.nan}
            usual |= {"flops": 6 * runs["params"] * runs["tokens"], "loss": tiny_loss(runs["params"], runs["tokens"])}
            runs = runs.assign(**{name: value for name, value in usual.items() if name not in runs})
        answer = write_report(str(tmp_path), title="t", runs=runs, curves={}, provenance={}, **rest)
        return answer, json.loads((tmp_path / "fits.json").read_text()), figures

    monkeypatch.setattr(Plot, "render", keep)
    return write


@pytest.mark.parametrize(
    ("runs", "law", "against"),
    [
        (grid(params=[1e4, 1e5, 1e6], tokens=[1e7]), "kaplan-n", {"Parameters"}),
        (grid(params=[1e5], tokens=[1e6, 3e6, 1e7]), "kaplan-d", {"Tokens"}),
        (grid(params=1e4 * 3.0 ** np.arange(5)).eval("tokens = 20 * params"), "compute", {"Parameters", "Tokens"}),
        (grid(params=[1e4, 1e5, 1e6], tokens=[1e6, 3e6, 1e7]), "chinchilla", {"Parameters", "Tokens"}),
    ],
)
def test_the_law_suits_the_plan(report, runs, law, against):
    answer, fits, figures = report(runs)
    assert fits["law"]["law"] == law and answer.startswith(f"Law {law}:")
    assert set(figures["perplexity"]["x_is"]) == against | {"Training FLOPs"}
    perplexities = figures["perplexity"].query("x_is == 'Training FLOPs'")["y"]
    assert sorted(perplexities) == pytest.approx(sorted(np.exp(tiny_loss(runs["params"], runs["tokens"]))))


def test_seeds_alone(report):
    answer, fits, _ = report(grid(params=[1e4], tokens=[1e6], seed=[0, 1, 2]).assign(loss=[2.97, 3.0, 3.03]))
    assert fits["seed_noise"] == pytest.approx(0.01) and "1.00%, about a mean of 3.0000" in answer


def test_repeated_tokens(report):
    runs = grid(params=[1e5], unique_tokens=[1e6, 1e9], tokens=[2e6, 8e6, 32e6])
    runs["unique_tokens"] = runs[["unique_tokens", "tokens"]].min(axis=1)
    answer, fits, figures = report(runs.assign(loss=[3.1, 2.75, 2.9, 3.0, 2.5, 2.1]))
    assert "1M unique tokens reach 2.7500 in 8 epochs, +10.0% against as many fresh tokens; more epochs do" in answer
    assert figures["repeats"].query("series == 'Fresh'")["y"].tolist() == [3.0, 2.5, 2.1] and fits["law"]["runs"] == 3


def test_an_ablation_opens_the_page_and_its_baseline_gets_the_law(report, tmp_path):
    answer, fits, figures = report(ablation(2, seeds=2, scales=5, noise=1e-4))
    assert answer.startswith("new is better than old.") and fits["law"]["runs"] == 10
    assert fits["ablation"]["effects"][0]["multiplier"]["value"] == pytest.approx(2, rel=0.02)
    assert figures["multipliers"].query("y_is == 'Compute multiplier'")["y"].between(1.95, 2.05).all()
    texts = Page(tmp_path / "report.html").texts
    assert texts.index("new is better than old.") < texts.index("The law: compute")


def test_an_axis_of_tokenizers_is_shown_in_bits_per_byte(report, tmp_path):
    runs = grid(tokenizer=[256, 512, 1024, 2048, 4096, 8192], params=[1e5], tokens=[1e6], seed=[0, 1])
    runs["data.tokenizer.vocab"], runs["variant"] = runs["tokenizer"], runs["tokenizer"].map("vocab={}".format)
    runs["loss"] = np.log(runs["tokenizer"])
    runs["bits_per_byte"] = 2 + 0.01 * np.log2(runs["tokenizer"] / 2048) ** 2 + 0.001 * runs["seed"]
    tasks = scores().replace({"model": {"tiny": "r0", "small": "r2", "large": "r4"}}).assign(loss=9.0)
    tokenizers = pd.DataFrame({"tokenizer": ["=a"], "vocab": [256], "source": ["books"], "bytes_per_token": [1.25]})
    _, fits, figures = report(runs, tasks=tasks, tokenizers=tokenizers, positions={"r0": [None, 3.0], "r2": [1, 1]})
    assert {effect["verdict"] for effect in fits["ablation"]["effects"]} == {"better"}
    assert figures["axes"].query("series == 'best'")[["x", "y_is"]].to_numpy().tolist() == [[2048, "Bits per byte"]]
    assert set(figures["scores"].query("x_is == 'Held-out bits per byte'")["x"].round(2)) == {2.09, 2.04, 2.01}
    assert figures["positions"][["series", "x", "y"]].to_numpy().tolist() == [["r0", 2, 3]]
    assert "1.25" in Page(tmp_path / "report.html").texts and "'=a" in (tmp_path / "tokenizers.csv").read_text()


def test_tuning_gets_its_rules_and_no_law(report):
    runs = grid(params=[1e4, 4e4], tokens=[1e6], learning_rate=[0.005, 0.01, 0.02, 0.04], batch_tokens=[512, 1024])
    runs["loss"] = (
        3 + 0.01 * np.log(runs["learning_rate"] * runs["params"] ** 0.5 / 2) ** 2 + runs["batch_tokens"] / 1e5
    )
    answer, fits, figures = report(runs, rules="rate = 2 N^-0.5")
    assert answer == fits["rules"] == "rate = 2 N^-0.5" and fits["law"] is None and set(figures) == {"tuning"}
    assert figures["tuning"].query("series == 'best'")["x"].tolist() == [0.02, 0.01, 512, 512]


def test_published_models_alone(report):
    answer, fits, figures = report(pd.DataFrame(), tasks=scores(), positions={"tiny": [4.0, 3.0]})
    assert answer.startswith("a, exact_match of large (100M)") and not fits["refusals"]
    assert set(figures) == {"scores", "gap", "shots", "companions", "positions"}


def test_a_law_that_the_study_names_is_fitted_to_all_its_variants(report, tmp_path):
    plugins.law(made_up.streams, name="streams-of-a-study")
    runs = made_up.table("streams").set_axis(["params", "model.mlp.streams", "loss"], axis=1)
    runs = runs.assign(tokens=1e9, variant=runs["model.mlp.streams"].map("streams={}".format), status="done")
    runs.loc[4, ["status", "loss"]] = ["diverged", np.nan]
    columns = {"num_params": "params", "parallel_size": "model.mlp.streams"}
    answer, fits, figures = report(runs, law=("streams-of-a-study", columns))
    assert fits["custom_law"]["coefficients"] == pytest.approx(made_up.CASES["streams"][3], rel=1e-4)
    assert (fits["custom_law"]["runs"], fits["custom_law"]["warnings"], fits["law"]["runs"]) == (20, [], 7)
    assert answer.startswith("Law streams-of-a-study") and {"custom_law", "predicted", "law"} <= set(figures)
    assert "The law: streams-of-a-study" in Page(tmp_path / "report.html").texts

    for law, reason in ((("absent", {}), "--plugin FILE"), (("streams-of-a-study", {}), "parallel_size")):
        answer, fits, _ = report(runs, law=law)
        assert fits["custom_law"] is None and reason in fits["refusals"]["custom_law"] and reason in answer
        assert fits["law"] and fits["ablation"]
