"""A task file: where its rows are, how a row becomes a prompt, and what is measured."""

import os
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import pydantic

from scaling.errors import InputError
from scaling.evaluate.metrics import METRICS
from scaling.evaluate.templates import Template
from scaling.io import storage
from scaling.io.settings import AnyCase, Count, OneOrMany, Settings, read_yaml, validate
from scaling.io.shipped import shipped


def _check_template(source: str) -> str:
    Template.of(source)
    return source


def _check_pattern(source: str) -> str:
    try:
        re.compile(source)
    except re.error as error:
        raise ValueError(f"{source!r} is not a regular expression: {error}") from None
    return source


Text = Annotated[str, pydantic.AfterValidator(_check_template)]
Texts = Annotated[tuple[Text, ...], OneOrMany]
Pattern = Annotated[str, pydantic.AfterValidator(_check_pattern)]
Word = Annotated[str, pydantic.Field(min_length=1)]
Form = Literal["classification", "entailment", "similarity", "multiple_choice", "generation"]
_TEXT_COUNTS = {"classification": (0, 1), "entailment": (2,), "similarity": (2,), "multiple_choice": (0, 1)}


class TaskData(Settings):
    path: Word | None = None  # a folder with a file for each split, or one file
    tfds: Word | None = None
    tfds_splits: dict[str, str] = pydantic.Field(default={})  # TFDS's name for a split, where it differs
    tfds_fields: dict[str, Text] = pydantic.Field(default={})  # fields to make from TFDS's own
    folder: Word | None = None  # the task's folder among several tasks' data, if it is not the task's name
    origin: str = ""  # where to get data that TFDS does not have

    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        return {"path": value}

    @pydantic.model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.path and self.tfds:
            raise ValueError("give either `path` or `tfds`")
        return self


class Task(Settings):
    name: Annotated[str, pydantic.Field(min_length=1, max_length=100)]
    data: TaskData = TaskData()
    split: Word = "validation"
    shots_from: Word = "train"
    description: str = ""

    prompt: Text | None = None
    choices: Texts = ()
    label: Text | None = None
    labels: Texts = ()  # what the data calls each choice, if neither its number from 0 nor its text
    values: tuple[pydantic.FiniteFloat, ...] = ()  # the number that each choice stands for; the label is then a score
    target: Texts = ()  # the correct answers. With `choices`, it is what follows a prompt that holds `choice`
    text: Text | None = None  # instead of a prompt: a document, of which every token is scored
    starts_document: Pattern | None = None  # the rows are lines, and a document starts at each that matches
    replace: tuple[tuple[Pattern, str], ...] = ()  # applied in order to prompts, answers and documents
    before_answer: str = " "
    between_shots: str = "\n\n"

    form: Annotated[Form, AnyCase] | None = None  # the input format for fine-tuning
    texts: Texts = ()  # fine-tuning's input texts, instead of the prompt

    metrics: Annotated[tuple[Annotated[str, pydantic.AfterValidator(str.lower)], ...], OneOrMany] = ()
    stop: Annotated[tuple[Word, ...], OneOrMany] = ("\n",)
    max_tokens: Count = 256
    ignore: Annotated[tuple[Pattern, ...], OneOrMany] = ()  # what exact_match leaves out
    ignore_case: bool = False

    @property
    def kind(self) -> Literal["choices", "values", "target", "text"]:
        return "text" if self.text else "values" if self.values else "choices" if self.choices else "target"

    @property
    def classes(self) -> list[str]:
        """The choices, if they are the same in every row."""
        templates = [Template.of(source) for source in self.choices]
        if self.target or any(template.fields for template in templates):
            return []
        return [text for template in templates for text in template.texts({}, f"the task {self.name}")]

    @property
    def input_form(self) -> Form:
        """The `form`, or else the one that the other keys imply."""
        if self.form or not self.choices:
            return self.form or "generation"
        return "multiple_choice" if not self.classes else "entailment" if len(self.texts) == 2 else "classification"

    @property
    def measured(self) -> list[str]:
        """The metrics that the file lists, or else the default for its kind, and then those always reported."""
        known = METRICS[self.kind]
        always = [name for name, metric in known.items() if metric.always]
        return list(dict.fromkeys([*(self.metrics or list(known)[:1]), *always]))

    @property
    def generates(self) -> bool:
        return any(METRICS[self.kind][name].generates for name in self.measured)

    def _form_problems(self) -> Iterator[str]:
        form, counts = self.input_form, _TEXT_COUNTS.get(self.input_form, (0,))
        if (form == "generation") == bool(self.choices):
            yield f"the form {form} needs {'a `target` and no `choices`' if self.choices else '`choices`'}"
        if len(self.texts) not in counts:
            yield f"the form {form} takes {counts[-1]} `texts`, not {len(self.texts)}"
        if form == "multiple_choice" and (self.values or (self.texts and self.target)):
            yield "the form multiple_choice takes no `values`, and no `texts` beside a `target`"
        if form not in ("multiple_choice", "generation") and not self.classes:
            yield f"the form {form} needs the same `choices` in every row, and no `target`"
        if self.values and (self.labels or not len(self.values) == len(set(self.values)) == len(self.classes)):
            yield "`values` must give each choice a different number, and cannot be combined with `labels`"

    def _problems(self) -> Iterator[str]:
        if self.text and (self.prompt or self.choices or self.target):
            yield "`text` cannot be combined with `prompt`, `choices` or `target`"
        if not self.text and (self.prompt is None or not (self.choices or self.target)):
            yield "a task needs a `prompt` with `choices` or a `target`, or else a `text`"
        if bool(self.choices) != bool(self.label) or (self.labels and not self.choices):
            yield "`choices` and `label` go together"
        if self.starts_document and not self.text:
            yield "`starts_document` goes with `text`"
        if self.choices and self.target:
            templates = [Template.of(source) for source in (self.prompt or "", *self.target)]
            if len(self.target) > 1 or not any("choice" in template.fields for template in templates):
                yield "with `choices`, give one `target`, and put {{choice}} in it or in the `prompt`"
        yield from self._form_problems()
        for name in self.metrics:
            if name not in METRICS[self.kind]:
                yield f"a task with `{self.kind}` has no metric {name!r}; it has {', '.join(METRICS[self.kind])}"
        for pattern, replacement in self.replace:
            try:
                re.sub(pattern, replacement, "")
            except (re.error, IndexError) as error:
                yield f"replace: {replacement!r} cannot replace {pattern!r}: {error}"

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if problem := next(self._problems(), None):
            raise ValueError(problem)
        return self


def built_in_tasks() -> dict[str, str]:
    return {path.stem: str(path) for path in sorted(shipped("experiments").glob("tasks/*.yaml"))}


def load_task(name: storage.PathLike) -> Task:
    """A built-in task's name, or a YAML file. A relative `data` is taken from the file's folder."""
    name, shipped = os.fspath(name), built_in_tasks()
    path = shipped.get(name.lower(), name)
    if not storage.exists(path) or storage.is_folder(path):
        raise InputError(f"the task {name!r} is neither a file nor one of {', '.join(shipped)}")
    task = validate(Task, {"name": os.path.splitext(os.path.basename(path))[0], **read_yaml(path)}, path)
    if task.data.path:
        data = task.data.model_copy(update={"path": storage.resolve(task.data.path, storage.parent(path))})
        return task.model_copy(update={"data": data})
    return task
