"""Each law finds the constants that a table was made from."""

import numpy as np
import pandas as pd
import pytest

from scaling.laws import fit
from tests.laws.sweeps import grid, sweep, true_best_params, true_loss, tuning_grid

A_TRUE = 0.37 / (0.35 + 0.37)


@pytest.mark.parametrize(
    ("law", "truth"),
    [
        ("tied", {"E": 1.8, "A": 480, "B": 1500, "alpha": 0.35, "beta": 0.35}),
        ("coupled", {"E": 1.8, "A": 3e4, "B": 3e5, "alpha": 0.6, "beta": 0.62, "kappa": 0.5}),
    ],
)
def test_laws_of_size_and_tokens(law, truth):
    assert fit(sweep(**truth), law).coefficients == pytest.approx(truth, rel=1e-4)


@pytest.mark.parametrize(
    ("law", "column", "scale", "exponent"),
    [("kaplan-n", "N", 8.8e13, 0.076), ("kaplan-d", "D", 5.4e13, 0.095), ("kaplan-c", "C (PF-days)", 3.1e8, 0.05)],
)
def test_kaplans_laws_of_one_variable(law, column, scale, exponent):
    sizes = scale * np.geomspace(1e-9, 1e-5, 7)
    table = pd.DataFrame({column: sizes, "loss": (scale / sizes) ** exponent})
    table.loc[7] = [sizes[-1] * 2, table["loss"][2]]  # held back by something else
    fitted, unit = fit(table, law), 8.64e19 if "PF" in column else 1
    assert list(fitted.coefficients.values()) == pytest.approx([scale * unit, exponent], rel=1e-4)
    assert fitted.left_out["row"].tolist() == [8]


def test_kaplans_joint_law():
    table = grid(N=np.geomspace(1e5, 1e9, 5), D=np.geomspace(2e7, 2e10, 5))
    table["loss"] = ((6.4e13 / table["N"]) ** (0.076 / 0.103) + 1.8e13 / table["D"]) ** 0.103
    truth = {"N_c": 6.4e13, "D_c": 1.8e13, "alpha_N": 0.076, "alpha_D": 0.103}
    assert fit(table, "kaplan").coefficients == pytest.approx(truth, rel=1e-3)


def test_a_ladder_at_one_ratio_is_forecast_by_compute():
    sizes = np.geomspace(1e7, 1e9, 7)
    table = pd.DataFrame({"N": sizes, "D": 20 * sizes, "loss": true_loss(sizes, 20 * sizes, beta=0.35)})
    forecast = fit(table, "compute", samples=20).predict(pd.DataFrame({"N": [1e10], "D": [2e11]}))
    assert forecast["loss"][0] == pytest.approx(true_loss(1e10, 2e11, beta=0.35), rel=1e-5)


@pytest.mark.parametrize("law", ["isoflop", "isoflop-akima"])
def test_isoflop_minima(law):
    fitted = fit(sweep(sizes=9), law)
    assert fitted.coefficients["a"] == pytest.approx(A_TRUE, abs=0.01)
    assert fitted.coefficients["a"] + fitted.coefficients["b"] == pytest.approx(1, abs=1e-4)
    best = fitted.predict(pd.DataFrame({"C": [1e20]})).iloc[0]
    assert best["params"] == pytest.approx(true_best_params(1e20), rel=0.06)
    assert best["low"] < true_best_params(1e20) < best["high"]


def test_far_undertrained_runs_do_not_pull_a_minimum():
    runs = sweep(sizes=9)
    far = runs.iloc[8::9] * [30, 1 / 30, 1] * np.array([[1, 1, factor] for factor in (3, 2.5, 2, 1.6, 1.3)])
    assert fit(pd.concat([runs, far]), "isoflop").coefficients == pytest.approx(fit(runs, "isoflop").coefficients)


def test_envelope_of_curves():
    table = grid(params=np.geomspace(1e7, 3e9, 9), tokens=np.geomspace(1e7, 1e12, 60))
    fitted = fit(table.assign(loss=true_loss(table["params"], table["tokens"])), "envelope")
    assert fitted.coefficients["a"] == pytest.approx(A_TRUE, abs=0.005)
    assert fitted.points["params"].tolist() == pytest.approx(true_best_params(fitted.points["flops"]), rel=0.03)


def test_repeated_data():
    table = grid(params=[2e7, 1e8, 5e8, 2e9], unique_tokens=[3e8, 2e9, 1e10], epochs=[1, 3, 10, 40])
    useful = np.minimum(table["params"], table["unique_tokens"] * (520 / 1500) ** (1 / 0.35))
    params = useful + useful * 5 * (1 - np.exp(-(table["params"] / useful - 1) / 5))
    tokens = table["unique_tokens"] * (1 + 15 * (1 - np.exp(-(table["epochs"] - 1) / 15)))
    table["loss"] = true_loss(params, tokens, 1.9, 520, 1500, 0.35, 0.35)
    table["tokens"] = table["unique_tokens"] * table["epochs"]
    table.loc[48] = [2e9, 3e8, 400, 6.0, 1.2e11]  # it has overfitted
    fitted = fit(table.drop(columns="unique_tokens"), "repeated", samples=20)
    truth = {"E": 1.9, "A": 520, "B": 1500, "alpha": 0.35, "beta": 0.35, "R_D": 15, "R_N": 5}
    assert fitted.coefficients == pytest.approx(truth, rel=1e-3)
    assert fitted.left_out["row"].tolist() == [49]
    assert fitted.for_budget(1e21, unique_tokens=2e9).loss > fitted.for_budget(1e21).loss * 1.02
    assert len(fit(table, "tied").points) == 24  # other laws leave out the runs of many epochs


def test_task_score_from_loss():
    loss = np.linspace(2.6, 5, 12)
    fitted = fit(pd.DataFrame({"loss": loss, "Acc (%)": 100 - 100 * (0.85 - 2.2 * np.exp(-0.7 * loss))}), "task")
    assert fitted.coefficients == pytest.approx({"epsilon": 0.85, "k": 2.2, "gamma": 0.7}, rel=1e-4)
    forecast = fitted.predict(pd.DataFrame({"ppl": [np.exp(2.2)]})).iloc[0]
    assert forecast["accuracy"] == pytest.approx(0.15 + 2.2 * np.exp(-0.7 * 2.2), rel=1e-4)
    assert forecast["accuracy_low"] < forecast["accuracy"] < forecast["accuracy_high"]


def test_best_rate_and_batch():
    table = tuning_grid()
    fitted = fit(table[(table["N"] > 1e8) | (table["D"] < 1e11) | (table["lr"] < 2e-3)], "hyperparameters")
    exponents = [fitted.coefficients[name] for name in ("rate_N", "rate_D", "batch_D")]
    assert exponents == pytest.approx([-0.713, 0.307, 0.571], abs=0.03)
    assert len(fitted.points) == 8
    assert fitted.left_out["reason"].str.contains("100M parameters and 100B tokens.*add a higher learning_rate").any()


def test_a_batch_that_was_never_varied_gets_no_law():
    fitted = fit(tuning_grid().query("bs == 2**19"), "hyperparameters")
    assert list(fitted.coefficients) == ["k_rate", "rate_N", "rate_D"]


def test_a_law_of_loss_uses_only_the_best_run_of_each_grid():
    fitted = fit(tuning_grid(), "chinchilla")
    assert len(fitted.points) == 9
    assert fitted.coefficients["alpha"] == pytest.approx(0.35, abs=0.005)
