"""Runs lm-evaluation-harness's own task files on local data, in the peer's environment, and prints each item."""

import contextlib
import json
import sys
from pathlib import Path

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

question, answers = json.load(sys.stdin), []
shipped, own = Path(lm_eval.__file__).parent / "tasks", Path(question["scratch"])
with contextlib.redirect_stdout(sys.stderr):
    model = HFLM(question["model"], dtype="float32", device="cpu", batch_size=1)
    for case in question["cases"]:
        local = {
            "include": str(shipped / case["file"]),
            "task": case["task"],
            "dataset_path": "json",
            "dataset_name": None,
        }
        local |= {f"{kind}_split": None for kind in ("training", "validation", "test")}
        local |= {f"{split.replace('train', 'training')}_split": split for split in case["files"]}
        (own / "task.yaml").write_text(json.dumps(local | {"dataset_kwargs": {"data_files": case["files"]}}))
        found = lm_eval.simple_evaluate(
            model,
            tasks=[case["task"]],
            task_manager=TaskManager(include_path=str(own), include_defaults=False),
            num_fewshot=case["shots"],
            limit=case["limit"],
            gen_kwargs=case["generation"],
            bootstrap_iters=0,
        )
        items = [[sample["arguments"], sample["filtered_resps"]] for sample in found["samples"][case["task"]]]
        answers.append([{key.split(",")[0]: value for key, value in found["results"][case["task"]].items()}, items])
print(json.dumps(answers, default=float))
