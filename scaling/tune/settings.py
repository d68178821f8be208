"""The settings of a fine-tune, and the rule for its rate. The defaults are GPT-1's (Radford et al., 2018)."""

from typing import Annotated

import pydantic

from scaling.config import Beta, ModelConfig, OptimizerConfig, Precision, Schedule, Seed
from scaling.settings import Count, Fraction, NonNegative, OneOrMany, Positive, Settings


class Finetuning(Settings):
    examples: Count | None = None  # the most to train on, drawn at random from the training split
    epochs: Count = 3
    rate: Annotated[tuple[Positive, ...], OneOrMany] = ()  # of several, the best on held-out training examples
    held_out: Annotated[Beta, pydantic.Field(gt=0)] = 0.1  # the share of the examples that selects among rates
    batch: Count = 32  # examples a step
    aux_weight: NonNegative = 0.5  # λ, of the language-model loss
    dropout: Beta = 0.1
    warmup: Fraction = 0.002  # of the steps
    weight_decay: NonNegative = 0.01
    max_tokens: Annotated[Count, pydantic.Field(ge=8)] | None = None  # of a sequence; by default, the model's context
    from_scratch: bool = False  # the same shape and tokenizer, without pretraining
    precision: Precision = "auto"
    seed: Seed = 0

    def rates(self, model: ModelConfig) -> list[float]:
        """By default GPT-1's rate at its width of 768, and in inverse proportion to the width at any other."""
        return list(dict.fromkeys(self.rate)) or [float(f"{6.25e-5 * 768 / model.width:.3g}")]

    def optimizer(self, model: ModelConfig, rate: float) -> OptimizerConfig:
        # An embedding of unit scale is as many times larger than the matrices.
        embedding_scale = model.width**0.5 if model.init == "fan_in" and not model.tied else 1
        return OptimizerConfig(
            name="adamw",
            rate=rate,
            embedding_rate=rate * embedding_scale,
            head_rate=rate,
            vector_rate=rate,
            weight_decay=self.weight_decay,
            momentum=0,
            beta1=0.9,
            beta2=0.999,
            clip=1,
        )

    def schedule(self, steps: int) -> Schedule:
        warmup = round(self.warmup * steps)
        return Schedule(steps=steps, warmup_steps=warmup, decay="cooldown", decay_steps=steps - warmup, floor=0)
