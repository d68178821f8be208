"""A whole fit of Chinchilla's 240 points, with backtests and 1,000 bootstrap samples, beside one by `chinchilla`.

    python -m benchmarks.fit chinchilla_epoch.csv --peer PYTHON

PYTHON is that of an environment with the `chinchilla` package. Both sides get one core, and imports are not timed.
The peer gets ever finer grids of starts, and is timed on the first with which it reaches the same optimum.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd

from scaling.laws import fit

PEER = """
import json, sys, time
import numpy as np
from chinchilla import Chinchilla
from chinchilla._metrics import log_huber

ranges = dict(e=(-1, 1), a=(0, 25), b=(0, 25), alpha=(0, 2), beta=(0, 2))  # Hoffmann et al.'s
grid = {name: np.linspace(*ends, int(sys.argv[2])) for name, ends in ranges.items()}
loss = lambda observed, predicted: float(sys.argv[3]) * log_huber(observed, predicted, delta=1e-3)
peer = Chinchilla(sys.argv[1], param_grid=grid, loss_fn=loss, log_level=50)
peer.visualizer.optim = lambda *args, **kwargs: None  # its plot is no part of the fit
wall, cpu = time.perf_counter(), time.process_time()
peer.fit(parallel=False)
times = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
print(json.dumps(times | {name: float(getattr(peer, name)) for name in ("E", "alpha", "beta")}))
"""


def ours(runs: pd.DataFrame) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = fit(runs, "chinchilla", samples=1000).to_dict()
    return {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu, **result["coefficients"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--loss-scale", type=float, default=1, help="240 turns the peer's mean loss into a sum")
    arguments = parser.parse_args()
    runs = pd.read_csv(arguments.table).nsmallest(240, "loss")[["params", "tokens", "flops", "loss"]]
    with tempfile.TemporaryDirectory() as folder:
        runs.set_axis(["N", "D", "C", "loss"], axis=1).to_csv(Path(folder, "df.csv"), index=False)
        for per_axis in range(2, 6):
            command = [arguments.peer, "-c", PEER, folder, str(per_axis), str(arguments.loss_scale)]
            peer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
            repeats = [ours(runs) for _ in range(3)]
            gap = max(abs(peer[name] - repeats[0][name]) for name in ("E", "alpha", "beta"))
            print(f"{per_axis**5} starts: E, alpha and beta within {gap:.1e} of ours")
            for clock in ("wall", "cpu"):
                own = statistics.median(repeat[clock] for repeat in repeats)
                print(f"  {clock}: peer {peer[clock]:.2f} s, ours {own:.2f} s, {peer[clock] / own:.1f}x", flush=True)
            if gap < 1e-3:
                break


if __name__ == "__main__":
    main()
