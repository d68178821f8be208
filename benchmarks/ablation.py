"""How often the intervals of `scaling.compare` hold a known multiplier, and how often noise passes for an effect.

python -m benchmarks.ablation [--studies 200] [--published LAWS_FOLDER]
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from scaling.laws import compare
from scaling.laws.ablation import Effect
from tests.laws.sweeps import ablation

CASES = {
    "3 seeds, 4 scales": {},
    "the same, seed effect shared by scales": {"shared": 0.8},
    "2 seeds, 3 scales": {"seeds": 2, "scales": 3},
    "2 seeds, 5 scales, seed effect shared": {"seeds": 2, "scales": 5, "shared": 0.8},
    "3 other seeds for the variant": {"paired": False},
    "IsoFLOP, 2 seeds, 3 budgets": {"design": "isoflop", "seeds": 2, "scales": 3},
    "one size, 1.3 times the FLOPs per token": {"design": "lengths"},
    "1 seed, 5 scales": {"seeds": 1, "scales": 5},
    "1 seed, 5 scales, half the seed effect shared": {"seeds": 1, "scales": 5, "shared": 0.5},
    "3 seeds, 1 scale": {"scales": 1},
}
MULTIPLIERS = (1, 1.3, 5)


def effects_of(seed: int, case: dict) -> list[Effect]:
    """One for each multiplier. They share a baseline, which halves the work."""
    tables = [ablation(each, seed=seed, **case).replace({"variant": {"new": f"{each}x"}}) for each in MULTIPLIERS]
    return compare(pd.concat(tables).drop_duplicates()).effects


def summarize(multiplier: float, effects: Sequence[Effect]) -> str:
    if multiplier == 1:
        trends = np.mean([effect.trend in ("grows", "shrinks") for effect in effects])
        return f"{np.mean([effect.verdict == 'noise' for effect in effects]):.0%} | {trends:.0%}"
    found = f"{np.mean([effect.verdict == 'better' for effect in effects]):.0%} found"
    ends = np.array([each[1:] for effect in effects if (each := effect.multiplier) and each.low])
    if not len(ends):
        return found
    held = np.mean((ends[:, 0] <= multiplier) & (multiplier <= ends[:, 1]))
    return f"{held:.0%} held, ±{np.median(np.sqrt(ends[:, 1] / ends[:, 0])) - 1:.0%}, {found}"


def published(folder: Path) -> str:
    """Real curves, bumps and all: alternate budgets of a sweep play a variant that costs exactly half."""
    porian = pd.read_csv(folder / "porian_isoflop.csv").groupby("experiment")
    effects = []
    for table in (pd.read_csv(folder / "llama3_isoflop.csv"), *(table for _, table in porian)):
        rank = table["flops"].map(lambda flops: float(f"{flops:.3g}")).rank(method="dense")
        for first in (1, 6):
            runs = table.loc[rank.between(first, first + 5), ["params", "flops", "loss"]].dropna()
            halved = rank[runs.index] % 2 == 0
            runs = runs.assign(variant=np.where(halved, "new", "old"), flops=runs["flops"] / (1 + halved))
            # Twin seeds show no noise, so the interval is the allowance for the curve alone.
            effects += compare(pd.concat([runs.assign(seed=0), runs.assign(seed=1)]), baseline="old").effects
    worst = max(abs(effect.multiplier.value / 2 - 1) for effect in effects if effect.multiplier)
    trends = sum(effect.trend != "unclear" for effect in effects)
    return f"{len(effects)} published curves: {summarize(2, effects)}; worst error {worst:.1%}; {trends} false trends"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--published", type=Path, help="the folder of Llama 3's and Porian et al.'s IsoFLOP tables")
    options = parser.parse_args()
    if options.published:
        print(published(options.published))
    print("| study | no effect: called noise | false trend | multiplier 1.3 | multiplier 5 |")
    for name, case in CASES.items():
        by_multiplier = zip(*(effects_of(seed, case) for seed in range(options.studies)), strict=True)
        print(f"| {name} | {' | '.join(map(summarize, MULTIPLIERS, by_multiplier, strict=True))} |", flush=True)


if __name__ == "__main__":
    main()
