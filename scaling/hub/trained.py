"""The models that runs and fine-tunes hold. Reading changes no folder."""

import logging
from collections.abc import Callable

from scaling import plugins
from scaling.config import ModelConfig
from scaling.data.tokenizer import saved_tokenizer
from scaling.devices import hosts
from scaling.devices.mesh import Abstract
from scaling.errors import Damaged, InputError
from scaling.inference.model_checks import check_model
from scaling.inference.stored import StoredModel
from scaling.inference.text import Vocabulary
from scaling.io import storage
from scaling.io.settings import digest_of, validate
from scaling.model import Params
from scaling.runs import legacy, provenance
from scaling.runs.records import PLUGIN_COPIES, VERSION, Record, RunFolder

log = logging.getLogger(__name__)
FINETUNE_RECORD = "finetune.json"  # in a fine-tune's folder, what run.json is in a run's


def kept_steps(run: RunFolder) -> dict[int, str]:
    """The name of the checkpoint at each step."""
    from scaling.runs import checkpoint

    if not (steps := dict(hosts.from_leader(lambda: checkpoint.saved(run)))):
        raise InputError(f"{run.path} has no checkpoint yet")
    return steps


def _weights(
    run: RunFolder, name: str, description: Record, vocabulary: Vocabulary
) -> tuple[str, Callable[[Abstract], Params]]:
    """A checkpoint's digest, and its reader."""
    from scaling.runs import checkpoint

    def read(like: Abstract) -> Params:
        try:
            return checkpoint.restore(run, name, {"params": like})["params"]
        except Exception as error:  # Orbax and TensorStore have no error class for damage
            raise InputError(
                f"the checkpoint {name} of {run.path} does not open ({error!s:.300}). {run.start_again}"
            ) from error

    checksums = storage.read_json(run.file("checkpoints", f"{name}.json"))
    return digest_of([description, vocabulary.tokenizer.digest, checksums]), read


def _check_code(folder: RunFolder, config: ModelConfig, description: Record) -> None:
    """Weights mean something only to the code that trained them."""
    if not (before := description.get("model_code")):
        now, before = provenance.package_digests(provenance.FORWARD.traced), description.get("code", {})
        is_same = legacy.is_equivalent(before, provenance.package_digests(" ".join(provenance.TRAINING)))
        if not is_same and (
            changed := [name for name in now if "/model/" in name and before.get(name, now[name]) != now[name]]
        ):
            log.warning(
                "%s was trained with another %s, and now runs with today's.", folder.path, " and ".join(changed)
            )
        return
    files = " and ".join(name for name in before if name.startswith(provenance.PLUGIN))
    if any(part.name not in plugins.defined(kind) for kind, part in config.parts):
        raise InputError(f"the model in {folder.path} needs {files}. Name it with --plugin FILE, or import it")
    changes = (current := provenance.of_model(config)).changes_since(before)
    if any(provenance.PLUGIN in change for change in changes):
        raise InputError(
            f"{folder.path} was trained with another version of {files}, which computes something else. "
            f"Use that version, which is kept in {folder.file(PLUGIN_COPIES)}"
        )
    if changes:
        log.warning(
            "%s was trained with another %s, and now runs with today's.", folder.path, " and ".join(sorted(changes))
        )
    if not before.items() >= current.digests.items():  # the same forward pass may have another cached form
        check_model(config)


def open_run(run: RunFolder, step: int | None) -> StoredModel:
    spec, steps, description = run.spec(), kept_steps(run), run.description() or {}
    if step is None:
        if (result := run.result()) and result["status"] != "done":
            raise InputError(f"{run.path} {result['status']}; name a step to open it anyway: {list(steps)}")
        step = spec.schedule.steps if result else max(steps)
        if step < spec.schedule.steps:
            log.warning("%s is not finished: this is step %d of %d.", run.path, step, spec.schedule.steps)
    if step not in steps:
        raise InputError(f"{run.path} has no checkpoint at step {step}; it has {', '.join(map(str, steps))}")
    _check_code(run, spec.model, description)
    vocabulary = Vocabulary.of_run(saved_tokenizer(run.path))
    if vocabulary.tokenizer.vocab != spec.model.vocab:
        raise Damaged(f"the tokenizer in {run.path} is not the run's own. Restore it from its study's tokens folder.")
    return StoredModel(
        spec.id,
        spec.model,
        vocabulary,
        *_weights(run, steps[step], description, vocabulary),
        step,
        spec.optimizer.name.name,
    )


def describe_model(name: str, config: ModelConfig, vocabulary: Vocabulary, declared: dict[str, Record]) -> Record:
    """What `open_finetuned` needs besides the tokenizer's file and the weights."""
    tokenizer = vocabulary.tokenizer
    return {
        "name": name,
        "config": config.model_dump(mode="json"),
        "tokenizer": {"file": tokenizer.file_name, "special_as_text": tokenizer.special_as_text},
        "vocabulary": {"start": vocabulary.start, "ends": list(vocabulary.ends), "opening": list(vocabulary.opening)},
        "answers_apart": vocabulary.answers_apart,
        "declared": declared,
        **({"model_code": provenance.of_model(config).record()} if plugins.used(config.parts) else {}),
    }


def open_finetuned(folder: RunFolder, trial: int | None = None) -> StoredModel:
    """The model of a fine-tune's folder: that of its selected trial, unless one is named."""
    if not storage.exists(folder.file(FINETUNE_RECORD)):
        raise InputError(f"{folder.path} is not a fine-tune's folder: it has no {FINETUNE_RECORD}")
    description = storage.read_versioned(folder.file(FINETUNE_RECORD), VERSION, ("model", "task"), folder.start_again)
    if trial is None:
        if (result := folder.result()) is None:
            raise InputError(f"the fine-tune in {folder.path} is not finished; run its command again")
        if result["status"] != "done":
            raise InputError(f"the fine-tune in {folder.path} {result['status']}: {result['reason']}")
        trial = result["trial"]
    model, run = description["model"], RunFolder(folder.file("trials", str(trial)))
    path, special = folder.file(model["tokenizer"]["file"]), model["vocabulary"]
    if storage.sha256(path) != description["digests"]["tokenizer"]:
        raise InputError(f"{path} is not the tokenizer that the model was tuned with")
    tokenizer, apart = (
        saved_tokenizer(folder.path, model["tokenizer"]["special_as_text"]),
        model.get("answers_apart", False),
    )
    vocabulary = Vocabulary(tokenizer, special["start"], tuple(special["ends"]), tuple(special["opening"]), apart)
    config, (_, name) = (
        validate(ModelConfig, model["config"], folder.file(FINETUNE_RECORD)),
        max(kept_steps(run).items()),
    )
    _check_code(folder, config, model)
    weights = _weights(run, name, description, vocabulary)
    return StoredModel(model["name"], config, vocabulary, *weights, declared=model.get("declared", {}))
