"""A model before its weights are read."""

from collections.abc import Callable
from dataclasses import dataclass, field

from scaling.config import ModelConfig
from scaling.devices.mesh import Abstract
from scaling.inference.text import Vocabulary
from scaling.model import Params
from scaling.runs.records import Record


@dataclass(frozen=True)
class StoredModel:
    name: str
    config: ModelConfig
    vocabulary: Vocabulary
    digest: str  # changes whenever the weights, the settings or the tokenizer may have
    read: Callable[[Abstract], Params]  # the float32 parameters, with the given shardings
    step: int | None = None
    optimizer: str | None = None  # that pretrained it, if it is a run of ours
    declared: dict[str, Record] = field(default_factory=dict)  # by file: a published model's settings, for its export
