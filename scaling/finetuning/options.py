"""The settings of a fine-tune, and the rules for a model's size. The defaults are GPT-1's (Radford et al., 2018)."""

from typing import Annotated

import pydantic

from scaling import plugins
from scaling.config import Beta, ModelConfig, OptimizerConfig, Part, Precision, Schedule, Seed
from scaling.io.settings import Count, Fraction, NonNegative, OneOrMany, Positive, Settings


class Finetuning(Settings):
    examples: Count | None = None  # the most to train on, drawn at random from the training split
    epochs: Count = 3
    rate: Annotated[tuple[Positive, ...], OneOrMany] = ()  # of several, the best on held-out training examples
    held_out: Annotated[Beta, pydantic.Field(gt=0)] = 0.1  # the share of the examples that selects among learning rates
    batch: Count = 32  # examples per step
    aux_weight: NonNegative = 0.5  # λ, of the language-model loss
    dropout: Beta | None = None
    optimizer: Part | None = None
    warmup: Fraction = 0.002  # of the steps
    weight_decay: NonNegative = 0.01
    max_tokens: Annotated[Count, pydantic.Field(ge=8)] | None = None  # of a sequence; by default, the model's context
    from_scratch: bool = False  # the same shape and tokenizer, without pretraining
    precision: Precision = "auto"
    seed: Seed = 0

    @property
    def parts(self) -> list[tuple[str, Part]]:
        return [("optimizer", self.optimizer)] if self.optimizer else []

    def for_model(self, model: ModelConfig, pretrained_with: str | None) -> Finetuning:
        """With the optimizer, the learning rate and the dropout that suit this model, where none is given."""
        optimizer = self.optimizer or Part(
            name="muon" if pretrained_with == "muon" and model.init == "fan_in" else "adamw"
        )
        # Both fall with the width. AdamW's is GPT-1's at its 768, where Muon's moves the weights about as far.
        rate = min(0.04, 0.64 / model.width) if optimizer.name == "muon" else 6.25e-5 * 768 / model.width
        # A narrow model has no capacity to spare: dropout keeps it from learning the task at all.
        dropout = (0.1 if model.width >= 512 else 0.0) if self.dropout is None else self.dropout
        rates = tuple(dict.fromkeys(self.rate)) or (float(f"{rate:.3g}"),)
        return self.model_copy(
            update={"optimizer": plugins.checked("optimizer", optimizer), "rate": rates, "dropout": dropout}
        )

    def optimizer_at(self, rate: float, model: ModelConfig) -> OptimizerConfig:
        # Beside Muon, Adam's learning rates keep about the proportions that they have in pretraining.
        assert self.optimizer, "`for_model` chooses it"
        embedding, head, vector = (5, min(1, 64 / model.width), 0.5) if self.optimizer.name == "muon" else (1, 1, 1)
        return OptimizerConfig(
            name=self.optimizer,
            rate=rate,
            embedding_rate=rate * (embedding if model.init == "fan_in" else head),
            head_rate=rate * head,
            vector_rate=rate * vector,
            weight_decay=self.weight_decay,
            momentum=0.9,
            beta1=0.9,
            beta2=0.999,
            clip=1,
        )

    def schedule(self, steps: int) -> Schedule:
        warmup = round(self.warmup * steps)
        return Schedule(steps=steps, warmup_steps=warmup, decay="cooldown", decay_steps=steps - warmup, floor=0)
