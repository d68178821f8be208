"""The rules that give a run its optimizer, batch and schedule where the study doesn't."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, Self

import pydantic

from scaling import plugins
from scaling.config import Beta, Decay, ModelConfig, OptimizerConfig, Part, Precision, Schedule, Seed
from scaling.errors import InputError
from scaling.io.settings import Count, Fraction, NonNegative, OneOrMany, Positive, Settings
from scaling.spec.counts import count_parameters

Tunable = Literal["rate_scale", "batch_scale", "init_scale", "weight_decay", "warmup", "cooldown"]
Exponent = Annotated[float, pydantic.Field(ge=-2, le=2)]


class Rule(Settings):
    """A setting as a power law of a run's size and length, as a tuning study fits it."""

    value: Positive
    params: Positive = 1  # the size and length at which it has that value
    tokens: Positive = 1
    params_exponent: Exponent = 0
    tokens_exponent: Exponent = 0

    def at(self, params: float, tokens: float) -> float:
        growth = (params / self.params) ** self.params_exponent * (tokens / self.tokens) ** self.tokens_exponent
        return _given(None, self.value * growth)


class Recipe(Settings):
    """The `train` section of a study. What is left unset follows from each run's size and length."""

    rules: Annotated[tuple[str, ...], OneOrMany] = ()  # rules.yaml of tuning studies; later ones win
    optimizer: Annotated[Part, plugins.validator("optimizer")] | None = None
    loss_terms: Annotated[tuple[Annotated[Part, plugins.validator("loss_term")], ...], OneOrMany] = ()
    rate: Positive | None = None
    rate_scale: Positive = 1.0  # multiplies every learning rate
    embedding_rate: Positive | None = None
    head_rate: Positive | None = None
    vector_rate: Positive | None = None
    weight_decay: NonNegative | None = None
    momentum: Beta | None = None
    beta1: Beta | None = None
    beta2: Beta | None = None
    clip: Positive = 1.0
    batch_tokens: Annotated[Count, pydantic.Field(le=10**9)] | None = None
    batch_scale: Annotated[Positive, pydantic.Field(le=1000)] = 1.0  # multiplies the rule's batch
    init_scale: Positive = 1.0
    schedule: Decay | None = None
    warmup: Fraction | None = None  # of the steps
    cooldown: Fraction | None = None  # of the steps
    floor: Fraction | None = None  # of the peak learning rate
    precision: Precision = "auto"
    seed: Seed = 0

    @pydantic.model_validator(mode="after")
    def _check_phases(self) -> Self:
        if (self.warmup or 0) + (self.cooldown or 0) > 1:
            raise ValueError("warmup and cooldown are fractions of the run, and together they exceed 1")
        if len({term.name for term in self.loss_terms}) < len(self.loss_terms):
            raise ValueError("loss_terms names a term twice")
        return self

    def following(self, rules: Mapping[Tunable, Rule], params: float, tokens: float) -> Recipe:
        """With the rules' values for one run, where the study gives none itself."""
        values: dict[str, float] = {
            key: rule.at(params, tokens) for key, rule in rules.items() if key not in self.model_fields_set
        }
        shares = {key: min(1, values[key]) for key in ("warmup", "cooldown") if key in values}
        return self.model_copy(update=values | shares)


def _given(value: float | None, rule: float) -> float:
    # Four digits, so that a run's id does not hang on the last bit of a power.
    return float(f"{rule:.4g}") if value is None else value


def _optimizer(recipe: Recipe, model: ModelConfig) -> Part:
    return recipe.optimizer or Part(name="muon" if model.init == "fan_in" else "adamw")


def choose_batch(recipe: Recipe, model: ModelConfig, tokens: float) -> int:
    """Sequences per step: Step Law's 0.58 D^0.571 tokens (Li et al., 2025), to the nearest power of two."""
    if recipe.batch_tokens is None:
        return 2 ** max(0, round(math.log2(recipe.batch_scale * 0.58 * tokens**0.571 / model.context)))
    if recipe.batch_tokens % model.context:
        raise InputError(
            f"train.batch_tokens ({recipe.batch_tokens}) must be a multiple of model.context ({model.context})"
        )
    return recipe.batch_tokens // model.context


def choose_optimizer(recipe: Recipe, model: ModelConfig, batch: int, steps: float = math.inf) -> OptimizerConfig:
    """A plug-in optimizer gets AdamW's rules."""
    name = (optimizer := _optimizer(recipe, model)).name
    # A power law through GPT-3's table of learning rates.
    adam_rule = min(1e-2, 6e-4 * (count_parameters(model).total / 125e6) ** -0.31)
    usual = 0.02 if name == "muon" else adam_rule
    # Muon's step has a fixed size, so a short run needs a larger one, and a shorter memory.
    rate = _given(recipe.rate, usual * max(1, 6400 / max(25, steps)) ** 0.25 if name == "muon" else usual)
    is_short = name == "muon" and steps < 2000
    if model.init == "fan_in":
        # As in μP: the unit-scale embedding keeps its learning rate at any width, and the head's falls with its fan-in.
        embedding, head, vector = 0.1, 0.5 / model.width, 0.01
    else:
        embedding = head = vector = adam_rule
    # A given `rate` moves the other three along with it.
    moved = recipe.rate / usual if recipe.rate else 1
    rates = {
        "rate": rate,
        "embedding_rate": _given(recipe.embedding_rate, embedding * moved),
        "head_rate": _given(recipe.head_rate, head * moved),
        "vector_rate": _given(recipe.vector_rate, vector * moved),
    }
    return OptimizerConfig(
        name=optimizer,
        **{key: value * recipe.rate_scale for key, value in rates.items()},
        weight_decay=_given(recipe.weight_decay, 0.01 if name == "muon" else 0.1),
        momentum=_given(recipe.momentum, 0.9 if is_short else 0.95),
        beta1=_given(recipe.beta1, 0.8 if is_short else 0.9),
        # Small batches need the longer memory (Porian et al., 2024).
        beta2=_given(recipe.beta2, 0.99 if batch * model.context < 2**18 else 0.95),
        clip=recipe.clip,
    )


def choose_schedule(recipe: Recipe, model: ModelConfig, steps: int, trunk_steps: float | None = None) -> Schedule:
    """In a branched study the warm-up is a share of `trunk_steps`, which depends on the size alone."""
    muon, branched = _optimizer(recipe, model).name == "muon", trunk_steps is not None
    decay = recipe.schedule or ("cooldown" if muon or branched or recipe.cooldown is not None else "cosine")
    if decay == "cosine" and (branched or recipe.cooldown is not None):
        raise InputError(
            f"{'`branched`' if branched else 'train.cooldown'} goes with `schedule: cooldown`, not with `cosine`"
        )
    length = trunk_steps or steps
    # Adam stalls for good after too short a warm-up, however short the run.
    warmup_steps = round(length * _given(recipe.warmup, 0.01 if muon else min(0.25, max(0.05, 200 / length))))
    cooldown = 1.0 if decay == "cosine" else _given(recipe.cooldown, 0.2 if branched else 0.6)
    if branched and warmup_steps > steps * (1 - cooldown):
        warmup_steps = round(steps * (1 - cooldown))  # too short for the trunk, so it is trained alone
    return Schedule(
        steps=steps,
        warmup_steps=warmup_steps,
        decay=decay,
        decay_steps=min(steps - warmup_steps, round(steps * cooldown)),
        floor=_given(recipe.floor, 0.1 if decay == "cosine" else 0.0),
    )
