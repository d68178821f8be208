"""The `compare` section of a study, and its units of work: one model on one task, prompted or fine-tuned."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import pydantic

from scaling import plugins
from scaling.config import Precision
from scaling.errors import InputError
from scaling.evaluate import Protocol, Task, load_task
from scaling.evaluate.task import built_in_tasks
from scaling.finetuning.options import Finetuning
from scaling.io import storage
from scaling.io.settings import AnyCase, Count, OneOrMany, Settings, Whole, digest_of, validate

MAX_UNITS = 100_000
CONTINUATION = Task(  # made from the study's own held-out text
    name="continuation",
    prompt="{{passage}}",
    choices=("{{first}}", "{{second}}"),
    label="{{label}}",
    before_answer="",
    between_shots="\n",
)
Name = Annotated[str, pydantic.Field(min_length=1)]


def _as_switch(value: Any) -> Any:
    if value is None or isinstance(value, dict | Finetuning):
        return value
    return {} if pydantic.TypeAdapter(bool).validate_python(value) else None


Switch = Annotated[Finetuning | None, pydantic.BeforeValidator(_as_switch)]  # true, false, or the settings


class TaskChoice(Settings):
    """A setting that is given here overrides the section's."""

    task: Name
    data: Name | None = None
    limit: Count | None = None
    shots: Annotated[tuple[Whole, ...], OneOrMany] | None = None
    finetune: Switch = None

    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        return {"task": value}


class Published(Settings):
    model: Name
    note: Name | None = None  # such as "distilled": the figures mark the model, and keep it off the ladder's line

    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        return {"model": value}


class ScoreJob(Settings):
    """Its model is a published one, or whichever of the `candidates`, runs of the study, has the lowest loss."""

    published: Published | None = None
    candidates: tuple[str, ...] = ()
    task: Task
    protocol: Protocol
    finetune: Finetuning | None = None
    dtype: Precision = "float32"
    # Where things lie is no part of the id. A relative `data` is inside the study's folder.
    model_path: str | None = None
    data: str | None = None

    @functools.cached_property
    def id(self) -> str:
        left_out: Any = {"model_path": True, "data": True, "task": {"data"}}
        return digest_of(self.model_dump(mode="json", exclude_defaults=True, exclude=left_out))[:12]

    @property
    def is_generated(self) -> bool:
        """Whether its task's data is made from the study's own corpus."""
        return self.task == CONTINUATION.model_copy(update={"split": self.task.split})

    @property
    def title(self) -> str:
        model = self.published.model if self.published else self.candidates[0]
        if len(self.candidates) > 1:
            model = f"the best of {len(self.candidates)} runs"
        setting = "fine-tuned" if self.finetune else f"{', '.join(map(str, self.protocol.shots))} shots"
        return f"{model} on {self.task.name}, {setting}"


class Comparison(Protocol):
    tasks: Annotated[tuple[TaskChoice, ...], OneOrMany, pydantic.Field(min_length=1)]
    models: Annotated[tuple[Published, ...], OneOrMany] = ()  # besides the study's own runs
    runs: Annotated[Literal["best", "all"], AnyCase] = "best"  # of each budget or, without budgets, of each size
    data: Name | None = None  # a folder with a folder for each task
    finetune: Switch = None
    dtype: Precision = "float32"

    def _finetuning(self, choice: TaskChoice) -> Finetuning | None:
        if "finetune" not in choice.model_fields_set:
            return self.finetune
        shared = self.finetune.model_dump(exclude_unset=True) if self.finetune else {}
        return choice.finetune and Finetuning(**shared | choice.finetune.model_dump(exclude_unset=True))

    def _work(self, choice: TaskChoice, base: str, generated: str | None) -> list[dict[str, Any]]:
        """What is done with each model for one task."""
        if choice.task.lower() == CONTINUATION.name:
            if generated is None:
                raise InputError("the task `continuation` is made from a study's corpus, and this study trains nothing")
            task, data = CONTINUATION, generated
        else:
            task = load_task(
                choice.task if choice.task.lower() in built_in_tasks() else storage.resolve(choice.task, base)
            )
            place = choice.data or (None if task.data.path else self.data)
            data = storage.resolve(place, base) if place else None  # type: ignore[assignment]
        own = choice.model_dump(include={"limit", "shots"}, exclude_none=True)
        protocol = validate(Protocol, self.model_dump(include=set(Protocol.model_fields)) | own, choice.task)
        task = task.model_copy(update={"split": protocol.split or task.split})
        work: list[dict[str, Any]] = [{"protocol": protocol, "dtype": self.dtype}]
        if (finetuning := self._finetuning(choice)) and not task.text:
            for part in finetuning.parts:
                plugins.checked(*part)
            work.append({"protocol": Protocol(limit=protocol.limit), "finetune": finetuning})
        return [{"task": task, "data": data} | each for each in work]

    @property
    def most_shots(self) -> int:
        """Of the generated task."""
        choices = [choice for choice in self.tasks if choice.task.lower() == CONTINUATION.name]
        return max((count for choice in choices for count in choice.shots or self.shots), default=0)

    def units(self, base: str, groups: Sequence[Sequence[str]], generated: str | None) -> list[ScoreJob]:
        """`groups` are the study's runs, by budget or size. `generated` is the folder of the `continuation` task."""
        groups = groups if self.runs == "best" else [[run] for group in groups for run in group]
        models: list[Mapping[str, Any]] = [{"candidates": tuple(group)} for group in groups]
        for published in self.models:
            path = storage.resolve(published.model, base)
            models.append({"published": published, "model_path": path if storage.exists(path) else published.model})
        if (count := 2 * len(models) * len(self.tasks)) > MAX_UNITS:
            raise InputError(f"compare: {count:,} evaluations and fine-tunes are past the limit of {MAX_UNITS:,}")
        work = [self._work(choice, base, generated) for choice in self.tasks]
        names = [each[0]["task"].name for each in work], [published.model for published in self.models]
        if any(len(set(listed)) < len(listed) for listed in names):
            raise InputError("compare: name each task and each model once")
        units = [ScoreJob(**model, **each) for model in models for of_task in work for each in of_task]
        return list({unit.id: unit for unit in units}.values())
