"""The time that the default recipe takes to reach the held-out loss of GPT-2 with AdamW in compiled PyTorch.

Both sides have the same depth, width, tokens and precision. The peer trains once at each rate, and its best loss
is the goal. We then train runs of growing length, each from the start, and time the first that reaches the goal
three times. Both times are medians, without compiling and validating.
"""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import timing
from scaling import api
from scaling.data.batches import TrainingRows, ValidationRows
from scaling.data.store import TokenStore
from scaling.devices import hosts
from scaling.devices.backend import choose_backend
from scaling.io import storage
from scaling.spec.counts import count_parameters
from scaling.spec.shapes import build_model
from scaling.study.folder import StudyFolder

CONTEXT, VOCAB = 64, 512
# Layers, width, the peer's tokens, its sequences a step, and its rates. Smaller batches than our rule's suit it better.
SIZES = [(2, 32, 1_000_000, 8, (6e-3, 1.2e-2, 2.4e-2, 4.8e-2)), (3, 96, 2_000_000, 16, (3e-3, 6e-3, 1.2e-2))]


def compare(corpus: str, python: str, work: Path, size: tuple) -> None:
    layers, width, tokens, batch, rates = size
    (study := work / "study.yaml").write_text(
        f"data: {{tokenizer: {{vocab: {VOCAB}, sample_bytes: 4M}}, held_out_bytes: 400K}}\n"
        f"model: {{context: {CONTEXT}, layers: {layers}, width: {width}}}"
    )
    folder, lengths = StudyFolder(str(work / str(width))), [round(tokens / 2 ** (n / 4)) for n in range(16, -1, -1)]
    given = {"corpus": [corpus], "settings": {"tokens": lengths}}
    api.prepare(study, folder.path, **given)
    runs = folder.read().runs
    store = TokenStore.open(folder.tokens(runs[0].spec.data))
    held_out = ValidationRows(store, store.validation["held_out"], CONTEXT)
    train = TrainingRows(store, None, CONTEXT, 0).read(np.arange(tokens // CONTEXT // batch * batch))
    np.savez(
        work / "rows.npz", train=train.reshape(-1, batch, 2, CONTEXT), held_out=held_out.read(np.arange(held_out.rows))
    )

    model, backend = (
        build_model("gpt2", layers=layers, width=width, context=CONTEXT, vocab=VOCAB),
        choose_backend("auto"),
    )
    settings = model.model_dump() | {"rows": str(work / "rows.npz"), "rates": rates, "precision": backend.precision}
    settings["device"] = "cuda" if backend.platform == "gpu" else "cpu"
    command = [python, str(Path(__file__).with_name("recipe_peer.py")), json.dumps(settings)]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print(
        f"{layers} layers, width {width} ({count_parameters(model).total:,} parameters as GPT-2), {backend.precision}"
    )
    for rate, (loss, seconds) in zip(rates, found, strict=True):
        print(f"  PyTorch, learning rate {rate:g}: loss {loss:.4f} after {tokens:,} tokens, in {seconds:.1f} s")
    goal, peer_seconds = min(loss for loss, _ in found), statistics.median(seconds for _, seconds in found)
    for run in runs:
        api.train(study, folder.path, runs=[run.id], **given)
        if (loss := folder.loss(run.id)) <= goal:
            times = []
            for _ in range(3):
                storage.remove(folder.run(run.id).path)
                api.train(study, folder.path, runs=[run.id], **given)
                times.append(run.spec.tokens / folder.run(run.id).result()["tokens_per_second"])
            print(f"  scaling: loss {loss:.4f} after {run.spec.tokens:,} tokens, in {timing.spread(times)} s")
            print(f"  {peer_seconds / statistics.median(times):.1f}× sooner", flush=True)
            return
    print(f"  scaling: only reached a loss of {loss:.4f} after the same number of tokens")


if __name__ == "__main__":
    arguments = timing.parser(__doc__).parse_args()
    hosts.connect()
    with tempfile.TemporaryDirectory() as temporary:
        for each in SIZES:
            compare(str(arguments.data / "corpus/books-train-*"), arguments.peer, Path(temporary), each)
