"""The resolved settings of one run.

A run's id is a digest of `RunSpec` without its defaults. So a default in that tree never changes, and a new
setting gets the default that gives the old behaviour. What users get when they say nothing is in `spec.recipe`.
"""

import math
import posixpath
from typing import Annotated, Any, Literal, Self

import pydantic

from scaling.io.settings import AnyCase, Count, Fraction, NonNegative, OneOrMany, Positive, Settings, Whole

STDLIB = "stdlib"
HELD_OUT = "held_out"
UNSCORED = -1  # a target that counts towards no loss
Precision = Annotated[Literal["auto", "bfloat16", "float32"], AnyCase]
Decay = Annotated[Literal["cooldown", "cosine"], AnyCase]
Remat = Annotated[Literal["none", "matmuls", "full"], AnyCase]
Beta = Annotated[NonNegative, pydantic.Field(lt=1)]
Seed = Annotated[Whole, pydantic.Field(lt=2**31)]


class Part(pydantic.BaseModel):
    """A choice among the parts in `scaling.plugins`: a name, or a mapping of a `name` and that part's settings.

    It is not checked against the part's code, so a run's records open without its plug-in.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="allow", defer_build=True)
    name: Annotated[str, AnyCase]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @pydantic.model_serializer
    def _to_plain(self) -> str | dict[str, Any]:
        return {"name": self.name, **self.settings} if self.settings else self.name

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_extra or {}


class ModelConfig(Settings):
    vocab: Count
    context: Count
    layers: Count
    width: Count
    heads: Count
    kv_heads: Count
    head_dim: Count
    mlp_width: Count
    mlp: Part
    norm: Annotated[Literal["layer", "rms"], AnyCase]
    norm_first: bool  # False is GPT-1's order, which has no final norm either
    norm_eps: Positive
    positions: Annotated[Literal["learned", "rotary"], AnyCase]
    qk_norm: bool
    bias: bool
    tied: bool
    init: Annotated[Literal["gpt1", "gpt2", "fan_in"], AnyCase]
    rope_base: Positive = 10_000.0
    window: Count | None = None  # every second layer sees only this many tokens, its own included
    attention: Part = Part(name="softmax")
    block: Part = Part(name="transformer")

    @property
    def parts(self) -> list[tuple[str, Part]]:
        return [(kind, getattr(self, kind)) for kind in ("block", "attention", "mlp")]

    @pydantic.model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.positions == "rotary" and self.head_dim % 2:
            raise ValueError(f"rotary positions need an even head_dim, not {self.head_dim}")
        return self


class OptimizerConfig(Settings):
    name: Part
    rate: Positive  # the peak learning rate of the blocks' matrices
    embedding_rate: Positive
    head_rate: Positive
    vector_rate: Positive  # gains and biases
    weight_decay: NonNegative  # of the blocks' matrices, times their learning rate at each step
    momentum: Beta  # Muon's
    beta1: Beta
    beta2: Beta
    clip: Positive


class Schedule(Settings):
    steps: Count
    warmup_steps: Whole
    decay: Decay
    decay_steps: Whole  # the last steps, over which the learning rate falls
    floor: Fraction  # the fraction of the peak learning rate that the decay ends at

    def factor(self, step: int) -> float:
        """The fraction of the peak learning rate that update number `step`, counted from 0, uses."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        left = min(1.0, (self.steps - step) / self.decay_steps) if self.decay_steps else 1.0
        shape = left if self.decay == "cooldown" else (1 - math.cos(math.pi * left)) / 2
        return self.floor + (1 - self.floor) * shape


class Source(Settings):
    path: Annotated[str, pydantic.Field(min_length=1)] | None = None  # a file, a folder, a pattern or "stdlib"
    tfds: Annotated[str, pydantic.Field(min_length=1)] | None = None  # a dataset's name or folder
    split: str | None = None
    field: str = "text"
    weight: Positive | None = None
    dtype: Annotated[Literal["uint16", "uint32", "int32"], AnyCase] | None = None  # of .bin files of tokens

    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        return {"path": value}

    @pydantic.field_validator("path")
    @classmethod
    def _one_spelling(cls, path: str | None) -> str | None:
        return path if path is None or "://" in path or path == f"./{STDLIB}" else posixpath.normpath(path)

    @pydantic.model_validator(mode="after")
    def _check_kind(self) -> Self:
        if (self.path is None) == (self.tfds is None):
            raise ValueError("a source needs either `path` or `tfds`")
        if self.split and not self.tfds:
            raise ValueError("`split` goes with `tfds`")
        return self

    @property
    def label(self) -> str:
        return self.path or self.tfds or ""


