"""Fits and recommendations in words, for the terminal and the report."""

from collections.abc import Callable

from scaling.io.numbers import format_count, number
from scaling.laws.ablation import Ablation, Effect, Estimate
from scaling.laws.allocation import Allocation
from scaling.laws.fitting import Fit, describe_left_out
from scaling.laws.forecast import run_scale

COUNT_NAMES = {
    "total": "parameters",
    "nonembed": "non-embedding parameters",
    "with_head": "parameters (blocks and head)",
}


def times(ratio: float) -> str:
    return f"{number(ratio, 2)} times"


def describe_method(fit: Fit) -> str:
    law = fit.model.law
    text = f"Fitted to {len(fit.points)} {law.point}"
    text += ", with most weight on the large and compute-efficient ones." if law.weights == "frontier" else "."
    if law.is_generic:
        text += f" R² is {fit.model.r_squared:.4f}, and the objective is {law.objective}."
    if len({each.law for each in fit.candidates}) == 1:
        text += " They are too few for a law with more coefficients."
    if fit.candidates and fit.backtests:
        scores = "; ".join(
            f"{each.law}, {each.weights} weights: {'ruled out' if each.ruled_out else f'{each.backtest_error:.2%}'}"
            for each in fit.candidates
        )
        text += f" Of the methods that the runs allow, this has the smallest error over all backtests ({scores})."
    return text


def _error_unit(fit: Fit) -> str:
    return "" if fit.model.law.relative else " of its standard deviation"


def describe_backtest(fit: Fit) -> str:
    test, law = fit.backtest, fit.model.law
    if test is None and law.is_generic and len(set(run_scale(law, fit.points))) == 1:
        return (
            "No backtest: it holds out the largest runs, and the law reads no parameters, tokens or FLOPs that would "
            "say which those are. The intervals of extrapolations are therefore untested."
        )
    if test is None:
        return "No backtest: without the largest runs, too few are left to fit. Add smaller runs to get one."
    prior = ", and without the prior on E" if fit.model.has_floor_prior else ""
    return (
        f"Backtest: fitted without the largest {test.held_out} of {len(fit.points)} {law.point} "
        f"(an extrapolation by {times(test.reach)}){prior}, "
        f"the law missed their {law.target.replace('_', ' ')} by {test.error:.2%}{_error_unit(fit)} on average."
    )


def describe_warnings(fit: Fit) -> list[str]:
    return list(fit.warnings) + [
        f"Check {fit.table.names[row]}: its {fit.model.law.target} is {error:+.0%}{_error_unit(fit)} off the law."
        for row, error in fit.outliers.head(12).items()
    ]


def describe_columns(fit: Fit) -> str:
    used = {"params", "tokens", "flops", "loss", *fit.model.law.inputs, *(model.law.target for model in fit.models)}
    origins = {fit.table.arguments.get(name, name): own for name, own in fit.table.origins.items() if name in used}
    return f"Columns: {', '.join(name if name == own else f'{name} from {own}' for name, own in origins.items())}."


def coefficient_rows(fit: Fit) -> list[tuple[str, str, str]]:
    values = {name: (value, *fit.intervals[name]) for name, value in fit.coefficients.items()}
    values |= {"a (best N ~ C^a)": fit.size_exponent} if fit.size_exponent else {}
    return [(name, number(value), f"{number(low)} to {number(high)}") for name, (value, low, high) in values.items()]


def _aligned(rows: list[tuple[str, str, str]]) -> list[str]:
    width = max(len(label) for label, _, _ in rows)
    return [f"  {label:<{width}} = {value:<9} (90%: {ends})" for label, value, ends in rows]


def describe_minima(fit: Fit) -> str:
    exponents = {
        name: "{:.2f} (90%: {:.2f} to {:.2f})".format(fit.coefficients[name], *fit.intervals[name]) for name in "ab"
    }
    text = f"According to the IsoFLOP minima of {len(fit.points)} budgets, the best size grows as compute to the power "
    edges = describe_left_out(fit.left_out[fit.left_out["row"].isin(fit.at_edge)], most=3)
    return "\n".join([f"{text}{exponents['a']}, and its tokens to the power {exponents['b']}.", *edges])


def backtest_rows(fit: Fit) -> list[tuple[object, ...]]:
    return [
        (times(test.reach), test.fitted, test.held_out, f"{test.error:.2%}", f"{test.largest_error:+.2%}")
        for test in fit.backtests
    ]


def comparison_rows(published: list[dict]) -> list[tuple[str, ...]]:
    return [
        (
            row["quantity"],
            number(row["published"], 5),
            number(row["ours"], 5),
            f"{number(row['low'])} to {number(row['high'])}" if row["low"] is not None else "",
        )
        for row in published
    ]


def describe_fit(fit: Fit) -> str:
    lines = [f"Law {fit.law}: {fit.formula}", *_aligned(coefficient_rows(fit))]
    lines += [describe_method(fit), describe_backtest(fit), describe_columns(fit)]
    return "\n".join(lines + describe_warnings(fit) + describe_left_out(fit.left_out))


