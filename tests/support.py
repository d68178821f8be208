"""A tiny study on made-up text, and ways to run it as a user would."""

import contextlib
import json
import logging
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import yaml

from scaling import plugins
from scaling.config import MeshConfig, Part
from scaling.spec.shapes import build_model, published_shape
from scaling.study.folder import StudyFolder

ROOT = Path(__file__).parent.parent
HUNG_SECONDS = 900  # only ends a hang: no test passes or fails by its speed


def published_model(name):
    return build_model(name.partition("-")[0], **published_shape(name))


def prose(documents=120, seed=0, words=150):
    """Made-up words, each of which favours a few successors, so that a tiny model has something to learn."""
    language = random.Random(0)
    lexicon = ["".join(language.choices("abcdefghilmnoprstu", k=language.randint(2, 7))) for _ in range(200)]
    successors = {word: language.sample(lexicon, 4) for word in lexicon}
    chance, texts = random.Random(seed), []
    for _ in range(documents):
        text = [chance.choice(lexicon)]
        while len(text) < words:
            text.append(chance.choice(successors[text[-1]]))
        texts.append(" ".join(text) + ".\n")
    return texts


@contextlib.contextmanager
def own_plugins():
    """Forgets the plug-ins that are defined inside it."""
    before = plugins.loaded()
    try:
        yield
    finally:
        for definition in set(plugins.loaded()) - set(before):
            del plugins._definitions[definition.kind, definition.name]
            for cached in plugins._caches:
                cached.cache_clear()


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_study(folder, **changes):
    """Two runs of one shape, of 30 and 60 steps."""
    write_jsonl(folder / "corpus.jsonl", prose())
    study = {
        "data": {"sources": "corpus.jsonl", "tokenizer": {"vocab": 300}},
        "model": {"preset": "modern", "context": 32},
        "sizes": [{"width": 32, "layers": 1}],
        "tokens": [30 * 256, 60 * 256],
        "train": {"batch_tokens": 256, "precision": "float32"},
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(study | changes, sort_keys=False))
    return folder / "study.yaml"


def start(*arguments, env=None, prefix=(), cwd=None, **options):
    """The command in a process of its own, on one device."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | (env or {})
    command = [*prefix, sys.executable, "-m", "scaling", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, cwd=cwd or ROOT, text=True, **pipes | options)


def finish(process, code=0):
    try:
        output, errors = process.communicate(timeout=HUNG_SECONDS)
    finally:
        process.kill()
    assert code is None or process.returncode == code, errors
    return output, errors


def run(*arguments, code=0, **options):
    return finish(start(*arguments, **options), code)


def exit_code(*arguments):
    """Runs the command in this process, and then undoes its handlers of logs and of SIGTERM."""
    from scaling.cli import main

    logger, handler = logging.getLogger("scaling"), signal.getsignal(signal.SIGTERM)
    level = logger.level
    try:
        with (
            mock.patch("sys.argv", ["scaling", *map(str, arguments)]),
            mock.patch.multiple(logger, handlers=[], propagate=True),
        ):
            main()
    except SystemExit as stop:
        return 1 if isinstance(stop.code, str) else stop.code
    finally:
        logger.setLevel(level)
        signal.signal(signal.SIGTERM, handler)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextlib.contextmanager
def hosts(count, *arguments, env=None):
    job = {"SCALING_COORDINATOR": f"127.0.0.1:{free_port()}", "SCALING_PROCESSES": str(count)} | (env or {})
    processes = [start(*arguments, env=job | {"SCALING_PROCESS_ID": str(rank)}) for rank in range(count)]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def wait_until(condition, *processes):
    deadline = time.monotonic() + HUNG_SECONDS
    while not condition():
        for process in processes:
            assert process.poll() is None or condition(), process.communicate()[1]
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


class Gate(contextlib.AbstractContextManager):
    """Holds a process that has `env` just after it writes a certain file, so that it cannot outrun the test.

    `after` is a pattern for the file's path and the start of its content. A signal to stop opens the gate too.
    A checkpoint is recorded in the background, so training goes on until the next save.
    """

    HOOK = ROOT / "tests/gate"

    def __init__(self, after=r"/checkpoints/\d+-\d+\.json"):
        self._folder = Path(tempfile.mkdtemp(dir=os.environ["XDG_CACHE_HOME"]))
        self.variables = {"SCALING_TEST_GATE": str(self._folder), "SCALING_TEST_GATE_AFTER": after}
        self.env = self.variables | {"PYTHONPATH": f"{self.HOOK}{os.pathsep}{ROOT}"}

    def is_reached(self):
        return (self._folder / "reached").exists()

    def __exit__(self, *_):
        (self._folder / "open").touch()


def run_folders(out):
    folder = StudyFolder(str(out))
    return [folder.run(run.id) for run in folder.read()[1]]


def saved_steps(out):
    return sorted(int(path.name[:9]) for path in Path(out).glob("runs/*/checkpoints/*.json"))


def outcome(out):
    """All that must be the same, bit for bit, however often a sweep was stopped."""
    import numpy as np
    import orbax.checkpoint as ocp

    from scaling.runs import checkpoint

    found = []
    for folder in run_folders(out):
        step, name = checkpoint.saved(folder)[-1]
        reader, path = ocp.PyTreeCheckpointer(), folder.file("checkpoints", name)
        as_numpy = dict.fromkeys(reader.metadata(path).item_metadata.tree, ocp.RestoreArgs(restore_type=np.ndarray))
        state = {key: array.tobytes() for key, array in reader.restore(path, restore_args=as_numpy).items()}
        metrics = [{key: row[key] for key in row.keys() - {"seconds", "mfu"}} for row in folder.metrics()]
        found.append((step, state, metrics, folder.result()["validation"]))
    return found


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


ADAMW, MUON = Part(name="adamw"), Part(name="muon")


def mesh_config(*sizes):
    return MeshConfig(**dict(zip(MeshConfig.model_fields, sizes, strict=True)))
