"""Times the training step beside compiled PyTorch: the same GPT-2 model, AdamW with clipping, and precision.

The sides take turns, and each figure is the median of the rounds. Compiling is left out of the time.

    python benchmarks/step.py --peer PYTHON_WITH_TORCH_AND_TRANSFORMERS [SHAPE]...
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from scaling import hosts
from scaling.backend import describe_devices
from scaling.config import Execution
from scaling.recipe import Recipe
from scaling.shapes import build_model
from scaling.train.bench import StepTimer

FIELDS = ("layers", "width", "heads", "context", "vocab", "batch")
SHAPES = {"tiny": "2,64,2,128,1024,32", "small": "4,256,4,256,8192,16", "124M": "12,768,12,512,50304,2"}


@contextlib.contextmanager
def peer(python: str, settings: dict) -> Iterator[Callable[[int], float]]:
    command = [python, str(Path(__file__).with_name("torch_peer.py")), json.dumps(settings)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def tokens_per_second(steps: int) -> float:
            print(steps, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield tokens_per_second


def compare(name: str, python: str, implementations: list[str], precision: str = "auto", rounds: int = 5) -> None:
    shape = dict(zip(FIELDS, map(int, SHAPES.get(name, name).split(",")), strict=True))
    model = build_model("gpt2", **{key: shape[key] for key in FIELDS[:-1]})
    ours = StepTimer(model, shape["batch"], Recipe(precision=precision), Execution())
    backend = ours.trainer.model.backend
    shared = shape | {"precision": backend.precision, "device": "cuda" if backend.platform == "gpu" else "cpu"}
    with contextlib.ExitStack() as stack:
        sides = {"scaling": ours.tokens_per_second}
        sides |= {
            kind: stack.enter_context(peer(python, shared | {"implementation": kind})) for kind in implementations
        }
        for side in sides.values():
            side(2)
        steps = max(1, round(1.5 * ours.tokens_per_second(1) / (shape["batch"] * shape["context"])))
        timings = [{kind: side(steps) for kind, side in sides.items()} for _ in range(rounds)]
    rates = {kind: [timing[kind] for timing in timings] for kind in sides}
    medians = {kind: statistics.median(values) for kind, values in rates.items()}
    print(f"{name}, {backend.precision}, jax {jax.__version__}, {describe_devices()}")
    for kind, values in rates.items():
        share = ours.mfu(medians[kind])
        print(f"  {kind:13}{medians[kind]:10,.0f} tokens/s ({min(values):,.0f} to {max(values):,.0f}), MFU {share:.0%}")
    print(f"  {medians['scaling'] / max(medians[kind] for kind in implementations):.2f}× the faster peer", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=f"{', '.join(SHAPES)}, or {','.join(FIELDS)}")
    parser.add_argument("--peer", default=sys.executable)
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    hosts.connect()
    for chosen in arguments.shapes:
        compare(chosen, arguments.peer, ["transformers", "plain"], arguments.precision)
