"""Checks and times the GPU path in about five minutes, with no downloads. PyTorch must be installed for the peer.

python -m benchmarks.gpu [--peer PYTHON] [check] [gpt2] [1b]
"""

import argparse
import os
import subprocess
import sys
import tempfile

import jax
import numpy as np

from benchmarks import step
from scaling.config import Execution
from scaling.data.tokenizer import train_tokenizer
from scaling.inference import LanguageModel
from scaling.model import Model
from scaling.recipe import Recipe
from scaling.shapes import build_model
from scaling.train import bench, doctor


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
        params = doctor.random_params(timer.trainer.model)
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
        layout, used = timer.layout, timer.compiled().memory_analysis().temp_size_in_bytes
        print(
            f"{name}, batch {batch}: {np.median(rates):,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f}), "
            f"MFU {timer.mfu(np.median(rates)):.1%}, micro-batch {layout.micro_batch}, "
            f"working memory {used / 1e9:.1f} GB against an estimate of {layout.working_bytes / 1e9:.1f}",
            flush=True,
        )
        del timer


if __name__ == "__main__":
    parts = {"check": check, "gpt2": gpt2, "1b": billion}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--peer", default=sys.executable)
    arguments = parser.parse_args()
    if len(arguments.parts) == 1:
        parts[arguments.parts[0]](arguments.peer)
        sys.exit()
    for part in arguments.parts:  # a process each, since JAX keeps the memory that it takes
        subprocess.run([sys.executable, "-m", "benchmarks.gpu", part, "--peer", arguments.peer], check=True)
