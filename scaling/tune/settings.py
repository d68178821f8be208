"""The settings of a fine-tune, and the rule for its rate. The defaults are GPT-1's (Radford et al., 2018)."""

from typing import Annotated

import pydantic

from scaling.config import Beta, Precision, Seed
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
