"""An evaluation's settings and its result. Neither needs JAX."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

import pydantic

from scaling.config import Seed
from scaling.io.settings import Count, OneOrMany, Settings, Whole

_Shots = Annotated[Whole, pydantic.Field(le=10_000)]


class Protocol(Settings):
    shots: Annotated[tuple[_Shots, ...], OneOrMany, pydantic.Field(min_length=1)] = (0,)
    seeds: Annotated[tuple[Seed, ...], OneOrMany, pydantic.Field(min_length=1)] = (1234,)  # as in lm-evaluation-harness
    fixed_shots: bool = False
    limit: Count | None = None  # the first items only
    stride: Count | None = None  # tokens scored in each window of a text; by default, the whole context
    description: str | None = None  # instead of the task's; empty for none
    split: Annotated[str, pydantic.Field(min_length=1)] | None = None


@dataclass(frozen=True)
class Result:
    model: str
    step: int | None
    params: int
    task: str
    split: str
    shots: int
    metrics: dict[str, float]
    stderr: dict[str, float | None]
    chance: dict[str, float]
    items: int
    shots_used: float  # the mean number that fitted the context
    shortened: int  # prompts that lost shots
    cut: int  # prompts that lost tokens too
    shots_from: str | None
    fixed_shots: bool
    seeds: list[int]
    stride: int | None
    dtype: str
    saved: list[str]  # for each seed, the folder with the items' prompts and results
    ties: int = 0  # items whose top choices have the same score
    unreachable: int = 0  # items for which this model could not have generated any correct answer
    unknown: int = 0  # items whose answers or text hold the tokenizer's unknown token
    # Scores are comparable only if these two agree. Results from releases up to 0.3.0 lack them.
    items_id: str | None = None  # a digest of the items
    protocol_id: str | None = None  # a digest of the shots drawn, the description and any fine-tuning settings

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
