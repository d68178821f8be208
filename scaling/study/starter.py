"""A commented study to start from."""

import json
import os

from scaling.config import STDLIB
from scaling.errors import InputError
from scaling.io import storage
from scaling.io.numbers import number
from scaling.laws import chip_flops

_LAPTOP_FLOPS = 1e14  # about an hour on two cores
_TEMPLATE = """\
# `scaling plan` lists this study's runs and their cost, and `scaling sweep --out DIR` trains and reports them.
title: My study

# Training FLOPs per run. Each budget gets an IsoFLOP curve of six model sizes. Together they cost about 9% of your
# {flops} FLOPs, and their scaling law forecasts a run that uses the rest.
budgets: [{budgets}]
# Or replace `budgets` with model sizes and training lengths, to train every combination:
# sizes: [20M, 50M, gpt2]
# tokens: [1B, 2B, 4B]
# branched: true    # runs of one size share their steps until each begins its learning-rate cooldown

data:
  sources: {corpus}   # a file, folder or glob of text, JSON Lines or Parquet, relative to this file
  tokenizer: {{vocab: {vocab}}}
  # max_epochs: 4   # allows repeating data, which distorts a scaling law

model:
  preset: modern    # or gpt1, gpt2, gpt3
  context: {context}

# train: {{rate_scale: 1, weight_decay: 0.01}}   # unset hyperparameters follow each run's size and length

# An ablation compares each variant with the first.
# seeds: 3
# variants:
#   baseline:
#   gelu: {{model.mlp: gelu}}

# Score the best model at each budget zero-shot, few-shot and fine-tuned.
# compare: {{tasks: [continuation], shots: [0, 2], finetune: true}}
"""


def write_starter(path: str, corpus: str | None, chip: str | None, hours: float | None) -> None:
    if (chip is None) != (hours is None):
        raise InputError("--chip and --hours go together, as in --chip h100 --hours 100")
    flops = _LAPTOP_FLOPS if chip is None or hours is None else chip_flops(chip, 1, hours, mfu=0.4)
    if not _LAPTOP_FLOPS <= flops < 1e28:
        raise InputError(f"{hours:g} hours of one {chip} are {flops:.2g} FLOPs; `init` supports 1e14 to 1e28")
    if corpus and storage.is_local(corpus):
        is_relative, corpus = storage.is_local(path) and not os.path.isabs(corpus), storage.absolute(corpus)
        corpus = os.path.relpath(corpus, storage.parent(path)) if is_relative else corpus
    vocab, context = (512, 64) if flops < 1e16 else (8192, 512) if flops < 1e21 else (32768, 2048)
    text = _TEMPLATE.format(
        flops=number(flops, 2),
        budgets=", ".join(number(flops / 10 ** (4 - step / 2), 2) for step in range(5)),
        corpus=json.dumps(f"./{corpus}" if corpus == STDLIB else corpus or STDLIB, ensure_ascii=False),
        vocab=vocab,
        context=context,
    )
    if not storage.create(path, text.encode()):
        raise InputError(f"{path} exists already; name another file")