class TokenizerConfig(Settings):
    vocab: Count | None = None
    path: str | None = None  # a given tokenizer; without it, one is trained on the corpus
    sample_bytes: Count = 20_000_000


class DataConfig(Settings):
    sources: Annotated[tuple[Source, ...], OneOrMany, pydantic.Field(min_length=1)]
    # Without named sets, validation is held out of the sources: 5% of them, up to `held_out_bytes`.
    validation: dict[Annotated[str, pydantic.Field(pattern=r"^[a-z0-9][a-z0-9_-]*$")], Source] = pydantic.Field(
        default_factory=dict
    )
    held_out_bytes: Count = 4_000_000
    tokenizer: TokenizerConfig = TokenizerConfig()

    @pydantic.model_validator(mode="after")
    def _check_weights(self) -> Self:
        if len({source.weight is None for source in self.sources}) > 1:
            raise ValueError("give a weight to every source, or to none to mix them by their size")
        if len({(source.label, source.split, source.field) for source in self.sources}) < len(self.sources):
            raise ValueError("a source is listed twice; use `weight` to draw more from it")
        return self

    @property
    def main_validation(self) -> str:
        """The set that gives a run's `loss`."""
        return next(iter(self.validation), HELD_OUT)

    @property
    def shares(self) -> list[float] | None:
        """Each source's share of the training tokens; None where they mix by size."""
        weights = [source.weight for source in self.sources if source.weight]
        return [weight / sum(weights) for weight in weights] or None


class RunSpec(Settings):
    model: ModelConfig
    data: DataConfig
    optimizer: OptimizerConfig
    schedule: Schedule
    batch: Count  # sequences per step
    precision: Precision
    seed: Seed
    init_scale: Positive = 1.0  # multiplies the random initial weights
    unique_tokens: Count | None = None  # the run repeats a random part of the corpus of this size
    loss_terms: tuple[Part, ...] = ()

    @property
    def parts(self) -> list[tuple[str, Part]]:
        return [
            *self.model.parts,
            ("optimizer", self.optimizer.name),
            *(("loss_term", term) for term in self.loss_terms),
        ]

    @property
    def id(self) -> str:
        return self.digest()[:12]

    @property
    def batch_tokens(self) -> int:
        return self.batch * self.model.context

    @property
    def tokens(self) -> int:
        return self.schedule.steps * self.batch_tokens

    @property
    def fork_step(self) -> int:
        """Until here, the learning rate does not depend on the run's length."""
        return self.schedule.steps - self.schedule.decay_steps

    @property
    def trunk(self) -> str:
        """Runs with the same trunk take the same steps, up to the first one's `fork_step`."""
        endless = self.schedule.model_copy(update={"steps": 1, "decay_steps": 0})
        return self.model_copy(update={"schedule": endless}).id


class MeshConfig(Settings):
    data: Count | None = None  # by default, the devices that the other axes leave
    fsdp: Count = 1
    tensor: Count = 1

    def __str__(self) -> str:
        return " × ".join(f"{axis} {size}" for axis, size in self.sizes.items())

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: size or 1 for axis, size in self}

    @property
    def devices(self) -> int:
        return math.prod(self.sizes.values())

    def filling(self, devices: int) -> MeshConfig:
        return self.model_copy(update={"data": self.data or max(1, devices // self.devices)})


class Execution(Settings):
    """How runs are carried out. Nothing here changes a result beyond rounding, or a run's id."""

    mesh: MeshConfig | None = None
    micro_batch: Count | None = None  # sequences per device in one forward pass
    remat: Remat | None = None
    log_every: Count | None = None  # steps
    validate_every: Count | None = None  # steps; a run always validates at its end
    save_seconds: Positive = 600.0
    save_every: Count | None = None  # steps, besides the timer
    keep_last: Count = 2  # checkpoints of an unfinished run
    keep_every: Count | None = None  # steps; these checkpoints stay for good
