import numpy as np
import pandas as pd
import pytest

from scaling.errors import InputError
from scaling.laws import fit
from tests.laws.sweeps import TRUE, sweep, true_loss

COUPLED = {"A": 3e4, "B": 3e5, "alpha": 0.6, "beta": 0.62, "kappa": 0.5}
FAR = sweep([3e20], 3)[["params", "tokens"]]


def test_the_default_finds_the_form_that_made_the_table():
    assert fit(sweep()).law == "chinchilla"
    fitted = fit(sweep(noise=0.001, **COUPLED), samples=50)
    assert fitted.law == "coupled"
    assert all(candidate.ruled_out == (candidate.law == "chinchilla") for candidate in fitted.candidates)
    assert fitted.predict(FAR)["loss"].tolist() == pytest.approx(true_loss(*FAR.T.values, **COUPLED), rel=0.01)


def test_undertrained_runs_bend_the_standard_fit_but_not_the_default():
    runs = sweep(sizes=9, noise=0.001)
    runs = pd.concat([runs * [factor, 1 / factor, 1] for factor in (1, 6)], ignore_index=True)
    runs["loss"] *= true_loss(runs["params"], runs["tokens"]) / np.tile(sweep(sizes=9)["loss"], 2)
    runs["loss"] *= 1 + (1e8 / runs["tokens"]) ** 2 / 3  # too few steps
    errors = {
        law: fit(runs, law, samples=20).predict(FAR)["loss"] / true_loss(*FAR.T.values) - 1
        for law in (None, "chinchilla")
    }
    assert errors[None].abs().mean() < 0.015 < errors["chinchilla"].abs().mean() / 2


def test_a_backtest_is_a_fit_without_the_largest_runs():
    runs = sweep(noise=0.005)
    test = fit(runs, "chinchilla").backtest
    small, large = runs.iloc[:21], runs.iloc[21:]
    errors = true_loss(large["params"], large["tokens"], **fit(small, "chinchilla").coefficients) / large["loss"] - 1
    assert (test.fitted, test.held_out, round(test.reach)) == (21, 14, 10)
    assert test.error == pytest.approx(errors.abs().mean(), rel=1e-3)
    assert test.largest_error == pytest.approx(errors[large["loss"].idxmin()], rel=1e-2)


def test_intervals_widen_with_distance_even_without_noise_and_with_a_bend():
    sizes = pd.DataFrame({"N": [1e8, 1e9, 1e10, 1e11], "D": [2e9, 2e10, 2e11, 2e12]})

    def widths(runs):
        forecast = fit(runs, "chinchilla", samples=50).predict(sizes)
        return np.log(forecast["high"] / forecast["low"])

    straight, bent = (
        widths(sweep()),
        widths(sweep(**COUPLED | {"kappa": 0.3, "alpha": 1, "beta": 1, "A": 1e8, "B": 2e9})),
    )
    assert straight[0] < 1e-4 < 0.01 < straight[1] < straight[2] < straight[3]
    assert (bent > straight).all()


@pytest.mark.parametrize(("budgets", "sizes"), [((1e17, 1e19), 4), ((1e17, 1e18, 1e19), 7)])
def test_intervals_cover_as_often_as_they_claim(budgets, sizes):
    coefficients, losses = [], []
    for seed in range(50):
        fitted = fit(sweep(budgets, sizes, 0.005, seed), "chinchilla", samples=60)
        coefficients += [low <= TRUE[name] <= high for name, (low, high) in fitted.intervals.items()]
        new = sweep([1e19], 5, 0.005, seed + 1000)
        forecast = fitted.predict(new)
        losses += new["loss"].between(forecast["low"], forecast["high"]).tolist()
    # The five coefficients move together, so 50 sweeps give a standard error of about 0.04.
    assert 0.82 <= np.mean(coefficients) <= 0.98
    assert 0.82 <= np.mean(losses) <= 0.99


@pytest.mark.parametrize("factor", [0.7, 2.0])
@pytest.mark.parametrize("row", [3, 31])
def test_a_slip_in_one_loss_is_named_and_moves_little(row, factor):
    runs = sweep(noise=0.002)
    runs.loc[row, "loss"] *= factor
    fitted = fit(runs, samples=20)
    assert fitted.outliers.to_dict() == pytest.approx({row + 1: factor - 1}, abs=0.03)
    assert fitted.predict(FAR)["loss"].tolist() == pytest.approx(true_loss(*FAR.T.values), rel=0.015)


