"""How well `scaling.fit` forecasts runs that it has not seen, and how often its intervals hold them.

python -m benchmarks.forecast LAWS_FOLDER [--sweeps 100]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.laws import fit
from tests.laws.sweeps import TRUE, sweep

Case = tuple[str, pd.DataFrame, pd.DataFrame]
SAMPLES = 200  # for all but the eight standard cuts, which use every default


def cut(name: str, runs: pd.DataFrame, factor: float) -> Case:
    """Fits up to 1/factor of the largest compute, and predicts from 1/3 of it."""
    runs = runs[["params", "tokens", "loss"]].dropna()
    share = runs["params"] * runs["tokens"] / (runs["params"] * runs["tokens"]).max()
    return name, runs[share <= 1.01 / factor], runs[share >= 1 / 3]


def standard_cuts(folder: Path) -> Iterator[Case]:
    for path in sorted(folder.glob("forecast/*.fit.csv")):
        name = path.name.removesuffix(".fit.csv")
        yield name, pd.read_csv(path), pd.read_csv(path.with_name(f"{name}.test.csv"))


def whole_tables(folder: Path) -> dict[str, pd.DataFrame]:
    gadre, porian = pd.read_csv(folder / "gadre_overtraining.csv"), pd.read_csv(folder / "porian_isoflop.csv")
    return {
        "chinchilla": pd.read_csv(folder / "chinchilla_epoch.csv").query("excluded_by_besiroglu == 0"),
        "datablations": pd.read_csv(folder / "datablations.csv").query("epochs <= 2.5"),
        "llama3": pd.read_csv(folder / "llama3_isoflop.csv"),
        "olmo": pd.read_csv(folder / "olmo_ladder.csv"),
        **dict(iter(gadre.groupby("dataset"))),
        **dict(iter(porian[porian["experiment"].str.contains("tuned_short")].groupby("experiment"))),
    }


def other_losses(folder: Path) -> Iterator[Case]:
    for name, runs in pd.read_csv(folder / "gadre_overtraining.csv").groupby("dataset"):
        for column in runs.filter(like="loss_"):
            yield cut(f"{name} {column}", runs.assign(loss=runs[column]), 30)


def mistuned(folder: Path) -> Iterator[Case]:
    for name, runs in pd.read_csv(folder / "porian_isoflop.csv").groupby("experiment"):
        if "tuned_short" not in name:
            yield cut(name, runs, 30)


def score(cases: Iterator[Case], law: str | None = None, samples: int = SAMPLES) -> pd.DataFrame:
    rows = {}
    for name, known, hidden in cases:
        try:
            fitted = fit(known, law, samples=samples)
        except InputError as error:
            print(f"{name} is refused: {error}")
            continue
        forecast, actual = fitted.predict(hidden[["params", "tokens"]]), hidden["loss"].to_numpy()
        rows[name] = {
            "method": f"{fitted.law}, {fitted.model.law.weights}",
            "runs": len(hidden),
            "error": 100 * (forecast["loss"] / actual - 1).abs().mean(),
            "held": ((forecast["low"] <= actual) & (actual <= forecast["high"])).sum(),
            "half_width": 100 * ((forecast["high"] - forecast["low"]) / 2 / forecast["loss"]).mean(),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def summarize(name: str, cases: list[Case], samples: int = SAMPLES, show: bool = False) -> None:
    ours, standard = score(iter(cases), samples=samples), score(iter(cases), "chinchilla", 20)
    if show:
        print(ours.assign(standard=standard["error"]).round(2).to_string())
    print(
        f"{name} ({len(ours)} tables): error {ours['error'].mean():.2f}% (standard {standard['error'].mean():.2f}%),"
        f" worst {ours['error'].max():.2f}%; covered {ours['held'].sum()} of {ours['runs'].sum()}; half-width "
        f"{np.average(ours['half_width'], weights=ours['runs']):.2f}% per run, "
        f"{ours['half_width'].mean():.2f}% per table",
        flush=True,
    )


def simulated(count: int, **law: float) -> list[Case]:
    """Sweeps of 35 runs with 0.5% noise, and three runs at 30 times their compute."""
    known = [sweep(noise=0.005, seed=seed, **law) for seed in range(count)]
    hidden = [sweep([3e20], 3, noise=0.005, seed=count + seed, **law) for seed in range(count)]
    return list(zip(map(str, range(count)), known, hidden, strict=True))


def coefficient_coverage(count: int) -> None:
    designs = {
        "8 runs": ((1e17, 1e19), 4),
        "15 runs": ((1e17, 1e18, 1e19), 5),
        "35 runs": (np.geomspace(1e17, 1e19, 5), 7),
    }
    for name, (budgets, sizes) in designs.items():
        for law in ("chinchilla", None):
            fits = [fit(sweep(budgets, sizes, 0.005, seed), law, samples=SAMPLES) for seed in range(count)]
            held = {
                key: np.mean([f.intervals[key][0] <= TRUE[key] <= f.intervals[key][1] for f in fits]) for key in TRUE
            }
            shares = ", ".join(f"{key} {share:.0%}" for key, share in held.items())
            print(f"{name}, {law or 'default'}: {np.mean(list(held.values())):.0%} ({shares})", flush=True)


def best_size_coverage(folder: Path) -> None:
    """The size recommended from runs of 1/30 of the compute, beside the minima of the largest IsoFLOP curves."""
    for name, runs in whole_tables(folder).items():
        if name == "llama3" or "tuned_short" in name:
            fitted = fit(cut(name, runs, 30)[1], samples=SAMPLES)
            for _, found in fit(runs, "isoflop").points.tail(2).iterrows():
                run = fitted.for_budget(found["flops"])
                ends = "{:.3g} to {:.3g}".format(*run.params_range)
                print(f"{name} at {run.flops:.2g}: {run.params:.3g} ({ends}), found {found['params']:.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the published tables, with the standard cuts in forecast/")
    parser.add_argument("--sweeps", type=int, default=100, help="simulated sweeps of each kind")
    arguments = parser.parse_args()
    folder = arguments.folder
    summarize("standard cuts", list(standard_cuts(folder)), samples=1000, show=True)
    for factor in (10, 100):
        summarize(f"cut at 1/{factor}", [cut(name, runs, factor) for name, runs in whole_tables(folder).items()])
    summarize("other validation sets", list(other_losses(folder)))
    summarize("mistuned sweeps", list(mistuned(folder)))
    best_size_coverage(folder)
    if arguments.sweeps:
        summarize("simulated, additive", simulated(arguments.sweeps))
        summarize("simulated, coupled", simulated(arguments.sweeps, A=3e4, B=3e5, alpha=0.6, beta=0.62, kappa=0.5))
        coefficient_coverage(arguments.sweeps)


if __name__ == "__main__":
    main()
