"""Turns a task's rows into items (a prompt with its answers) or documents."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from scaling.errors import InputError
from scaling.evaluate.rows import Row
from scaling.evaluate.task import Task
from scaling.evaluate.templates import Template, is_template
from scaling.io.numbers import fold


class Item(NamedTuple):
    row: int
    prompts: list[str]  # one for each answer; they differ only if the prompt contains the choice
    answers: list[str]  # the choices or, if there is no label, all the correct answers
    label: int | None
    score: float | None = None  # the true value in a regression task, whose `label` is then the nearest choice
    description: str | None = None  # the task's description for this row, if that is a template

    @property
    def solved(self) -> tuple[str, str]:
        return self.prompts[self.label or 0], self.answers[self.label or 0]


class ScoredText(NamedTuple):
    row: int
    text: str
    bytes: int  # this and the words are counted before `replace`
    words: int


def clean(task: Task, text: str, where: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise InputError(f"{where}: the text is not valid Unicode")
    for pattern, replacement in task.replace:
        text = re.sub(pattern, replacement, text)
    return text


def _fill(sources: Iterable[str], row: Row) -> list[str]:
    return [text for source in sources for text in Template.of(source).texts(row.fields, row.where)]


def _as_name(text: str) -> str:
    """Normalizes a label, since a spreadsheet may have saved 1 as 1,0 or 1E+00."""
    return re.sub(r"^(\d+)([.,]0+)?(e\+?0+)?$", r"\1", fold(text))


def _find_label(given: str, choices: Sequence[str], names: Sequence[str], where: str) -> int:
    """A label is one of the task's `labels`, a choice's text, or a choice's number from 0."""
    if names and len(names) != len(choices):
        raise InputError(f"{where}: there are {len(names)} `labels` for {len(choices)} choices")
    label, names = _as_name(given), [_as_name(name) for name in names]
    if label in names:
        return names.index(label)
    readings = set()
    # If `labels` numbers the choices in its own way, no other number is a valid label.
    if not (label.isdecimal() and any(name.isdecimal() for name in names)):
        spelt = [number for number, choice in enumerate(choices) if _as_name(choice) == label]
        readings = {*([number for number in spelt if choices[number] == given] or spelt)[:1]}
        readings |= {number for number in range(len(choices)) if label == str(number)}
    if len(readings) > 1:
        raise InputError(f"{where}: the label {given!r} could be a choice's text or its number; list the `labels`")
    if not readings:
        allowed = ", ".join(names) or f"a number from 0 to {len(choices) - 1}, or one of {list(choices)!r:.200}"
        raise InputError(f"{where}: the label {given!r:.60} is outside the choices ({allowed})")
    return readings.pop()


def _find_score(given: str, values: Sequence[float], where: str) -> float:
    """Reads a comma as a decimal mark or a thousands separator, whichever gives a value on the task's scale."""
    text, readings = fold(given).replace("−", "-"), set()
    for comma in (".", "") if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text) else (".",):
        with contextlib.suppress(ValueError):
            readings.add(float(text.replace(",", comma)))
    if len(scores := [score for score in readings if min(values) <= score <= max(values)]) > 1:
        raise InputError(f"{where}: the label {given!r} could be {min(scores):g} or {max(scores):g}; write no comma")
    if not scores:
        raise InputError(f"{where}: the label {given!r:.60} is not a number from {min(values):g} to {max(values):g}")
    return scores[0]


def _description(task: Task, row: Row) -> str | None:
    if not is_template(task.description):  # prose may hold single braces
        return None
    try:
        return Template.of(task.description).text(row.fields, row.where)
    except ValueError as error:
        raise InputError(f"the description of the task {task.name}: {error}") from None


def to_item(task: Task, row: Row, labelled: bool = True) -> Item:
    prompt, where, label, score = Template.of(task.prompt or ""), row.where, None, None
    choices = _fill(task.choices, row)
    if task.label and len(choices) < 2:
        raise InputError(f"{where}: `choices` must give a list of two or more, not {choices!r:.80}")
    if labelled and task.label and task.values:
        score = _find_score(Template.of(task.label).text(row.fields, where), task.values, where)
        distances = [abs(value - score) for value in task.values]
        label = distances.index(min(distances))
    elif labelled and task.label:
        label = _find_label(Template.of(task.label).text(row.fields, where), choices, _fill(task.labels, row), where)
    if choices and task.target:
        each, target = [row.fields | {"choice": choice} for choice in choices], Template.of(task.target[0])
        prompts, answers = ([template.text(fields, where) for fields in each] for template in (prompt, target))
    else:
        answers = choices or _fill(task.target, row)
        prompts = [prompt.text(row.fields, where)] * len(answers)
    cleaned = {text: clean(task, text, where) for text in {*prompts, *answers}}
    if not answers or not all(cleaned[answer].strip() for answer in answers):
        raise InputError(f"{where}: an answer is empty")
    prompts, answers = ([cleaned[text] for text in texts] for texts in (prompts, answers))
    return Item(row.number, prompts, answers, label, score, _description(task, row))


def _join_lines(template: Template, starts: str, rows: Iterable[Row]) -> Iterator[tuple[Row, str]]:
    documents: list[tuple[Row, list[str]]] = []
    last = 0
    for row in rows:
        # Empty lines are part of the text, but a table leaves them out; the rows' numbers show where they were.
        lines = [template.text({}, row.where) for _ in range(last + 1, row.number)]
        line, last = template.text(row.fields, row.where), row.number
        if documents:
            documents[-1][1].extend(lines)
        if not documents or re.match(starts, line):
            documents.append((row, []))
        documents[-1][1].append(line)
    return ((row, "\n".join(line.removesuffix("\n") for line in lines)) for row, lines in documents)


def to_documents(task: Task, rows: Iterable[Row]) -> Iterator[ScoredText]:
    template = Template.of(task.text or "")
    if task.starts_document:
        texts = _join_lines(template, task.starts_document, rows)
    else:
        texts = ((row, template.text(row.fields, row.where)) for row in rows)
    for row, text in texts:
        yield ScoredText(row.number, clean(task, text, row.where), len(text.encode()), len(re.split(r"\s+", text)))
