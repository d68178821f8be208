import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scaling.errors import InputError
from scaling.laws import chip_flops, fit
from tests.laws.sweeps import flops_per_token, study, sweep, tiny_loss, true_best_params, true_loss


@pytest.fixture(scope="module")
def exact():
    return fit(sweep(), samples=20)


@settings(max_examples=20)
@given(exponent=st.floats(16, 26))
def test_the_best_run_is_the_closed_forms(exact, exponent):
    run = exact.for_budget(10**exponent)
    assert run.params == pytest.approx(true_best_params(run.flops), rel=1e-3)
    assert 6 * run.params * run.tokens == pytest.approx(run.flops)
    assert run.perplexity == pytest.approx(np.exp(true_loss(run.params, run.tokens)), rel=1e-4)
    for name in ("params", "tokens", "loss", "perplexity"):
        low, high = getattr(run, f"{name}_range")
        assert low <= getattr(run, name) <= high
    assert exact.size_exponent[0] == pytest.approx(0.37 / 0.72, abs=1e-4)


@pytest.mark.parametrize("served", [0, 1e12])
def test_the_cheapest_run_for_a_loss_is_brute_forces(exact, served):
    params = np.geomspace(4e8, 1e11, 200_000)
    tokens = (2100 / (2.3 - 1.8 - 480 * params**-0.35)) ** (1 / 0.37)
    cost = 6 * params * tokens + 2 * params * served
    run = exact.for_loss(2.3, served=served)
    assert [run.flops, run.params, run.loss] == pytest.approx([cost.min(), params[cost.argmin()], 2.3], rel=1e-3)
    assert run.flops_range[0] < run.flops < run.flops_range[1]
    assert exact.for_budget(run.flops_range[1], served=served).loss_range[1] == pytest.approx(2.3)


def test_small_models_are_sized_by_the_tables_own_count_of_flops():
    fitted = fit(study(noise=0)[0], samples=20)
    for budget, tolerance in ((1e11, 0.01), (3e12, 0.02), (3e14, 0.1)):
        run = fitted.for_budget(budget)
        assert run.tokens * flops_per_token(run.params) == pytest.approx(budget, rel=tolerance)
        params = np.geomspace(1e3, 1e8, 5000)
        best = params[tiny_loss(params, budget / flops_per_token(params)).argmin()]
        assert run.params_range[0] < best < run.params_range[1]
        assert run.loss == pytest.approx(tiny_loss(best, budget / flops_per_token(best)), rel=tolerance / 10)
    flops = 1e6 * flops_per_token(3e4)
    for given_two in ({"N": [3e4], "C": [flops]}, {"D": [1e6], "C": [flops]}):
        assert fitted.predict(pd.DataFrame(given_two))["loss"][0] == pytest.approx(tiny_loss(3e4, 1e6), rel=2e-3)


def test_a_constant_factor_in_the_count_stays_at_any_size():
    run = fit(sweep().eval("flops = 8 * params * tokens"), samples=20).for_budget(1e24)
    assert 8 * run.params * run.tokens == pytest.approx(1e24)


def test_a_best_run_past_the_tables_edge_is_flagged(exact):
    assert exact.for_budget(1e20).note is None
    runs = sweep()
    assert "fewer tokens per parameter" in fit(runs.query("tokens > 40 * params"), samples=20).for_budget(1e20).note


def test_chips_and_hours():
    assert chip_flops("H100", 8, 24, 0.4) == pytest.approx(2.734e20, rel=1e-3)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fitted: fitted.for_loss(1.7), "does not reach a loss of 1.7"),
        (lambda fitted: fitted.for_loss(30), "far above"),
        (lambda fitted: fitted.for_budget(100), "check its unit"),
        (lambda fitted: fitted.for_budget(float("nan")), "check its unit"),
        (lambda fitted: fitted.for_budget(1e20, served=-1), "negative"),
        (lambda fitted: fitted.for_budget(1e20, unique_tokens=1e9), "--law repeated"),
        (lambda _: fit(sweep() * [1e-6, 1, 1], "tied").for_budget(1e20), r"params \(M\)"),
        (lambda _: fit(sweep(), "kaplan-c").for_budget(1e20), "leave --law out"),
        (lambda _: chip_flops("h1000", 1, 1, 0.4), "choose from"),
        (lambda _: chip_flops("h100", 1, 1, 40), "MFU"),
    ],
)
def test_refusals(exact, ask, message):
    with pytest.raises(InputError, match=message):
        ask(exact)
