"""How a task is put to a model, and the result. Neither needs JAX."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

import pydantic

from scaling.config import Seed
from scaling.io.settings import Count, OneOrMany, Settings, Whole


class Protocol(Settings):
    """How a task is put to a model."""

    shots: Annotated[
        tuple[Annotated[Whole, pydantic.Field(le=10_000)], ...], OneOrMany, pydantic.Field(min_length=1)
    ] = (0,)
    seeds: Annotated[tuple[Seed, ...], OneOrMany, pydantic.Field(min_length=1)] = (1234,)  # lm-evaluation-harness's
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
    shots_used: float  # the mean, after those that did not fit the context
    shortened: int  # prompts that lost shots
    cut: int  # prompts that lost tokens too
    shots_from: str | None
    fixed_shots: bool
    seeds: list[int]
    stride: int | None
    dtype: str
    saved: list[str]  # for each seed, the folder with the items' prompts and results
    ties: int = 0  # items whose likeliest choices the model scored alike
    unreachable: int = 0  # items none of whose right answers this model could have generated
    unknown: int = 0  # items whose answers or text hold the tokenizer's unknown token
    # Scores compare only where these agree. Results from up to 0.3.0 have none.
    items_id: str | None = None  # a digest of the items
    protocol_id: str | None = None  # of how they were put: the shots drawn, the description, the fine-tune's settings

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
