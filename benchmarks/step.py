"""Times the training step beside compiled PyTorch: the same GPT-2 model, AdamW with clipping, and precision.

Compiling is left out of the time. The peer needs torch and transformers.
"""

import functools
import random
import statistics
from collections.abc import Sequence

from benchmarks import timing
from scaling.config import Execution, ModelConfig
from scaling.devices import hosts
from scaling.devices.backend import Backend
from scaling.spec.recipe import Recipe
from scaling.spec.shapes import build_model
from scaling.train.bench import StepTimer

FIELDS = ("layers", "width", "heads", "context", "vocab", "batch")
SHAPES = {"tiny": "2,64,2,128,1024,32", "small": "4,256,4,256,8192,16", "124M": "12,768,12,512,50304,2"}


def drawn_shapes(seed: int, count: int = 3) -> list[str]:
    choose, shapes = random.Random(seed).choice, []
    for _ in range(count):
        heads, context = choose([2, 3, 4, 6, 8]), choose([64, 96, 192, 384, 512, 1024])
        shape = choose([2, 3, 5, 6]), heads * choose([32, 48, 64]), heads, context, choose([512, 3000, 16000, 32000])
        shapes.append(",".join(map(str, (*shape, choose([2048, 3072, 4096]) // context))))
    return shapes


def peer_job(model: ModelConfig, batch: int, backend: Backend, implementation: str) -> dict:
    """What torch_peer.py is to build."""
    device = "cuda" if backend.platform == "gpu" else "cpu"
    how = {"batch": batch, "precision": backend.precision, "device": device, "implementation": implementation}
    return model.model_dump() | how


def compare(name: str, python: str, implementations: Sequence[str], precision: str = "auto", rounds: int = 5) -> None:
    shape = dict(zip(FIELDS, map(int, SHAPES.get(name, name).split(",")), strict=True))
    model = build_model("gpt2", **{key: shape[key] for key in FIELDS[:-1]})
    ours = StepTimer(model, shape["batch"], Recipe(precision=precision), Execution())
    steps = max(1, round(1.5 * ours.tokens_per_second(1) / (shape["batch"] * model.context)))
    with timing.peer(python, "torch_peer.py") as ask:
        sides = {"scaling": functools.partial(ours.tokens_per_second, steps)}
        for kind in implementations:
            job = peer_job(model, shape["batch"], ours.trainer.model.backend, kind)
            ask([job, 2])
            sides[f"PyTorch, {kind}"] = functools.partial(ask, [job, steps])
        rates = timing.take_turns(sides, rounds)
    timing.show(f"{name}: {ours.mfu(statistics.median(rates['scaling'])):.0%} of the ceiling", rates, "tokens/s")


if __name__ == "__main__":
    parser = timing.parser(__doc__)
    parser.add_argument("shapes", nargs="*", help=f"{', '.join(SHAPES)}, or {','.join(FIELDS)}")
    parser.add_argument("--draw", type=int, default=2027, help="the seed of three more shapes, if none is named")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--against", nargs="+", default=["transformers", "plain"])
    options = parser.parse_args()
    hosts.connect()
    print(timing.describe_machine(options.precision))
    for chosen in options.shapes or [*SHAPES, *drawn_shapes(options.draw)]:
        compare(chosen, options.peer, options.against, options.precision, options.rounds)
