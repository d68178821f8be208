"""A law of the user's, over any columns of a table."""

import math

import numpy as np
import pandas as pd
import pytest

from scaling import plugins
from scaling.errors import InputError
from scaling.laws import fit, summary
from tests.laws.made_up import CASES, streams, table
from tests.laws.sweeps import grid, sweep, true_best_params

STREAMS = CASES["streams"][3]


def fitted(function, runs, law=None, **options):
    plugins.law(name=f"test-{function.__module__}", **(law or {}))(function)
    return fit(runs, f"test-{function.__module__}", samples=options.pop("samples", 50), **options)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ("mixture", "nested"))) for name in CASES]
)
def test_coefficients_are_found_without_a_start(name):
    function, inputs, target, truth = CASES[name]
    assert fitted(function, table(name), {"target": target}).coefficients == pytest.approx(truth, rel=1e-4)
    noisy = fitted(function, table(name, noise=0.003), {"target": target})
    answer, exact = noisy.predict(inputs), table(name)[target]
    assert list(answer)[: inputs.shape[1]] == list(inputs) and noisy.model.r_squared > 0.99
    assert ((answer["low"] < exact) & (exact < answer["high"])).mean() > 0.9


@pytest.mark.parametrize("group", ["stack", "pile"])
def test_the_parallel_scaling_law_predicts_its_test_rows(shared_data, group):
    path = shared_data / "laws/sldbench/parallel.csv"
    law = fitted(streams, path, where={"group": group, "split": "train"})
    test = pd.read_csv(path).query("group == @group and split == 'test'").reset_index()
    answer = law.predict(test)
    assert 1 - ((answer["loss"] - test["loss"]) ** 2).mean() / test["loss"].var(ddof=0) > 0.99
    assert len(law.points) == 18 and law.backtest.error < 0.01 and not law.warnings
    assert test["loss"].between(answer["low"], answer["high"]).all()


def test_a_law_of_size_and_tokens_agrees_with_the_built_in_one_and_sizes_a_run():
    runs = sweep(noise=0.002)
    own = fitted(CASES["additive"][0], runs.assign(flops=6 * runs["params"] * runs["tokens"]).drop(columns="tokens"))
    assert own.coefficients == pytest.approx(fit(runs, "chinchilla").coefficients, rel=1e-3)
    assert own.for_budget(1e20).params == pytest.approx(true_best_params(1e20), rel=0.1)
    with pytest.raises(InputError, match="from parameters and tokens alone"):
        fitted(streams, table("streams")).for_budget(1e20)


def test_starts_and_signs():
    def two_terms(x, *, A, B, a=0.9, b=0.1):
        return A / x**a + B / x**b

    runs = grid(x=np.geomspace(1, 1e4, 20)).eval("loss = 3 / x**0.2 + 5 / x**0.8")
    assert fitted(two_terms, runs).coefficients == pytest.approx({"A": 5, "B": 3, "a": 0.8, "b": 0.2}, rel=1e-4)
    swapped = fitted(two_terms, runs, {"start": {"a": 0.1, "b": 0.9}})
    assert swapped.coefficients["a"] == pytest.approx(0.2, rel=1e-4)
    far = fitted(streams, table("streams"), {"start": {"E": 50, "A": 1e-9, "alpha": 7, "k": 1e5}})
    assert far.coefficients == pytest.approx(STREAMS, rel=1e-4)

    harmful = table("streams").assign(loss=lambda t: streams(t.num_params, t.parallel_size, **STREAMS | {"k": -0.05}))
    assert "negative k" in fitted(streams, harmful).warnings[0]
    assert fitted(streams, harmful, {"signed": ["k"]}).coefficients["k"] == pytest.approx(-0.05, rel=1e-4)
    assert 0 <= fitted(streams, harmful, {"signed": []}).coefficients["k"] < 1e-4


@pytest.mark.parametrize(("name", "row"), [("streams", 7), ("streams", 14), ("additive", 14), ("transfer", 7)])
def test_a_typo_does_not_mislead_the_search(name, row):
    runs = table(name, noise=0.0005)
    runs.loc[row, "loss"] *= 10
    law = fitted(CASES[name][0], runs)
    assert law.coefficients == pytest.approx(CASES[name][3], rel=0.15) and list(law.outliers.index) == [row + 1]


def test_a_short_noisy_sweep_does_not_get_a_negative_irreducible_loss():
    runs = grid(num_params=[2e4, 5e4, 1.2e5], parallel_size=[1, 2, 4])
    noise = 1 + 0.01 * np.random.default_rng(5).normal(size=9)
    law = fitted(streams, runs.assign(loss=streams(*runs.to_numpy().T, E=2, A=12, alpha=0.2, k=0.1) * noise))
    assert 0 <= law.coefficients["E"] < 1e-3 and "holds E at the bound 0" in law.warnings[0]


def test_the_interval_of_a_coefficient_with_no_effect_includes_zero():
    runs = table("streams", noise=0.003)
    runs["loss"] *= (runs.groupby("num_params")["loss"].transform("mean") / table("streams")["loss"]).to_numpy()
    low, high = fitted(streams, runs, samples=200).intervals["k"]
    assert -0.1 < low < 0 < high < 0.1


