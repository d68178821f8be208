"""Times scoring beside lm-evaluation-harness, and decoding beside `transformers`, on the same requests.

Both times include tokenizing and leave out loading. Our first call is shown apart: it compiles, or reads the
compilation cache, which `--cold` empties. `--commands` also times each side's whole process, loading included.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable

import jax
import numpy as np

from benchmarks import timing
from scaling.evaluate import Evaluation, Protocol, load_task
from scaling.evaluate.prompts import text_pairs
from scaling.hub.loading import load
from scaling.inference import LanguageModel

# A task and its shots, which `f` fixes for all items; or prompts and beams.
WORKS = ["lambada_openai:0", "arc_easy:5", "sst2:16f", "1:1", "16:1", "1:4"]


def make_job(work: str, options: argparse.Namespace) -> tuple[dict, list[object]]:
    """The requests, and the arguments of our command that does the same, if one does."""
    name, number = work.removesuffix("f").split(":")
    tasks = str(options.data / "tasks")
    if name.isdecimal():
        items = Evaluation(load_task("lambada_openai"), Protocol(limit=name), tasks).items
        prompts = [" ".join(item.prompts[0].split()[:16]) for item in items]
        command = ["generate", options.model, "--prompt", prompts[0], "--max-tokens", options.tokens, "--beams", number]
        return {"prompts": prompts, "max_tokens": options.tokens, "beams": int(number)}, command * (len(prompts) == 1)
    protocol = Protocol(shots=number, fixed_shots=work.endswith("f"), limit=options.requests)
    evaluation, pairs, used = Evaluation(load_task(name), protocol, tasks), [], 0
    for item, shots in zip(evaluation.items, *evaluation.drawn.values(), strict=True):
        if len(pairs) < options.requests:
            pairs, used = pairs + text_pairs(evaluation.task, item, shots), used + 1
    command = ["eval", options.model, "--task", name, "--data", tasks, "--shots", number, "--limit", used]
    return {"pairs": pairs}, command + ["--fixed-shots"] * protocol.fixed_shots


def answer(model: LanguageModel, job: dict) -> list:
    if "pairs" in job:
        return [logprob for logprob, _ in model.loglikelihood(job["pairs"])]
    return [generation.tokens for generation in model.generate(**job)]


def compare(work: str, model: LanguageModel, start_peer: Callable, ask: Callable, options: argparse.Namespace) -> None:
    (job, command), answers = make_job(work, options), {}
    scoring = "pairs" in job
    theirs = job | {"batch": options.peer_batch} if scoring else job

    def ours() -> float:
        return timing.timed(lambda: answers.update(ours=answer(model, job)))

    def peer() -> float:
        seconds, answers["theirs"] = ask(theirs)
        return seconds

    first = ours()
    ask(theirs | ({"pairs": job["pairs"][:2]} if scoring else {"max_tokens": 2}))
    seconds = timing.take_turns({"scaling": ours, "lm-eval" if scoring else "transformers": peer}, options.rounds)
    if scoring:
        agreement = f"{len(job['pairs'])} requests, within {np.abs(np.subtract(*answers.values())).max():.0e}"
    else:
        same = sum(own == other[: len(own)] for own, other in zip(*answers.values(), strict=True))
        agreement = f"{sum(map(len, answers['ours']))} tokens, the same for {same} of {len(job['prompts'])} prompts"
    timing.show(f"{work}: {agreement}; our first call took {first:.2f} s", seconds, "s")

    def our_process() -> float:
        with tempfile.TemporaryDirectory() as out:
            return timing.command(*command, "--dtype", options.dtype, *["--out", out] * scoring).seconds

    def their_process() -> None:
        with start_peer() as fresh:
            fresh(theirs)

    if options.commands and command:
        sides = {f"scaling {command[0]}": our_process, "baseline": lambda: timing.timed(their_process)}
        timing.show(f"{work}, as a whole process", timing.take_turns(sides, 1), "s")


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("works", nargs="*", default=WORKS, help=f"TASK:SHOTS or PROMPTS:BEAMS, as in {' '.join(WORKS)}")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--dtype", default="float32")
    for name in ("cold", "commands"):
        parser.add_argument(f"--{name}", action="store_true")
    for name, default in {"requests": 96, "tokens": 64, "peer-batch": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        if options.cold:
            jax.config.update("jax_compilation_cache_dir", empty)
        model = load(options.model, options.dtype)
        print(f"{options.model} on {timing.describe_machine(options.dtype)}")
        arguments = options.model, options.dtype, "cuda" if model.backend.platform == "gpu" else "cpu"
        start_peer = functools.partial(timing.peer, options.peer, "inference_peer.py", *arguments)
        with start_peer() as ask:
            ask({"pairs": [["a", " b"]], "batch": 1})  # it has loaded, and leaves the CPU to us
            for work in options.works:
                compare(work, model, start_peer, ask, options)


if __name__ == "__main__":
    main()
