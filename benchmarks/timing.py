"""What every benchmark shares: sides that take turns, medians with their spread, peers, and the machine's ceilings."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
_PAUSE = 0.2  # seconds between turns, in which the last side's threads stop spinning
# In a small process between, since a child's peak memory starts at its parent's.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)
"""


def parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    made.add_argument("--peer", default=sys.executable, help="a Python interpreter with the baseline's packages")
    made.add_argument("--data", type=Path, default=os.environ.get("SCALING_TEST_DATA"), help="the test data folder")
    made.add_argument("--rounds", type=int, default=3)
    return made


def timed(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def take_turns(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            time.sleep(_PAUSE)
            figures[name].append(side())
    return figures


def spread(values: Sequence[float]) -> str:
    middle = statistics.median(values)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    return f"{middle:,.{digits}f}" + f" ({min(values):,.{digits}f} to {max(values):,.{digits}f})" * (len(values) > 1)


def show(title: str, figures: Mapping[str, Sequence[float]], unit: str) -> None:
    """The first side is ours. Beside each other one stands how many times as good ours is."""
    print(title)
    ours = statistics.median(next(iter(figures.values())))
    for number, (name, values) in enumerate(figures.items()):
        ratio = ours / statistics.median(values)
        against = f"; scaling is {ratio if unit.endswith('/s') else 1 / ratio:.2f}× as good" if number else ""
        print(f"  {name:28}{spread(values)} {unit}{against}", flush=True)


@contextlib.contextmanager
def peer(python: str, script: str, *arguments: str) -> Iterator[Callable[[Any], Any]]:
    """A script of this folder in the peer's environment. It answers each line of JSON with another."""
    command = [python, str(ROOT / "benchmarks" / script), *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(job: Any) -> Any:
            print(json.dumps(job), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


class Usage(NamedTuple):
    seconds: float
    megabytes: float  # the peak resident memory


def python(*arguments: object) -> Usage:
    """Runs this Python in a process of its own."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return Usage(*map(float, done.stdout.split()))


def command(*arguments: object) -> Usage:
    return python("-m", "scaling", *arguments)


def describe_machine(precision: str = "auto") -> str:
    """With its ceilings: a large matrix product, and one pass over an array far larger than the caches."""
    import jax

    from scaling.devices.backend import choose_backend, describe_devices, peak_flops

    backend, array, total = choose_backend(precision), jax.numpy.ones((2**15, 2**12)), jax.jit(lambda x: x.sum(1))
    reading = array.nbytes / min(timed(lambda: total(array).block_until_ready()) for _ in range(6))
    ceilings = f"{peak_flops(backend) / 1e9:,.0f} GFLOP/s in {backend.precision}, {reading / 1e9:,.0f} GB/s"
    return f"{describe_devices()}, jax {jax.__version__}: {ceilings}"
