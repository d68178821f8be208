"""Published answers, from the authors' own tables."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.forecast import score, standard_cuts
from scaling.laws import fit, forms


@pytest.fixture
def laws(shared_data):
    return shared_data / "laws"


def test_chinchilla_as_besiroglu_et_al_fit_it(laws):
    fitted = fit(laws / "chinchilla_epoch.csv", "chinchilla", where={"excluded_by_besiroglu": 0})
    ours = fitted.coefficients
    assert len(fitted.points) == 240
    assert [ours["E"], ours["alpha"], ours["beta"]] == pytest.approx([1.8172, 0.3473, 0.3672], abs=1e-4)
    assert [ours["A"], ours["B"]] == pytest.approx([477.8, 2144], rel=1e-3)
    draws = fitted.model.coefficients(fitted.model.draws)
    assert [draws["alpha"].std(), draws["beta"].std()] == pytest.approx([0.015, 0.021], rel=0.1)
    assert fitted.intervals["beta"][0] > 0.28 and fitted.intervals["E"][0] > 1.69  # Hoffmann's printed values


def test_llama3(laws):
    fitted = fit(laws / "llama3_isoflop.csv", "isoflop")
    assert [fitted.coefficients["k_D"], fitted.coefficients["b"]] == pytest.approx([0.299, 0.537], abs=5e-4)
    assert fitted.predict(pd.DataFrame({"C": [3.8e25]}))["tokens"][0] == pytest.approx(16.1e12, rel=3e-3)


def test_porian(laws):
    runs = pd.read_csv(laws / "porian_isoflop.csv")
    published = pd.read_csv(laws / "porian_published_fits.csv").head(5)
    assert published["a"].round(3).tolist() == [0.835, 0.706, 0.602, 0.571, 0.497]
    for row in published.itertuples():
        own = runs[runs["experiment"] == row.experiment]
        assert row.a_lo95 <= fit(own, "isoflop-akima").coefficients["a"] <= row.a_hi95
        assert fit(own, "isoflop").coefficients["a"] == pytest.approx(row.a, abs=0.03)


def test_gadre(laws):
    runs = pd.read_csv(laws / "gadre_overtraining.csv").query("dataset == 'rpj'")
    five = runs.query("token_multiplier == 20 and params < 1e9 or token_multiplier == 320 and params < 2e7")
    large = runs.tail(2)
    errors = fit(five, "tied", objective="squares").predict(large)["loss"] / large["loss"].values - 1
    assert (100 * errors).tolist() == pytest.approx([0.7103, 0.7320], abs=1e-4)


def test_gadres_task_law_is_scipys(laws):
    from scipy.optimize import curve_fit

    runs = pd.read_csv(laws / "gadre_overtraining.csv").query("dataset == 'rpj'")
    best, _ = curve_fit(lambda x, e, k, g: e - k * np.exp(-g * x), runs["loss"], runs["err_avg17"], [0.8, 2, 0.7])
    assert list(fit(runs, "task", columns={"error": "err_avg17"}).coefficients.values()) == pytest.approx(
        best, rel=1e-4
    )


def test_muennighoff(laws):
    fitted = fit(pd.read_csv(laws / "datablations.csv").query("epochs <= 2.5"), "tied")
    ours = fitted.coefficients
    assert len(fitted.points) == 62
    assert [ours["E"], ours["alpha"]] == pytest.approx([1.896, 0.3595], abs=1e-3)
    assert [ours["A"], ours["B"]] == pytest.approx([634, 3050], rel=3e-3)


def test_muennighoffs_law_of_repeats():
    E, A, B = np.exp([0.6254804, 6.255414, 7.3049974])
    loss = forms.repeated(6.34e9, 242e9, 25e9, E=E, A=A, B=B, alpha=0.3526596, R_D=15.387756, R_N=5.309743)
    assert loss == pytest.approx(2.2256441, abs=1e-7)


def test_olmo(laws):
    table = laws / "olmo_ladder.csv"
    forecast = fit(table, "chinchilla", columns={"loss": "loss_last5"}, where={"role": "fit"}).predict(table).iloc[-1]
    assert forecast["loss"] == pytest.approx(2.34439, abs=1e-4)
    assert forecast["low"] < 2.43788 < forecast["high"]


def test_forecasts_at_10_to_30_times_the_compute(laws):
    scores = score(standard_cuts(laws), samples=1000)
    assert len(scores) == 8
    assert scores["error"].mean() <= 2.0 and scores["error"].max() <= 4.0
    assert scores["held"].sum() >= 0.8 * scores["runs"].sum()
    assert max(np.average(scores["half_width"], weights=scores["runs"]), scores["half_width"].mean()) <= 6.0
