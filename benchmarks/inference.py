"""Times scoring beside lm-evaluation-harness, and decoding beside `transformers`, on the same requests.

The sides take turns, and each figure is the median of the rounds. Both times include tokenizing and leave out loading.
Our first call is shown apart: it compiles, or reads the compilation cache. `--cold` starts from an empty one.

    python benchmarks/inference.py --data FOLDER_OF_TASKS --peer PYTHON_WITH_TORCH_AND_LM_EVAL [WORK]...
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from scaling.backend import describe_devices
from scaling.evaluate import Evaluation, Protocol, load_task
from scaling.evaluate.prompts import text_pairs
from scaling.inference import LanguageModel, load

SCORING = {"lambada": ("lambada_openai", 0, False), "arc": ("arc_easy", 5, False), "sst2": ("sst2", 16, True)}
DECODING = {"batch1": (1, 1), "batch16": (16, 1), "beams4": (1, 4)}  # prompts, beams


def make_job(work: str, options: argparse.Namespace) -> dict:
    name, shots, fixed = SCORING.get(work, SCORING["lambada"])
    evaluation = Evaluation(
        load_task(name), Protocol(shots=shots, fixed_shots=fixed, limit=options.requests), options.data
    )
    if work in DECODING:
        count, beams = DECODING[work]
        prompts = [" ".join(item.prompts[0].split()[:16]) for item in evaluation.items[:count]]
        return {"prompts": prompts, "max_tokens": options.tokens, "beams": beams}
    (drawn,) = evaluation.drawn.values()
    pairs = [
        pair
        for item, shots in zip(evaluation.items, drawn, strict=True)
        for pair in text_pairs(evaluation.task, item, shots)
    ]
    return {"pairs": pairs[: options.requests]}


def run_ours(model: LanguageModel, job: dict) -> tuple[float, list]:
    start = time.perf_counter()
    if "pairs" in job:
        answer = [logprob for logprob, _ in model.loglikelihood(job["pairs"])]
    else:
        answer = [generation.tokens for generation in model.generate(**job)]
    return time.perf_counter() - start, answer


def compare(work: str, model: LanguageModel, peer: subprocess.Popen, options: argparse.Namespace) -> None:
    def run_peer(job: dict) -> tuple[float, list]:
        print(json.dumps(job), file=peer.stdin, flush=True)
        return json.loads(peer.stdout.readline())

    job = make_job(work, options)
    first, answer = run_ours(model, job)
    theirs = job | {"batch": options.peer_batch} if work in SCORING else job
    run_peer(theirs | ({"pairs": job["pairs"][:2]} if work in SCORING else {"max_tokens": 2}))
    rounds = [(run_ours(model, job), run_peer(theirs)) for _ in range(options.rounds)]
    times, expected = [[side[0] for side in sides] for sides in zip(*rounds, strict=True)], rounds[0][1][1]
    if work in SCORING:
        print(
            f"{work}: {len(answer)} requests, which differ by at most {np.abs(np.subtract(answer, expected)).max():.1e}"
        )
    else:
        same = sum(ours == other[: len(ours)] for ours, other in zip(answer, expected, strict=True))
        print(f"{work}: {sum(map(len, answer))} tokens, the same for {same} of {len(answer)} prompts")
    for side, seconds in zip(("scaling", "peer"), times, strict=True):
        print(f"  {side:9}{statistics.median(seconds):7.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    print(
        f"  {statistics.median(times[1]) / statistics.median(times[0]):.2f}×; our first call took {first:.2f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("works", nargs="*", default=[*SCORING, *DECODING], help=", ".join([*SCORING, *DECODING]))
    parser.add_argument("--data", required=True)
    parser.add_argument("--peer", default=sys.executable)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--cold", action="store_true")
    for name, default in {"requests": 96, "tokens": 64, "rounds": 3, "peer-batch": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        if options.cold:
            jax.config.update("jax_compilation_cache_dir", empty)
        start = time.perf_counter()
        model = load(options.model, options.dtype)
        print(f"{options.model}, {options.dtype}, jax {jax.__version__}, {describe_devices()}")
        print(f"loaded in {time.perf_counter() - start:.1f} s")
        device = "cuda" if model.backend.platform == "gpu" else "cpu"
        command = [
            options.peer,
            str(Path(__file__).with_name("inference_peer.py")),
            options.model,
            options.dtype,
            device,
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
            print(json.dumps({"pairs": [["a", " b"]], "batch": 1}), file=peer.stdin, flush=True)
            peer.stdout.readline()  # it has loaded, and leaves the CPU to us
            for work in options.works:
                compare(work, model, peer, options)


if __name__ == "__main__":
    main()
