import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import least_squares

from scaling.laws import fit
from tests.laws.sweeps import TRUE, sweep, true_loss


@settings(max_examples=15)
@given(E=st.floats(0.5, 3), alpha=st.floats(0.2, 0.6), beta=st.floats(0.2, 0.6), balance=st.floats(0.3, 3))
def test_known_exponents_are_recovered(E, alpha, beta, balance):
    law = {"E": E, "A": balance * 1e8**alpha, "B": 2e9**beta, "alpha": alpha, "beta": beta}
    assert fit(sweep(**law), "chinchilla").coefficients == pytest.approx(law, rel=1e-4)


@pytest.mark.parametrize("law", ["chinchilla", None])
def test_copied_rows_other_units_and_another_order_change_nothing(law):
    runs = sweep(noise=0.005)
    plain = fit(runs, law, samples=20)
    copied = fit(pd.concat([runs] * 20).sample(frac=1, random_state=0), law, samples=20)
    assert (copied.coefficients, copied.intervals) == (plain.coefficients, plain.intervals)
    assert len(copied.left_out) == 19 * len(runs)
    rescaled = fit(runs * [1e-9, 1e-6, 1 / np.log(2)], law, samples=20)
    for name in ("alpha", "beta"):
        assert rescaled.coefficients[name] == pytest.approx(plain.coefficients[name], abs=1e-4)
    assert rescaled.coefficients["E"] == pytest.approx(plain.coefficients["E"] / np.log(2), rel=1e-4)
    assert rescaled.size_exponent[0] == pytest.approx(plain.size_exponent[0], abs=1e-3)


def test_many_rows_with_tiny_errors_do_not_stop_the_search_early():
    runs = sweep(np.geomspace(1e17, 1e20, 40), 15, noise=1e-6)
    assert fit(runs, "chinchilla").coefficients == pytest.approx(TRUE, rel=1e-4)


@pytest.mark.parametrize("objective", ["huber", "log-squares", "squares"])
@pytest.mark.parametrize("seed", range(2))
def test_the_optimum_is_scipys(objective, seed):
    runs = sweep(noise=0.01, seed=seed)

    def residuals(x):
        loss = true_loss(runs["params"].values, runs["tokens"].values, x[0], np.exp(x[1]), np.exp(x[2]), x[3], x[4])
        return loss - runs["loss"].values if objective == "squares" else np.log(loss / runs["loss"].values)

    options = {"loss": "huber", "f_scale": 1e-3} if objective == "huber" else {}
    best = least_squares(residuals, [1.8, 6.2, 7.6, 0.35, 0.37], ftol=1e-14, xtol=1e-14, max_nfev=5000, **options).x
    ours = fit(runs, "chinchilla", objective=objective).coefficients
    assert [ours["E"], ours["alpha"], ours["beta"]] == pytest.approx(best[[0, 3, 4]], abs=2e-4)
