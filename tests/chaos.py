"""Kills a sweep at random moments, and checks that it ends as an unbroken one does.

python -m tests.chaos KILLS
"""

import collections
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.support import contents, finish, outcome, run, run_folders, start, wait_until, write_study


def kill_repeatedly(folder, kills, seed):
    """A third of the kills come at any time from the start, a third during training, and a third during a save."""
    data = {"sources": "corpus.jsonl", "tokenizer": {"vocab": 300}, "max_epochs": 10}
    lengths = [(100 + 10 * number) * 256 for number in range(2 + kills // 6)]
    study = write_study(folder, tokens=lengths, data=data, execution={"save_every": 20})
    began = time.monotonic()
    run("sweep", study, "--out", folder / "unbroken")
    longest_wait = min(4, (time.monotonic() - began) / 4)
    chance, counts, out, ended = random.Random(seed), collections.Counter(), folder / "broken", {}
    while counts["kills"] < kills:
        moment = ("any", "training", "saving")[counts["kills"] % 3]
        marks = {"any": None, "training": "runs/*/claims/*", "saving": "runs/*/checkpoints/*-tmp"}[moment]
        before = set(out.glob(marks)) if marks else None
        process = start("sweep", study, "--out", out)
        wait_until(lambda: not marks or set(out.glob(marks)) - before or process.poll() is not None)  # noqa: B023
        time.sleep(chance.uniform(0, {"any": longest_wait, "training": 1.5, "saving": 0.05}[moment]))
        process.kill()
        errors = finish(process, code=None)[1]
        assert process.returncode in (0, -9), errors
        counts.update({"kills": 1, moment: 1} if process.returncode else {"sweeps that ended first": 1})
        for path in out.glob("runs/*/result.json"):  # a run that has ended is never touched again
            assert ended.setdefault(path.parent, contents(path.parent)) == contents(path.parent)
        if not process.returncode:
            assert outcome(out) == outcome(folder / "unbroken")
            out = folder / f"broken-{counts['kills']}"
    run("sweep", study, "--out", out)
    assert outcome(out) == outcome(folder / "unbroken")
    assert all(contents(path) == files for path, files in ended.items())
    return {**counts, "runs": len(run_folders(out))}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(kill_repeatedly(Path(scratch), int(sys.argv[1]), seed=1))