def test_columns_by_any_name_and_rows_that_differ_only_in_them():
    runs = table("streams").assign(tokens=1e9, lr=[0, 1e-3, None] * 7)
    renamed = runs.rename(columns={"num_params": "Params (M)", "parallel_size": "top_k", "loss": "Val loss"})
    renamed["Params (M)"] /= 1e6
    law = fitted(streams, renamed, columns={"Parallel_Size": "TOP_K"})
    assert law.coefficients == pytest.approx(STREAMS, rel=1e-4) and law.left_out.empty
    for header in ("top_k", "Parallel Size"):
        answer = law.predict(pd.DataFrame({"N": ["7B"], header: [8]}))
        assert answer["loss"][0] == pytest.approx(streams(7e9, 8, **STREAMS), rel=1e-5)
    with pytest.raises(InputError, match="no column for the parallel_size"):
        law.predict(pd.DataFrame({"N": ["7B"]}))
    with pytest.raises(InputError, match="row 1 is outside the range"):
        law.predict(pd.DataFrame({"N": ["7B"], "top_k": [-1]}))
    assert len(fitted(streams, pd.concat([runs, runs])).left_out) == len(runs)


def test_a_letter_that_the_table_uses_for_something_else():
    runs = grid(tokens=[1e9, 2e9], d=[-2, 0, 1, 5]).eval("loss = 3 + 0.1 * d")
    law = fitted(lambda d, *, a, b: a + b * d, runs)
    assert law.coefficients == pytest.approx({"a": 3, "b": 0.1})
    assert "reads no parameters, tokens or FLOPs" in summary.describe_backtest(law)


def test_groups_are_never_pooled_silently():
    one = table("streams", noise=0.001)
    other = table("streams", noise=0.001, seed=1).eval("loss = 1.02 * loss")
    with pytest.raises(InputError, match="--where 'Group=a'"):
        fitted(streams, pd.concat([one.assign(Group="a"), other.assign(Group="b")]))
    for first, second in (("code", "prose"), (1, 2)):
        law = fitted(streams, pd.concat([one.assign(source=first), other.assign(source=second)]))
        assert "also differ in 'source'" in summary.describe_fit(law)
    interleaved = pd.concat([one[::2].assign(source=1), other[1::2].assign(source=2)])
    assert "'source'" in fitted(streams, interleaved).warnings[0]
    harmless = one.assign(
        variant=one["parallel_size"], layers=np.log(one["num_params"]).round(), seed=np.arange(21) % 2
    )
    assert not fitted(streams, harmless).warnings


def scalars_only(num_params, parallel_size, *, E, A, alpha, k):
    num_params *= 1 + (k if k > 0 else 0) * np.log(parallel_size)
    return E + A * np.exp(-math.sqrt(alpha**2) * np.log(num_params))


def mixes_coefficients(num_params, parallel_size, *, E, A, alpha, k):
    return streams(num_params, parallel_size, E=E, A=A, alpha=np.sum([alpha, 0 * k]), k=k)


@pytest.mark.parametrize("function", [scalars_only, mixes_coefficients])
def test_a_function_that_cannot_take_arrays_of_coefficients(function):
    assert fitted(function, table("streams"), samples=20).coefficients == pytest.approx(STREAMS, rel=1e-4)


def raises(params, *, A):
    raise ValueError("my mistake")


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda params, width, *, A: A * params, {}, "no column for the width.*--column 'width=HEADER'"),
        (lambda params, *, A: A * params, {"target": "gain"}, "no column for the gain"),
        (lambda params, A: A * params, {}, r"then `\*`, then its coefficients"),
        (lambda params, *, A: A * math.log(params), {}, r"failed in line \d+ of .*test_plugins.py: TypeError"),
        (raises, {}, r"failed in line \d+ .*ValueError: my mistake"),
        (lambda parallel_size, *, A: A * np.log(parallel_size - 1), {}, "NaN or infinity at parallel_size = 1"),
        (lambda params, *, A: A, {}, r"one float64 for each of the 21 rows.*shape \(\)"),
        (lambda params, *, A: (A / params).astype("float32"), {}, "returned float32"),
        (lambda params, *, A, a: A * (params / params.max()) ** a, {}, "depends on the other rows"),
        (lambda params, *, E, A, B, a: E + A * B / params**a, {}, "do not determine A, B:"),
        (lambda params, *, E, A, c, a: E + A / (c * params) ** a, {}, "do not determine A, c:"),
        (lambda params, *, E, A, a, unused: E + A / params**a, {}, "do not determine unused:"),
        (lambda parallel_size, *, a, b, c: a + b * parallel_size**c, {}, "needs 4 that differ in parallel_size"),
        (lambda parallel_size, *, a, b: a + b * parallel_size, {}, "at best, the law explains"),
        (lambda params, *, A: -(A**2) * params, {}, "not positive in every row"),
        (lambda params, *, A="big": A * params, {}, "cannot start at 'big'"),
        (lambda params, *, A: A * params, {"signed": ["B"]}, "no coefficient 'B'"),
        (lambda params, *, A: A * params, {"objective": "mse"}, "one of huber"),
    ],
)
def test_faults_of_the_law_are_named(function, options, message):
    with pytest.raises(InputError, match=message):
        fitted(function, table("streams", noise=0.002), options)


def test_faults_of_the_table_are_named():
    runs = table("streams", noise=0.002)
    for rows, message in (
        (runs.query("parallel_size == 2"), "do not determine A, k:.*the same parallel_size"),
        (runs.query("num_params in [1e7, 1e10] and parallel_size < 4"), "too few runs"),
        (runs.assign(parallel_size=[None] + [1] * 20), "row 1, column 'parallel_size': the value is missing"),
        (runs.assign(loss=2.0), "the same in every row"),
        (runs.assign(status="failed"), "(?s)there are 0.*failed"),
    ):
        with pytest.raises(InputError, match=message):
            fitted(streams, rows)
