"""A whole study under a stranger's conditions: an odd folder, Ctrl-C, and a notebook's running event loop."""

import asyncio
import importlib
import os
import signal

import pandas as pd
import pytest

import scaling
from tests.support import prose, write_jsonl, write_study

# Where Ctrl-C arrives: just after the first call of each.
STAGES = [
    ("scaling.data.prepare", "train_tokenizer"),
    ("scaling.data.prepare", "_write_shards"),
    ("scaling.train.pretrain", "training_batch"),
    ("scaling.train.pretrain", "validate_on"),
    ("scaling.evaluate.evaluation", "score_spans"),
    ("scaling.finetuning.training", "place"),
    ("scaling.finetuning.predictor", "place"),
    ("scaling.report.page", "Outputs"),
]


def test_ctrl_c_at_every_stage_leaves_work_that_resumes(tmp_path, monkeypatch):
    compare = {"tasks": "continuation", "limit": 16, "finetune": {"examples": 64, "epochs": 1, "batch": 8}}
    study, out = write_study(tmp_path, tokens=30 * 256, compare=compare), tmp_path / "my results [2]"
    write_jsonl(tmp_path / "corpus.jsonl", prose(200))

    async def in_a_notebook():
        return scaling.sweep(study, tmp_path / "unbroken")

    unbroken = asyncio.run(in_a_notebook())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for module, name in STAGES:
            real, calls = getattr(importlib.import_module(module), name), []

            def interrupted(*arguments, real=real, calls=calls):
                result = real(*arguments)
                if not calls:
                    calls.append(os.kill(os.getpid(), signal.SIGINT))
                return result

            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(f"{module}.{name}", interrupted)
                scaling.sweep(study, out)
    finally:
        signal.signal(signal.SIGINT, before)
    resumed = scaling.sweep(study, out)
    assert list(resumed.runs["loss"]) == list(unbroken.runs["loss"])
    pd.testing.assert_frame_equal(resumed.tasks, unbroken.tasks)
