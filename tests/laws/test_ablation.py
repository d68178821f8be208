import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from scaling.errors import InputError
from scaling.laws import compare, fit, summary
from tests.laws.sweeps import ablation, grid, tiny_loss


def effect_of(table, **options):
    return compare(table, **options).effects[0]


@settings(max_examples=12)
@given(st.floats(0.15, 8), st.sampled_from(["ladder", "isoflop", "lengths"]))
def test_a_known_multiplier_is_found_and_swapping_inverts_it(multiplier, design):
    table = ablation(multiplier, design=design, noise=1e-5)
    found, swapped = effect_of(table).multiplier, effect_of(table, baseline="NEW").multiplier
    assert found.value == pytest.approx(multiplier, rel=0.03)
    assert swapped == pytest.approx((1 / found.value, 1 / found.high, 1 / found.low), rel=1e-3)


@pytest.mark.parametrize(("power", "trend"), [(0.1, "grows"), (-0.1, "shrinks")])
def test_the_trend_with_scale(power, trend):
    effect = effect_of(ablation(lambda flops: 2 * (flops / 1e11) ** power, scales=5, noise=1e-4))
    assert (effect.verdict, effect.trend) == ("better", trend)
    assert effect.growth.value == pytest.approx(10**power, rel=0.01)


def test_at_one_scale_it_is_the_paired_or_the_unpaired_t_test():
    table = ablation(1.2, scales=1, seeds=4)
    old, new = (np.log(group["loss"].to_numpy()) for _, group in table.groupby("variant", sort=False))
    for runs, test in ((table, stats.ttest_rel), (table.drop(columns="seed"), stats.ttest_ind)):
        effect = effect_of(runs)
        assert effect.loss_ratio[1:] == pytest.approx(np.exp(test(new, old).confidence_interval(0.9)))
        assert (effect.verdict, effect.multiplier, effect.bound) == ("better", None, None)


def test_a_recipe_against_itself_is_mostly_noise_even_where_seeds_are_lucky_at_all_scales():
    # Independent studies at 10% give 9 or more false effects in 40 with a chance of 1.5%.
    verdicts = [effect_of(ablation(shared=0.9, paired=False, seed=seed)).verdict for seed in range(40)]
    assert verdicts.count("noise") >= 32


def test_no_curve_is_extended():
    partly, apart = effect_of(ablation(6)), effect_of(ablation(100))
    assert max(point["flops"] for point in partly.points) < 1.1 * 27e11 / 6 and "largest runs" in partly.notes[0]
    assert (apart.verdict, apart.multiplier, apart.bound) == ("better", None, pytest.approx(27))
    assert "at most about 0.037" in summary.describe_ablation(compare(ablation(100), baseline="new"))


def test_a_lower_loss_for_more_compute_proves_nothing_at_one_scale():
    effect = effect_of(ablation(1.1, design="lengths", scales=1))
    assert effect.loss_ratio.high < 1 and (effect.verdict, effect.compute_ratio) == ("undecided", pytest.approx(1.3))


def test_one_seed_needs_three_scales_for_an_interval():
    few, enough = (effect_of(ablation(2, seeds=1, scales=scales)) for scales in (2, 5))
    assert (few.verdict, few.multiplier.low) == ("undecided", None)
    assert enough.multiplier.low < 2 < enough.multiplier.high and "one seed" in enough.notes[0]


def test_a_grid_is_compared_along_its_best_runs():
    runs = grid(params=[2e4, 6e4, 2e5], tokens=2e5 * 2.0 ** np.arange(6)).eval("flops = 6 * params * tokens")
    runs["loss"] = tiny_loss(runs["params"], runs["tokens"])
    cheaper = runs.assign(variant="new", flops=runs["flops"] / 3)
    assert effect_of(pd.concat([runs.assign(variant="old"), cheaper])).multiplier.value == pytest.approx(3)


def test_lost_runs_are_named_and_do_not_change_the_baseline():
    table = ablation(2).assign(status="done")
    table.loc[[0, 1, 2, 3, 4, 23], "status"] = "diverged"
    found = compare(table)
    assert found.baseline == "old" and found.effects[0].multiplier.low < 2 < found.effects[0].multiplier.high
    assert [note[:20] for note in found.effects[0].notes[:2]] == ["5 of the runs of old", "1 of the runs of new"]


def test_different_tokenizers_are_compared_in_bits_a_byte():
    table = ablation(2, scales=2).eval("tokenizer = variant").eval("bpb = loss")
    table.loc[table["variant"] == "new", "loss"] *= 1.5
    assert effect_of(table).multiplier.value == pytest.approx(2, rel=0.1)
    with pytest.raises(InputError, match="only their bits per byte are comparable"):
        compare(table.drop(columns="bpb"))
    with pytest.raises(InputError, match="2 kinds in column 'tokenizer'"):
        fit(table.drop(columns="variant").query("seed == 0"), "kaplan-c")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda table: table, {"baseline": "oldest"}, "no variant is named 'oldest'; the table has old, new"),
        (lambda table: table, {"by": "idea"}, "no column 'idea'"),
        (lambda table: table.assign(variant="old"), {}, "takes 2 to 200 variants"),
        (lambda table: table.assign(seed=0), {}, "row 1 and row 5 have the same variant, size, compute and seed"),
        (lambda table: table.assign(status="pending"), {}, "old has no finished run"),
        (lambda table: table.assign(variant=table["variant"].shift()), {}, "row 1, column 'variant'.*missing"),
    ],
)
def test_refusals(change, options, message):
    with pytest.raises(InputError, match=message):
        compare(change(ablation()), **options)
