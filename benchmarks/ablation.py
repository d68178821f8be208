"""How often the intervals of `scaling.compare` hold a known multiplier, and how often noise passes for an effect.

python -m benchmarks.ablation [--studies 200]
"""

import argparse

import numpy as np

from scaling.laws import compare
from tests.laws.sweeps import ablation

CASES = {
    "3 seeds, 4 scales": {},
    "the same, luck shared by scales": {"shared": 0.8},
    "2 seeds, 3 scales": {"seeds": 2, "scales": 3},
    "2 seeds, 5 scales, luck shared": {"seeds": 2, "scales": 5, "shared": 0.8},
    "3 other seeds for the variant": {"paired": False},
    "IsoFLOP, 2 seeds, 3 budgets": {"design": "isoflop", "seeds": 2, "scales": 3},
    "one size, 1.3 times the FLOPs a token": {"design": "lengths"},
    "1 seed, 5 scales": {"seeds": 1, "scales": 5},
    "1 seed, 5 scales, half the luck shared": {"seeds": 1, "scales": 5, "shared": 0.5},
    "3 seeds, 1 scale": {"scales": 1},
}


def measure(multiplier: float, studies: int, case: dict) -> str:
    effects = [compare(ablation(multiplier, seed=seed, **case)).effects[0] for seed in range(studies)]
    if multiplier == 1:
        trends = np.mean([effect.trend in ("grows", "shrinks") for effect in effects])
        return f"{np.mean([effect.verdict == 'noise' for effect in effects]):.0%} | {trends:.0%}"
    found = f"{np.mean([effect.verdict == 'better' for effect in effects]):.0%}"
    ends = np.array([each[1:] for effect in effects if (each := effect.multiplier) and each.low])
    if not len(ends):
        return f"{found} found"
    held = np.mean((ends[:, 0] <= multiplier) & (multiplier <= ends[:, 1]))
    return f"{held:.0%} held, ±{np.median(np.sqrt(ends[:, 1] / ends[:, 0])) - 1:.0%}, {found} found"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=200)
    studies = parser.parse_args().studies
    print("| study | no effect: called noise | false trend | multiplier 1.3 | multiplier 5 |")
    for name, case in CASES.items():
        print(
            f"| {name} | {' | '.join(measure(multiplier, studies, case) for multiplier in (1, 1.3, 5))} |", flush=True
        )


if __name__ == "__main__":
    main()
