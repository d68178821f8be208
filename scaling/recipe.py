"""The rules that give a run its optimizer, batch and schedule where the study doesn't."""

import math
from typing import Self

import pydantic

from scaling.accounting import count_parameters
from scaling.config import Beta, Decay, ModelConfig, OptimizerConfig, OptimizerName, Precision, Schedule, Seed
from scaling.errors import InputError
from scaling.settings import Count, Fraction, NonNegative, Positive, Settings


class Recipe(Settings):
    """The `train` section of a study. What is left unset follows from each run's size and length."""

    optimizer: OptimizerName | None = None
    rate: Positive | None = None
    rate_scale: Positive = 1.0  # multiplies every rate
    embedding_rate: Positive | None = None
    head_rate: Positive | None = None
    vector_rate: Positive | None = None
    weight_decay: NonNegative | None = None
    momentum: Beta = 0.95
    beta1: Beta = 0.9
    beta2: Beta | None = None
    clip: Positive = 1.0
    batch_tokens: Count | None = None
    schedule: Decay | None = None
    warmup: Fraction | None = None  # of the steps
    cooldown: Fraction | None = None  # of the steps
    floor: Fraction | None = None  # of the peak rate
    precision: Precision = "auto"
    seed: Seed = 0

    @pydantic.model_validator(mode="after")
    def _check_phases(self) -> Self:
        if (self.warmup or 0) + (self.cooldown or 0) > 1:
            raise ValueError("warmup and cooldown are shares of the run, and together they exceed 1")
        return self


def _given(value: float | None, rule: float) -> float:
    # Four digits, so that a run's id does not hang on the last bit of a power.
    return float(f"{rule:.4g}") if value is None else value


def _optimizer_name(recipe: Recipe, model: ModelConfig) -> OptimizerName:
    return recipe.optimizer or ("muon" if model.init == "fan_in" else "adamw")


def choose_batch(recipe: Recipe, model: ModelConfig, tokens: float) -> int:
    """Sequences a step: Step Law's 0.58 D^0.571 tokens (Li et al., 2025), to the nearest power of two."""
    if recipe.batch_tokens is None:
        return 2 ** max(0, round(math.log2(0.58 * tokens**0.571 / model.context)))
    if recipe.batch_tokens % model.context:
        raise InputError(
            f"train.batch_tokens ({recipe.batch_tokens}) must be a multiple of model.context ({model.context})"
        )
    return recipe.batch_tokens // model.context


def choose_optimizer(recipe: Recipe, model: ModelConfig, batch: int) -> OptimizerConfig:
    name = _optimizer_name(recipe, model)
    # A power law through GPT-3's table of rates.
    adam_rule = min(1e-2, 6e-4 * (count_parameters(model).total / 125e6) ** -0.31)
    rule = 0.02 if name == "muon" else adam_rule
    rate = _given(recipe.rate, rule)
    if model.init == "fan_in":
        # As in μP: the unit-scale embedding keeps its rate at any width, and the head's falls with its fan-in.
        embedding, head, vector = 0.1, 0.5 / model.width, 0.01
    else:
        embedding = head = vector = adam_rule
    # A given `rate` moves the other three along with it.
    rates = {
        "rate": rate,
        "embedding_rate": _given(recipe.embedding_rate, embedding * rate / rule),
        "head_rate": _given(recipe.head_rate, head * rate / rule),
        "vector_rate": _given(recipe.vector_rate, vector * rate / rule),
    }
    return OptimizerConfig(
        name=name,
        **{key: value * recipe.rate_scale for key, value in rates.items()},
        weight_decay=_given(recipe.weight_decay, 0.01 if name == "muon" else 0.1),
        momentum=recipe.momentum,
        beta1=recipe.beta1,
        # Small batches need the longer memory (Porian et al., 2024).
        beta2=_given(recipe.beta2, 0.99 if batch * model.context < 2**18 else 0.95),
        clip=recipe.clip,
    )


def choose_schedule(recipe: Recipe, model: ModelConfig, steps: int) -> Schedule:
    muon = _optimizer_name(recipe, model) == "muon"
    decay = recipe.schedule or ("cooldown" if muon or recipe.cooldown is not None else "cosine")
    if decay == "cosine" and recipe.cooldown is not None:
        raise InputError("train.cooldown goes with `schedule: cooldown`, not with `cosine`")
    warmup_steps = round(steps * _given(recipe.warmup, 0.01 if muon else 0.05))
    cooldown = 1.0 if decay == "cosine" else _given(recipe.cooldown, 0.6)
    return Schedule(
        steps=steps,
        warmup_steps=warmup_steps,
        decay=decay,
        decay_steps=min(steps - warmup_steps, round(steps * cooldown)),
        floor=_given(recipe.floor, 0.1 if decay == "cosine" else 0.0),
    )
