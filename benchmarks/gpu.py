"""Checks and times the GPU path with no downloads. PyTorch must be installed for the peer.

python -m benchmarks.gpu [--peer PYTHON] [check] [gpt2] [1b] [sweep]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks import step, timing
from scaling.config import Execution
from scaling.data.tokenizer import train_tokenizer
from scaling.devices.backend import choose_backend
from scaling.inference import LanguageModel
from scaling.inference.model_checks import random_params
from scaling.model import Model
from scaling.spec.recipe import Recipe
from scaling.spec.shapes import build_model
from scaling.study.folder import StudyFolder
from scaling.train import bench, doctor

_CACHES = ("JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def check(_: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for found in doctor.examine(folder, "bfloat16"):
            print(f"{found.name}: relative error {found.error:.2g}, {'ok' if found.ok else 'FAILED'}")
    text = argparse.__loader__.get_source("argparse")
    tokenizer = train_tokenizer([text], 1000)
    for preset in ("gpt3", "modern"):
        config = build_model(preset, layers=2, width=256, vocab=1000, context=512)
        timer = bench.StepTimer(config, 8, Recipe(), Execution())
        program = timer.compiled().as_text()
        forward, backward = "__cudnn$fmhaSoftmax" in program, "SoftmaxBackward" in program
        print(f"{preset}: cuDNN attention forward {forward}, backward {backward}")
        params = random_params(timer.trainer.model)
        for dtype in ("float32", "bfloat16"):
            prompts = [text[:40], text[1000:1900]]
            generations = LanguageModel.from_params(config, params, tokenizer, dtype).generate(prompts, max_tokens=32)
            plain, errors = Model(config, doctor.PLAIN), []
            for prompt, generation in zip(tokenizer.encode(prompts), generations, strict=True):
                tokens = np.r_[prompt, generation.tokens]
                with plain.backend.products():
                    logits = jax.jit(plain.hidden)(params, tokens[None])[0, len(prompt) - 1 : -1] @ plain.head(params).T
                expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(logits)), generation.tokens].sum()
                errors.append(abs(generation.logprob / expected - 1))
            print(
                f"{preset}: cached decoding in {dtype} against plain float32, relative error {max(errors):.2g}",
                flush=True,
            )


def gpt2(peer: str) -> None:
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.45"  # the peer shares the card
    step.compare("12,768,12,1024,50304,64", peer, ["plain"])


def billion(_: str) -> None:
    config = build_model("modern", layers=16, width=2048)
    for name, model, batch in (("gpt2", build_model("gpt2", layers=12, width=768), 512), ("modern 1B", config, 256)):
        timer = bench.StepTimer(model, batch, Recipe(), Execution())
        rates = [timer.tokens_per_second(1) for _ in range(5)]
        placement, used = timer.placement, timer.compiled().memory_analysis().temp_size_in_bytes
        print(
            f"{name}, batch {batch}: {np.median(rates):,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f}), "
            f"MFU {timer.mfu(np.median(rates)):.1%}, micro-batch {placement.micro_batch}, "
            f"working memory {used / 1e9:.1f} GB against an estimate of {placement.working_bytes / 1e9:.1f}",
            flush=True,
        )
        del timer


def sweep(python: str, sizes: Sequence[str] = ("1M", "4M", "14M", "50M"), tokens: int = 2**24) -> None:
    """Both sides start cold, and are timed from outside. Only ours reads data, validates and saves."""
    with tempfile.TemporaryDirectory() as folder:
        (study := Path(folder, "study.yaml")).write_text(
            "data: {tokenizer: {vocab: 4096, sample_bytes: 2M}, held_out_bytes: 100K, max_epochs: 100}\n"
            f"model: {{preset: gpt2, context: 512}}\nsizes: [{', '.join(sizes)}]\ntokens: [{tokens}, {2 * tokens}]\n"
            f"train: {{batch_tokens: {tokens // 512}}}"
        )
        os.environ |= {name: f"{folder}/{name}" for name in _CACHES}
        timing.command("prepare", study, "--out", out := f"{folder}/out")
        ours, specs = (
            timing.command("train", study, "--out", out).seconds,
            [r.spec for r in StudyFolder(out).read().runs],
        )
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the card is the peer's now
        backend = choose_backend("auto")

        def one_after_another() -> None:
            with timing.peer(python, "torch_peer.py") as ask:
                for spec in specs:
                    ask([step.peer_job(spec.model, spec.batch, backend, "plain"), spec.schedule.steps])

        seconds = {"scaling": [ours], "PyTorch": [timing.timed(one_after_another)]}
    timing.show(f"{len(specs)} runs of {sizes[0]} to {sizes[-1]} parameters, compiling included", seconds, "s")


if __name__ == "__main__":
    parts = {"check": check, "gpt2": gpt2, "1b": billion, "sweep": sweep}
    parser = timing.parser(__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    if len(arguments.parts) == 1:
        parts[arguments.parts[0]](arguments.peer)
        sys.exit()
    for part in arguments.parts:  # a process each, since JAX keeps the memory that it takes
        subprocess.run([sys.executable, "-m", "benchmarks.gpu", part, "--peer", arguments.peer], check=True)
