"""The study file. docs/studies.md describes each key."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic

from scaling import plugins
from scaling.config import STDLIB, DataConfig, Execution, ModelConfig, Part, Seed, Source
from scaling.io import storage
from scaling.io.settings import AnyCase, Count, OneOrMany, Positive, Settings, Whole, read_yaml, validate, with_value
from scaling.io.shipped import find_file
from scaling.spec.recipe import Recipe, Tunable
from scaling.spec.shapes import PRESETS, PUBLISHED, published_shape
from scaling.study.comparison import Comparison

if TYPE_CHECKING:
    _ModelSettings = Settings
else:
    # Every setting of the decoder, each optional, so that a new one needs no second entry here.
    _ModelSettings = pydantic.create_model(
        "_ModelSettings",
        __base__=Settings,
        **{name: (field.rebuild_annotation() | None, None) for name, field in ModelConfig.model_fields.items()},
    )

_SeedCount = Annotated[Count, pydantic.Field(le=1000)]


class ModelChoice(_ModelSettings):
    """A preset, and any of its settings changed. One size is a parameter count, a published name, or a shape."""

    preset: Annotated[Literal[tuple(PRESETS)], AnyCase] | None = None  # type: ignore[valid-type]
    params: Count | None = None
    block: Annotated[Part, plugins.validator("block")] | None = None
    attention: Annotated[Part, plugins.validator("attention")] | None = None
    mlp: Annotated[Part, plugins.validator("mlp")] | None = None

    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        name = str(value).lower()
        if name in PUBLISHED:
            return {"preset": name.partition("-")[0], **published_shape(name)}
        if name[:1].isalpha():
            raise ValueError(
                f"unknown size {value!r}; give a parameter count, a shape, or one of {', '.join(PUBLISHED)}"
            )
        return {"params": value}


class SourceChoice(Source):
    tokens: Count | None = None  # a rough size, for the plan


class DataChoice(DataConfig):
    """The `data` section. What it adds to `DataConfig` does not change the stored tokens."""

    sources: Annotated[tuple[SourceChoice, ...], OneOrMany, pydantic.Field(min_length=1)] = (SourceChoice(path=STDLIB),)
    max_epochs: Positive = 1.0
    unique_tokens: Count | None = None  # train on a random part of this size, repeated as need be

    def stored(self, vocab: int) -> DataConfig:
        settings = self.model_dump(
            exclude={"max_epochs": True, "unique_tokens": True, "sources": {"__all__": {"tokens"}}}
        )
        return DataConfig.model_validate(with_value(settings, "tokenizer.vocab", vocab))

    @property
    def declared_tokens(self) -> tuple[int, ...] | None:
        """Each pool's size, if that of every source is declared."""
        sizes = tuple(source.tokens for source in self.sources if source.tokens)
        if len(sizes) < len(self.sources):
            return None
        return sizes if self.shares else (sum(sizes),)


class LawChoice(Settings):
    name: str
    columns: dict[str, str] = pydantic.Field(default={})  # of results.csv, by the law's arguments

    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        return {"name": value}


class Study(Settings):
    title: str
    data: DataChoice = DataChoice()
    model: ModelChoice = ModelChoice()
    train: Recipe = Recipe()
    execution: Execution = Execution()
    budgets: Annotated[tuple[Positive, ...], OneOrMany] = ()  # FLOPs, an IsoFLOP curve for each
    tokens: Annotated[tuple[Count, ...], OneOrMany] = ()  # or lengths, a run for each at each size
    sizes: Annotated[tuple[ModelChoice, ...], OneOrMany] = ()
    # Without `sizes`, each budget gets a ladder around the size that would see `tokens_per_param`.
    sizes_per_budget: Annotated[Count, pydantic.Field(le=50)] = 6
    size_step: Annotated[Positive, pydantic.Field(ge=1.1, le=10)] = 1.5
    tokens_per_param: Annotated[Positive, pydantic.Field(ge=1e-3, le=1e6)] = 20.0
    bracket: Annotated[Whole, pydantic.Field(le=10)] | None = None  # sizes that may be added to each IsoFLOP curve
    branched: bool = False  # the runs of one size share a trunk
    confirm: Annotated[tuple[Positive, ...], OneOrMany] = ()  # FLOPs: forecast the best run, and then train it
    # Each of these multiplies the runs. Their keys are dotted settings, which `variants.py` checks.
    seeds: Annotated[tuple[Seed, ...], pydantic.Field(max_length=1000)] = ()
    variants: dict[str, dict[str, Any] | None] = pydantic.Field(default={})
    axes: dict[str, Any] = pydantic.Field(default={})
    tune: dict[Tunable, Annotated[tuple[Positive, ...], pydantic.Field(min_length=3)]] = pydantic.Field(default={})
    compare: Comparison | None = None
    law: LawChoice | None = None  # the report fits it to all the runs

    @property
    def picks_sizes(self) -> bool:
        """Whether each budget gets only some of the listed sizes."""
        return bool(self.sizes) and "sizes_per_budget" in self.model_fields_set

    @pydantic.field_validator("seeds", mode="before")
    @classmethod
    def _seeds_by_count(cls, value: Any) -> Any:
        return (
            value if isinstance(value, list | tuple) else range(pydantic.TypeAdapter(_SeedCount).validate_python(value))
        )

    @pydantic.field_validator("model", mode="before")
    @classmethod
    def _preset_by_name(cls, value: Any) -> Any:
        return (
            {"preset": value}
            if isinstance(value, str) and value.lower() not in set(PUBLISHED) - set(PRESETS)
            else value
        )

    @pydantic.model_validator(mode="after")
    def _check_axes(self) -> Self:
        only_published = (
            self.compare and self.compare.models and self.model_fields_set <= {"title", "compare", "execution"}
        )
        if bool(self.budgets) == bool(self.tokens) and not only_published:
            raise ValueError("give either `budgets` (FLOPs) or `tokens`")
        if self.bracket and not self.budgets:
            raise ValueError("`bracket` adds sizes to IsoFLOP curves, so it goes with `budgets`")
        if self.seeds and "seed" in self.train.model_fields_set:
            raise ValueError("give either `seeds` or train.seed")
        if self.tune and (self.variants or self.axes or self.confirm):
            raise ValueError("`tune` makes a study of its own, without `variants`, `axes` or `confirm`")
        if "batch_scale" in self.tune and self.train.batch_tokens:
            raise ValueError("tune.batch_scale scales the rule's batch, so leave train.batch_tokens out")
        if any(getattr(choice, "vocab", None) for choice in (self.model, *self.sizes)):
            raise ValueError("the vocabulary is the tokenizer's: set data.tokenizer.vocab, not the model's")
        return self


def load_study(
    study: storage.PathLike, corpus: Sequence[storage.PathLike] = (), settings: Mapping[str, Any] | None = None
) -> tuple[Study, str]:
    """Gives the study, and the folder that its relative paths start from. Those in `corpus` start from here."""
    path = find_file(str(study), "experiments")
    document = read_yaml(path)
    if corpus:
        sources = [{"path": STDLIB if source == STDLIB else storage.absolute(source)} for source in corpus]
        document = with_value(document, "data.sources", sources)
    for key, value in (settings or {}).items():
        document = with_value(document, key.lower(), value)
    # A section whose lines are all commented out is as good as absent.
    document = {key: value for key, value in document.items() if value is not None}
    document.setdefault("title", posixpath.splitext(posixpath.basename(path))[0])
    # A shipped study has no files of its own, so a path set on it can only mean the user's.
    base = storage.absolute(".") if path != storage.absolute(study) else storage.parent(path)
    return validate(Study, document, str(study)), base
