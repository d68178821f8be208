"""Times each command's start-up beside its libraries' imports, and its time and memory at ten times a usual input.

Each is a whole process, with a warm compilation cache. benchmarks.data has `prepare`.
"""

import csv
import json
import random
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import timing
from scaling import api
from scaling.runs import provenance
from scaling.study.folder import StudyFolder
from tests.support import prose, write_jsonl

LIBRARIES = "import typer, rich.table, pydantic.main, yaml, fsspec, jinja2.sandbox, numpy"
TASK = "data: rows\nprompt: '{{text}} is'\nchoices: [good, bad]\nlabel: '{{label}}'"


def simulated_study(folder: Path, runs: int) -> None:
    """An IsoFLOP study with the records of finished runs, whose losses follow a law."""
    (study := folder / "sweep.yaml").write_text(
        f"budgets: [1e17, 3e17, 1e18, 3e18, 1e19]\nsizes_per_budget: 5\nseeds: {runs // 25}\nbracket: 0"
    )
    out, chance = StudyFolder(str(folder / "swept")), random.Random(0)
    code = provenance.Fingerprint(code=provenance.TRAINING).record()
    out.write(plan := api._sweep(study, out.path, (), None, "stop").plan)
    for run in plan.runs:
        place, spec = out.run(run.id), run.spec

        def loss(share: float, run=run) -> float:
            return (1.8 + 480 / run.params**0.35 + 2100 / (share * run.spec.tokens) ** 0.37) * chance.gauss(1, 0.003)

        place.describe({"spec": spec.model_dump(mode="json"), "tokens": "0" * 64, "code": code})
        place.write_metrics(
            [{"step": n, "tokens": spec.tokens * n // 500, "loss": loss(n / 500)} for n in range(1, 501)]
        )
        scores = {"loss": loss(1), "bits_per_byte": 1.0, "loss_by_position": [3.0] * spec.model.context}
        about = {"hardware": "simulated", "precision": "float32", "software": {}}
        place.finish({"status": "done", "validation": {"held_out": scores}, **about})


def inputs(folder: Path, times: int) -> dict[str, list[object]]:
    """Each command's arguments, by its usual input."""
    (folder / "rows").mkdir(parents=True)
    simulated_study(folder, 100 * times)
    for seed, split in enumerate(("train", "validation")):
        with open(folder / f"rows/{split}.csv", "w", newline="") as file:
            rows = [[text.strip(), len(text) % 2] for text in prose(1000 * times, seed, words=8)]
            csv.writer(file).writerows([["text", "label"], *rows])
    (task := folder / "task.yaml").write_text(TASK)
    write_jsonl(folder / "corpus.jsonl", prose(1000 * times))
    model = {"width": 32, "layers": 2, "context": 1024}
    data = {"sources": "corpus.jsonl", "tokenizer": {"vocab": 512}, "held_out_bytes": "20K"}
    (tiny := folder / "tiny.yaml").write_text(json.dumps({"model": model, "tokens": 100_000 * times, "data": data}))
    sweep, swept, out = folder / "sweep.yaml", folder / "swept", ["--out", folder / "out"]
    trained = next(folder.parent.glob("model/runs/*"), None)
    if trained:
        large = {
            "model": {"params": f"{5 * times}M", "context": 16},
            "tokens": 16,
            "data": data,
            "train": {"optimizer": "adamw"},
        }
        (folder / "large.yaml").write_text(json.dumps(large))
        timing.command("train", folder / "large.yaml", "--out", folder / "large")
    return {
        "plan, 100 runs": ["plan", sweep],
        "launch --dry-run, 100 runs": ["launch", sweep, "--on", "tpu-v5e-16", "--out", "gs://bucket/x", "--dry-run"],
        "status, 100 runs": ["status", swept],
        "report, 100 runs": ["report", swept],
        "fit, 100 runs": ["fit", swept, "--budget", "1e22"],
        "train, 100K tokens": ["train", tiny, *out],
        "eval, 1,000 items with 5 shots": ["eval", trained, "--task", task, "--shots", 5, *out],
        "finetune, 1,000 examples": ["finetune", trained, "--task", task, *out],
        "predict, 1,000 rows": ["predict", folder / "out", folder / "rows/validation.csv"],
        "export, 5M parameters": ["export", next(folder.glob("large/runs/*"), None), *out],
        "generate, 100 tokens": [
            "generate",
            "distilbert/distilgpt2",
            "--prompt",
            "1, 2, 3,",
            "--max-tokens",
            100 * times,
        ],
    }


def start_up(folder: Path, rounds: int) -> None:
    def seconds(run: Callable, *arguments: object) -> Callable[[], float]:
        return lambda: run(*arguments).seconds

    starts = (
        (["--help"], "import typer"),
        (["plan", "quickstart"], LIBRARIES),
        (["status", folder / "swept"], LIBRARIES),
    )
    for arguments, imports in starts:
        sides = {"scaling": seconds(timing.command, *arguments), "its imports": seconds(timing.python, "-c", imports)}
        timing.show(arguments[0], timing.take_turns(sides, 3 * rounds), "s")


def main() -> None:
    options = timing.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        inputs(first := Path(scratch, "first"), 1)
        start_up(first, options.rounds)
        timing.command("train", first / "tiny.yaml", "--out", Path(scratch, "model"))
        commands = [inputs(Path(scratch, str(times)), times) for times in (1, 10)]
        print("| command and typical input | seconds | at 10× the input | peak MB | at 10× the input |")
        for name in commands[0]:
            usages = []
            for arguments in (commands[0][name], commands[0][name], commands[1][name]):  # the first fills the caches
                if isinstance(arguments[-1], Path) and arguments[-1].name == "out":
                    shutil.rmtree(arguments[-1], ignore_errors=True)
                usages.append(timing.command(*arguments))
            _, usual, more = usages
            print(
                f"| {name} | {usual.seconds:.1f} | {more.seconds:.1f} | {usual.megabytes:.0f} | {more.megabytes:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
