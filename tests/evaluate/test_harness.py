"""Agreement with lm-evaluation-harness on real data."""

import gzip
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from scaling.evaluate import load_task
from scaling.hub.export import write_model
from scaling.hub.loading import load
from scaling.study.eval_command import evaluate
from tests.evaluate.test_evaluation import saved_items, write_task
from tests.inference.tiny import ONE_DEVICE, tiny

FILES = {
    "lambada_openai": "lambada/lambada_openai.yaml",
    "wikitext": "wikitext/wikitext.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "piqa": "piqa/piqa.yaml",
    "arc_easy": "arc/arc_easy.yaml",
    "winogrande": "winogrande/default.yaml",
    "nq_open": "nq_open/nq_open.yaml",
    **{name: f"super_glue/{name}/default.yaml" for name in ("copa", "boolq", "cb")},
    **{name: f"glue/{name}/default.yaml" for name in ("sst2", "cola", "rte", "mrpc")},
    **{name: f"arithmetic/{name}.yaml" for name in ("arithmetic_2da", "arithmetic_3da", "arithmetic_2dm")},
    **{name: f"unscramble/{name}.yaml" for name in ("cycle_letters", "reversed_words")},
}
FEW_SHOT = ("arc_easy", "winogrande", "sst2", "arithmetic_2da")


def wikitext_sample(shared_data, folder):
    """The two shortest articles, as our lines and as the harness's pages."""
    with gzip.open(shared_data / "tasks/wikitext2_raw/test.jsonl.gz") as file:
        whole = "".join(json.loads(line)["text"] or " \n" for line in file)
    pages = sorted(re.split(r"\n(?= = [^=].* = \n \n)", whole)[1:], key=len)[:2]
    lines = [f"{line}\n" if line.strip() else "" for page in pages for line in page.split("\n")]
    (folder / "wikitext").mkdir()
    (folder / "wikitext/test.jsonl").write_text(
        "".join(json.dumps({"text": line}) + "\n" for line in [*lines, " = End = \n"])
    )
    (folder / "pages.jsonl").write_text("".join(json.dumps({"page": page}) + "\n" for page in pages))
    return folder, {"test": str(folder / "pages.jsonl")}


@pytest.mark.parametrize(
    ("published", "limit"),
    [(None, 4), pytest.param("openai-community/gpt2", 16, marks=pytest.mark.slow)],
    ids=["tiny", "gpt2"],
)
def test_every_shared_task_agrees_item_by_item(ask_peer, shared_data, tmp_path, published, limit):
    if published:
        folder = huggingface_hub.snapshot_download(
            published, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"]
        )
    else:
        write_model(tiny("gpt2", context=2048).model.stored, folder := str(tmp_path / "model"))
    model, cases, results = load(folder, mesh=ONE_DEVICE), [], []
    for name, shots in [*((name, 0) for name in FILES), *((name, 2) for name in FEW_SHOT)]:
        task, data = load_task(name), shared_data / "tasks"
        paths = (data / (task.data.folder or name)).iterdir()
        files = {
            split: str(path) for path in paths if (split := path.name.split(".")[0]) in (task.split, shots and "train")
        }
        if task.text:
            data, files = wikitext_sample(shared_data, tmp_path)
        count = 2 if task.text else limit
        generation = {"max_gen_toks": task.max_tokens} if task.generates and "acc" not in task.metrics else None
        cases.append(
            {
                "task": name,
                "file": FILES[name],
                "files": files,
                "shots": shots,
                "limit": count,
                "generation": generation,
            }
        )
        results += evaluate(model, name, data=data, shots=shots, limit=count, out=tmp_path / "out")
    (tmp_path / "tasks").mkdir()
    question = {"model": folder, "cases": cases, "scratch": str(tmp_path / "tasks")}
    answers = ask_peer(Path(__file__).with_name("harness_peer.py"), question)
    for case, result, (metrics, items) in zip(cases, results, answers, strict=True):
        ours, shared = saved_items(result.saved[0]), metrics.keys() & result.metrics.keys()
        assert shared and {key: result.metrics[key] for key in shared} == pytest.approx(
            {key: metrics[key] for key in shared}, rel=1e-4
        )
        if result.task == "wikitext":
            totals = np.bincount([window["document"] for window in ours], [window["logprob"] for window in ours])
            np.testing.assert_allclose(totals, [responses[0] for _, responses in items], rtol=1e-5)
            continue
        worst = 0
        for item, (requests, responses) in zip(ours, items, strict=True):
            assert set(np.atleast_1d(item["prompt"])) == {request[0] for request in requests}, result.task
            if case["generation"]:
                # Beside a byte that is no character, `transformers` replaces the whole characters of its run too.
                theirs = ".*".join(map(re.escape, re.split("\ufffd+", responses[0].strip())))
                assert re.fullmatch(theirs, item["generation"].strip(), re.DOTALL), result.task
            else:
                worst = max(worst, np.abs(np.subtract(item["logprobs"], [found[0] for found in responses])).max())
                assert item["is_greedy"] == [found[1] for found in responses], result.task
        print(f"{result.task}, {result.shots} shots: {len(items)} items differ by at most {worst:.1e}")
        assert worst < 2e-3, result.task


@pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs the extra: pip install '.[lm-eval]'")
def test_the_harness_runs_our_model(tmp_path):
    (ours, _), model = write_task(tmp_path), tiny("modern").model
    write_model(model.stored, tmp_path / "model")
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "validation.jsonl")}}}
    task = {"task": "pick", "test_split": "test", "output_type": "multiple_choice", "doc_to_text": "{{q}}:"}
    task |= data | {"doc_to_choice": "{{[a, b]}}", "doc_to_target": "label", "metric_list": [{"metric": "acc"}]}
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/pick.yaml").write_text(json.dumps(task))
    # In a process of its own, since the hub's library stays offline once it is imported so.
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "scaling.evaluate.harness", "--model", "scaling", "--tasks", "pick"]
    command += ["--model_args", f"pretrained={tmp_path}/model", "--include_path", tmp_path / "tasks"]
    subprocess.run([*command, "--output_path", tmp_path / "theirs"], env=os.environ | offline, check=True)
    found = json.loads(next((tmp_path / "theirs").rglob("results*.json")).read_text())
    (expected,) = evaluate(model, ours, out=tmp_path / "out")
    scores = found["results"]["pick"]
    assert (scores["acc,none"], scores["acc_stderr,none"]) == pytest.approx(
        (expected.metrics["acc"], expected.stderr["acc"])
    )
