"""A model before its weights are read, and the ones that runs hold. Reading a run changes nothing in its folder."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from scaling import hosts, provenance, storage
from scaling.config import ModelConfig
from scaling.data.tokenizer import load_tokenizer
from scaling.errors import InputError
from scaling.inference.runner import Abstract
from scaling.inference.text import Vocabulary
from scaling.model import Params
from scaling.records import RunFolder
from scaling.settings import digest_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredModel:
    name: str
    config: ModelConfig
    vocabulary: Vocabulary
    digest: str  # changes whenever the weights, the settings or the tokenizer may have
    read: Callable[[Abstract], Params]  # the float32 parameters, with the given shardings
    step: int | None = None


def kept_steps(run: RunFolder) -> dict[int, str]:
    """The name of the checkpoint at each step."""
    from scaling import checkpoint

    if not (steps := dict(hosts.from_leader(lambda: checkpoint.saved(run)))):
        raise InputError(f"{run.path} has no checkpoint yet")
    return steps


def open_run(run: RunFolder, step: int | None) -> StoredModel:
    from scaling import checkpoint

    spec, steps, description = run.spec(), kept_steps(run), run.description() or {}
    if step is None:
        if (result := run.result()) and result["status"] != "done":
            raise InputError(f"{run.path} {result['status']}; name a step to open it anyway: {list(steps)}")
        step = spec.schedule.steps if result else max(steps)
        if step < spec.schedule.steps:
            log.warning("%s is not finished: this is step %d of %d.", run.path, step, spec.schedule.steps)
    if step not in steps:
        raise InputError(f"{run.path} has no checkpoint at step {step}; it has {', '.join(map(str, steps))}")
    code, name = provenance.code_digests(), steps[step]
    if changed := [file for file, old in description["code"].items() if "/model/" in file and code.get(file) != old]:
        log.warning("%s was trained with another %s, and now runs with today's.", run.path, " and ".join(changed))

    def read(like: Abstract) -> Params:
        try:
            return checkpoint.restore(run, name, {"params": like})["params"]
        except Exception as error:  # Orbax and TensorStore have no error class for damage
            raise InputError(f"the checkpoint {name} of {run.path} does not open: {error!s:.300}") from error

    tokenizer = load_tokenizer(run.path)
    digest = digest_of([description, tokenizer.digest, storage.read_json(run.file("checkpoints", f"{name}.json"))])
    return StoredModel(spec.id, spec.model, Vocabulary.of_run(tokenizer), digest, read, step)
