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

# FLOPs: an IsoFLOP curve of six sizes for each. They cost about 9% of {flops}, and forecast a run of the rest.
budgets: [{budgets}]
# Or give sizes and lengths, for a run of each pair:
# sizes: [20M, 50M, gpt2]
# tokens: [1B, 2B, 4B]
# branched: true    # the lengths of one size share a trunk

data:
  sources: {corpus}   # a file, folder or pattern of text, JSON Lines or Parquet; relative to this file
  tokenizer: {{vocab: {vocab}}}
  # max_epochs: 4   # consent to repeat data, which bends a law

model:
  preset: modern    # or gpt1, gpt2, gpt3
  context: {context}

# train: {{rate_scale: 1, weight_decay: 0.01}}   # what is left out follows from each run's size and length

# Does a change pay? The first variant is the baseline.
# seeds: 3
# variants:
#   baseline:
#   gelu: {{model.mlp: gelu}}

# Score the best model of each budget with no shot, with a few, and fine-tuned.
# compare: {{tasks: [continuation], shots: [0, 2], finetune: true}}
"""


def write_starter(path: str, corpus: str | None, chip: str | None, hours: float | None) -> None:
    if (chip is None) != (hours is None):
        raise InputError("--chip and --hours go together, as in --chip h100 --hours 100")
    flops = _LAPTOP_FLOPS if chip is None or hours is None else chip_flops(chip, 1, hours, mfu=0.4)
    if not _LAPTOP_FLOPS <= flops < 1e28:
        raise InputError(f"{hours:g} hours of one {chip} are {flops:.2g} FLOPs; a study is made for 1e14 to 1e28")
    if corpus and storage.is_local(corpus):
        whole = storage.absolute(corpus)
        corpus = (
            os.path.relpath(whole, storage.parent(path))
            if storage.is_local(path) and not os.path.isabs(corpus)
            else whole
        )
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
