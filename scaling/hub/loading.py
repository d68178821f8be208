"""Finds a model by what the user typed."""

import os
import re

from scaling.devices import hosts
from scaling.devices.backend import use_compilation_cache
from scaling.errors import InputError
from scaling.hub.published import open_published
from scaling.hub.trained import FINETUNE_RECORD, open_finetuned, open_run
from scaling.inference.language_model import LanguageModel, MeshLike
from scaling.inference.stored import StoredModel
from scaling.io import storage
from scaling.runs.pretrained import StudyRuns
from scaling.runs.records import RunFolder


def open_model(model: storage.PathLike, step: int | None = None) -> StoredModel:
    """Finds a run's folder, a fine-tune's, a folder in the hub's format or a hub name, in that order."""
    hosts.connect()
    name = os.fspath(model)
    if storage.exists(storage.join(name, "run.json")):
        return open_run(RunFolder(storage.absolute(name)), step)
    if step is not None:
        raise InputError(f"only a run's folder has steps, and {name} is none")
    if storage.exists(storage.join(name, FINETUNE_RECORD)):
        return open_finetuned(RunFolder(storage.absolute(name)))
    if StudyRuns(name).is_study():
        raise InputError(f"{name} is a whole study; name one of the folders in {storage.join(name, 'runs')}")
    if storage.exists(name) and not storage.exists(storage.join(name, "config.json")):
        raise InputError(f"{name} is not a model's folder: it has neither run.json nor config.json")
    if not storage.exists(name) and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise InputError(f"the model {name} does not exist")
    return open_published(name)


def load(
    model: storage.PathLike, dtype: str = "float32", *, step: int | None = None, mesh: MeshLike = None
) -> LanguageModel:
    """Opens a run's folder, a hub name or a folder in the hub's format.

    `dtype` is float32, bfloat16 or auto. `step` picks one of a run's kept checkpoints. `mesh` is as in a study,
    such as `{"tensor": 4}`; by default all devices are used.
    """
    use_compilation_cache()
    loaded = LanguageModel(open_model(model, step), dtype, mesh)
    loaded.runner  # noqa: B018
    return loaded
