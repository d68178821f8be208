"""A whole fit of Chinchilla's 240 points, with backtests and 1,000 bootstrap samples, beside one by `chinchilla`.

Both sides get one core, and imports are not timed.
The peer gets ever finer grids of starts, and is timed on the first with which it reaches the same optimum.
"""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks import timing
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
start = time.process_time()
peer.fit(parallel=False)
times = {"seconds": time.process_time() - start}
print(json.dumps(times | {name: float(getattr(peer, name)) for name in ("E", "alpha", "beta")}))
"""


def ours(runs: pd.DataFrame) -> dict[str, float]:
    start = time.process_time()
    result = fit(runs, "chinchilla", samples=1000).to_dict()
    return {"seconds": time.process_time() - start, **result["coefficients"]}


def theirs(command: list[str]) -> dict[str, float]:
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--table", default="chinchilla_epoch.csv", help="in laws/; its 240 lowest losses are fitted")
    parser.add_argument("--loss-scale", type=float, default=1, help="240 turns the peer's mean loss into a sum")
    arguments = parser.parse_args()
    runs = pd.read_csv(arguments.data / "laws" / arguments.table).nsmallest(240, "loss")[
        ["params", "tokens", "flops", "loss"]
    ]
    with tempfile.TemporaryDirectory() as folder:
        runs.set_axis(["N", "D", "C", "loss"], axis=1).to_csv(Path(folder, "df.csv"), index=False)
        for per_axis in range(2, 6):
            command = [arguments.peer, "-c", PEER, folder, str(per_axis), str(arguments.loss_scale)]
            peer, own = theirs(command), ours(runs)
            if (gap := max(abs(peer[name] - own[name]) for name in ("E", "alpha", "beta"))) < 1e-3:
                break
        sides = {"scaling": lambda: ours(runs)["seconds"], "chinchilla": lambda: theirs(command)["seconds"]}
        title = f"{len(runs)} runs; from {per_axis**5} starting points, E, alpha and beta are within {gap:.1e} of ours"
        timing.show(title, timing.take_turns(sides, arguments.rounds), "CPU seconds")


if __name__ == "__main__":
    main()