def allocation_rows(fit: Fit, run: Allocation) -> list[tuple[str, str, str]]:
    """Label, value and 90% range."""
    quantities = [
        (COUNT_NAMES[fit.table.count], run.params, run.params_range, format_count),
        ("tokens", run.tokens, run.tokens_range, format_count),
        ("loss", run.loss, run.loss_range, number),
        ("perplexity", run.perplexity, run.perplexity_range, number),
        ("FLOPs", run.flops, run.flops_range, lambda flops: number(flops, 3)),
    ]
    return [
        (label, show(value), " to ".join("no bound" if end is None else show(end) for end in ends))
        for label, value, ends, show in quantities
        if value is not None and ends is not None
    ]


def allocation_title(run: Allocation) -> str:
    serving = f", serving {format_count(run.served)} tokens included" if run.served else ""
    return f"Best run for {number(run.flops, 3)} FLOPs ({times(run.beyond)} the largest run{serving})"


def describe_allocation(fit: Fit, run: Allocation) -> str:
    lines = [f"{allocation_title(run)}:", *_aligned(allocation_rows(fit, run))]
    return "\n".join(lines + [f"Note: {run.note}."] * bool(run.note))


def budget_rows(fit: Fit, runs: list[Allocation]) -> list[list[str]]:
    """A header, then a row for each recommended run."""
    header = ["FLOPs", *(label for label, _, _ in allocation_rows(fit, runs[0]))]
    cells = ([f"{value} ({ends})" for _, value, ends in allocation_rows(fit, run)] for run in runs)
    return [header, *([number(run.flops, 3), *row] for run, row in zip(runs, cells, strict=True))]


def _ratio(value: float) -> str:
    if 1e-4 < abs(value - 1) < 0.005:  # the side of 1 on which an interval ends decides the verdict
        return f"{value:.4f}"
    return f"{value:.2f}" if 0.1 <= value < 100 else number(value, 2)


def _change(ratio: float) -> str:
    return f"{ratio - 1:+.2%}"


def _bound(value: float) -> str:
    return f"at {'least' if value > 1 else 'most'} about {number(value, 2)}"


def _estimate(estimate: Estimate, show: Callable[[float], str] = _ratio) -> str:
    if estimate.low is None or estimate.high is None:
        return f"{show(estimate.value)} (no interval)"
    return f"{show(estimate.value)} (90%: {show(estimate.low)} to {show(estimate.high)})"


def describe_effect(effect: Effect, baseline: str) -> list[str]:
    """The verdict, then a sentence for each finding."""
    verdicts = {
        "better": f"is better than {baseline}",
        "worse": f"is worse than {baseline}",
        "noise": f"differs from {baseline} by no more than noise",
        "undecided": f"cannot be judged against {baseline} from these runs",
    }
    lines = [f"{effect.variant} {verdicts[effect.verdict]}."]
    if effect.multiplier:
        span = " to ".join(dict.fromkeys(number(effect.points[i]["flops"] or 0, 2) for i in (0, -1)))
        lines.append(
            f"Compute multiplier {_estimate(effect.multiplier)}: the baseline needs that many times the compute for "
            f"the same loss, on average where the variant spends {span} FLOPs."
        )
    elif effect.bound:
        lines.append(f"Compute multiplier {_bound(effect.bound)}: their losses do not overlap, so it is only bounded.")
    else:
        lines.append("A compute multiplier needs runs at several scales, with losses that overlap.")
    if effect.growth:
        trend = (
            f"It {effect.trend} with scale" if effect.trend != "unclear" else "There is no significant trend with scale"
        )
        lines.append(f"{trend}: a factor of {_estimate(effect.growth)} for each tenfold increase in compute.")
    spent = "equal" if abs(effect.compute_ratio - 1) < 0.02 else f"{_ratio(effect.compute_ratio)} times the"
    lines.append(f"At {spent} compute, its loss differs by {_estimate(effect.loss_ratio, _change)}.")
    return lines + effect.notes


def effect_rows(ablation: Ablation) -> list[list[str]]:
    """A header, then a row for each variant."""
    return [["variant", "verdict", "compute multiplier", "with scale", "loss", "at compute"]] + [
        [
            effect.variant,
            effect.verdict,
            _estimate(effect.multiplier) if effect.multiplier else _bound(effect.bound) if effect.bound else "",
            effect.trend or "",
            _estimate(effect.loss_ratio, _change),
            f"×{_ratio(effect.compute_ratio)}",
        ]
        for effect in ablation.effects
    ]


def describe_comparison(ablation: Ablation) -> list[str]:
    """What holds for all the variants."""
    lines = [] if ablation.table.loss_is_nats else ["Losses are compared in bits per byte."]
    if waiting := [name for name in ablation.table.variants.unique() if name not in ablation.frontiers]:
        lines.append(f"These variants have no finished run: {', '.join(waiting)}.")
    if len(ablation.effects) > 2:
        lines.append("Among variants that change nothing, up to one in ten still comes out as better or worse.")
    return lines


def describe_ablation(ablation: Ablation) -> str:
    effects = ["\n  ".join(describe_effect(effect, ablation.baseline)) for effect in ablation.effects]
    return "\n".join(effects + describe_comparison(ablation))
