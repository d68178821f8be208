"""Times a whole run beside as many bare steps. It starts, reads data, logs, saves twice, validates and records its end.

Compiling is left out of both.
"""

import itertools
import tempfile
from pathlib import Path

from benchmarks import timing
from scaling import api
from scaling.config import Execution
from scaling.data.store import TokenStore
from scaling.devices import hosts
from scaling.runs.records import RunFolder
from scaling.spec.recipe import Recipe
from scaling.study.folder import StudyFolder
from scaling.train.bench import StepTimer
from scaling.train.pretrain import pretrain

RUNS = {"steps of 83K parameters": (40, 64, 512, 1024, 1500), "steps of 3M parameters": (192, 256, 2048, 2048, 50)}


def compare(
    title: str, folder: Path, rounds: int, width: int, context: int, vocab: int, batch: int, steps: int
) -> None:
    (study := folder / "study.yaml").write_text(
        f"data: {{tokenizer: {{vocab: {vocab}, sample_bytes: 1M}}, held_out_bytes: 4K}}\ntokens: {batch * steps}\n"
        f"model: {{width: {width}, context: {context}}}\ntrain: {{batch_tokens: {batch}}}"
    )
    api.prepare(study, (out := StudyFolder(str(folder / "out"))).path)
    spec, numbers = out.read().runs[0].spec, itertools.count()
    store, execution = TokenStore.open(out.tokens(spec.data)), Execution(save_every=steps // 2)
    bare = StepTimer(spec.model, spec.batch, Recipe(), execution)

    def whole() -> float:
        run = RunFolder(str(folder / str(next(numbers))))
        return spec.tokens / timing.timed(lambda: pretrain(spec, store, run, execution, title))

    whole()
    rates = timing.take_turns({"the run": whole, "bare steps": lambda: bare.tokens_per_second(steps)}, rounds)
    timing.show(f"{steps} {title}", rates, "tokens/s")


if __name__ == "__main__":
    options = timing.parser(__doc__).parse_args()
    hosts.connect()
    for name, shape in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch), options.rounds, *shape)