def table(params, tokens):
    runs = pd.DataFrame({"params": params, "tokens": tokens})
    return runs.assign(loss=true_loss(runs["params"], runs["tokens"]))


STEPS = np.geomspace(1, 100, 8)


@pytest.mark.parametrize(
    ("runs", "law", "message"),
    [
        (sweep().iloc[[0, 10, 20, 33]], None, "needs 5 different ones, and there are 4. Add runs such as"),
        (sweep().iloc[:1], None, "too few runs"),
        (table(1e8, 1e9 * STEPS), None, "only 100M parameters.*Add runs of about 33.3M and 300M.*kaplan-d"),
        (table(1e7 * STEPS, 1e10), "chinchilla", "only 10B tokens.*kaplan-n"),
        (table(1e7 * STEPS, 2e8 * STEPS), None, "cannot be told apart.*--law compute"),
        (sweep([1e18]), None, "second budget, such as 3e18"),
        (sweep().assign(loss=3.0), None, "does not fall with scale"),
        (sweep().assign(loss=lambda runs: 9 - runs["loss"]), None, "does not fall with scale"),
        (sweep(A=1, B=1, noise=0.02), "chinchilla", "does not fall with scale"),
        (
            sweep(A=20_000),
            "isoflop",
            r"budget 1e17 has its minimum at the edge \(its largest size\): add a run of about 289M",
        ),
        (sweep().assign(epochs=1), "repeated", "Add runs of 8, 16 and 32 epochs"),
        (sweep().assign(status="pending"), None, "(?s)there are 0.*pending"),
        (sweep().assign(status="pending"), "isoflop", "there are 0"),
        (sweep([1e17, 2e17]), "envelope", "makes no curve"),
        (sweep(), "chinchila", "--law is one of"),
    ],
)
def test_refusals_say_what_to_add(runs, law, message):
    with pytest.raises(InputError, match=message):
        fit(runs, law)


def test_too_many_runs_are_refused():
    with pytest.raises(InputError, match="limit is 10,000"):
        fit(sweep(sizes=2001))


def test_a_floor_that_fits_as_zero_still_gets_an_interval():
    params, tokens = (axis.ravel() for axis in np.meshgrid(np.geomspace(1e6, 1e7, 5), np.geomspace(1e8, 1e9, 4)))
    exact = 30 / params**0.2 + 80 / tokens**0.2
    tables = (exact * np.random.default_rng(seed).lognormal(0, 0.005, 20) for seed in range(6))
    fits = [fit(pd.DataFrame({"N": params, "D": tokens, "loss": loss}), law="chinchilla") for loss in tables]
    floorless = [law for law in fits if law.coefficients["E"] == 0]
    assert floorless
    assert all(law.intervals["E"][0] == 0 and law.intervals["E"][1] > 0.05 for law in floorless)


def test_the_interval_allows_for_a_floor_that_a_short_sweep_cannot_see():
    params, tokens = (axis.ravel() for axis in np.meshgrid(np.geomspace(1e4, 1e5, 5), np.geomspace(2e5, 2e6, 4)))
    law = fit(pd.DataFrame({"N": params, "D": tokens, "loss": 12 / params**0.2 + 22 / tokens**0.2}), law="chinchilla")
    near, far = law.predict(pd.DataFrame({"N": [5e4, 1e8], "D": [1e6, 2e9]})).itertuples()
    assert near.high < 1.01 * near.loss
    assert far.low < far.loss < 0.7 < 0.6 * (12 / 1e5**0.2 + 22 / 2e6**0.2) < far.high


def test_the_default_leans_to_the_usual_floor_only_as_far_as_the_runs_allow():
    params, tokens = (axis.ravel() for axis in np.meshgrid(np.geomspace(1e6, 1e7, 5), np.geomspace(1e8, 1e9, 4)))
    runs = pd.DataFrame({"N": params, "D": tokens, "loss": 0.5 + 30 / params**0.2 + 80 / tokens**0.2})
    assert fit(runs, samples=20).coefficients["E"] == pytest.approx(0.5, abs=0.01)
    raised = []
    for seed in range(3):
        noisy = runs.assign(loss=runs["loss"] * np.random.default_rng(seed).lognormal(0, 0.005, 20))
        leaning = fit(noisy, samples=20)
        free = fit(noisy, leaning.law, weights=leaning.model.law.weights, samples=20)
        raised.append(leaning.coefficients["E"] - free.coefficients["E"])
        assert leaning.intervals["E"][0] <= leaning.coefficients["E"] <= leaning.intervals["E"][1]
    assert min(raised) > -1e-6 and max(raised) > 0.1
