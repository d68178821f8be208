"""Rows become examples in the task's form, and examples become tokens."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scaling.errors import InputError
from scaling.evaluate.items import Item, clean, to_item
from scaling.evaluate.prompts import text_pairs
from scaling.evaluate.rows import Row
from scaling.evaluate.task import Task
from scaling.evaluate.templates import Template
from scaling.inference.text import Vocabulary

NEW_TOKENS = 3  # start, delimiter and extract, which are the last of a tuned model's vocabulary


class Example(NamedTuple):
    item: Item
    texts: list[tuple[str, ...]]  # the one or two of each sequence


class Encoded(NamedTuple):
    sequences: list[np.ndarray]
    label: float = 0  # a class, a choice, or a score in standard deviations from the mean of the task's `values`
    cut: int = 0  # tokens
    start: int = 1  # the first token of each sequence that the language-model loss scores


def to_example(task: Task, row: Row, labelled: bool = True) -> Example:
    form = task.input_form
    if form == "generation":
        # A row to predict on has no target, but an item needs one.
        item = to_item(task if labelled else task.model_copy(update={"target": ("?",)}), row)
        return Example(item, [*text_pairs(task, item, [])[:1]])
    named = tuple(clean(task, Template.of(text).text(row.fields, row.where), row.where).strip() for text in task.texts)
    # Named texts stand instead of the prompt, whose other fields a row need not have.
    item = to_item(task.model_copy(update={"description": ""} | ({"prompt": ""} if named else {})), row, labelled)
    if form == "multiple_choice":
        pairs = zip(item.prompts, item.answers, strict=True)
        # Without a mark between them, the two are one text, in which the spaces at the join count.
        tidy = str.strip if task.before_answer else str
        return Example(item, [(*(named or [tidy(a)]), task.before_answer + tidy(b)) for a, b in pairs])
    texts = named or (item.prompts[0].strip(),)
    return Example(item, [texts, texts[::-1]] if form == "similarity" else [texts])


def _fit(sequences: Sequence[Sequence[np.ndarray]], room: int, prompted: bool) -> tuple[list[list[np.ndarray]], int]:
    """Cuts every text to the greatest length at which all the sequences fit, and counts the tokens lost.

    So the longer text is cut first, and the order of texts or choices is of no account. A prompt loses its start.
    """

    def is_over(most: int) -> bool:
        return any(sum(min(most, len(text)) for text in texts) > room for texts in sequences)

    most = bisect.bisect_left(range(1, room + 1), True, key=is_over)
    if most < 1:
        raise InputError("the model's context is too short to hold the new tokens and a token of each text")
    kept = [
        [first[-most:] if prompted else first[:most], *(text[:most] for text in rest)] for first, *rest in sequences
    ]
    return kept, sum(max(0, len(text) - most) for texts in sequences for text in texts)


def encode(task: Task, examples: Sequence[Example], vocabulary: Vocabulary, vocab: int, longest: int) -> list[Encoded]:
    """`vocab` is the tuned model's, and `longest` the most tokens of a sequence."""
    encoded = []
    if task.input_form == "generation":
        pairs = [(example.texts[0][0], example.texts[0][1]) for example in examples]
        for whole, first in vocabulary.spans(pairs, False, task.before_answer):
            parts = whole[:first], np.concatenate([whole[first:], vocabulary.ends[:1]])
            (kept,), cut = _fit([parts], longest, prompted=True)
            encoded.append(Encoded([np.concatenate(kept)], cut=cut, start=len(kept[0])))
        return encoded
    distinct = list({text: None for example in examples for texts in example.texts for text in texts})
    tokens = dict(zip(distinct, vocabulary.tokenizer.encode(distinct), strict=True))
    start, delimiter, extract = np.arange(vocab - NEW_TOKENS, vocab)[:, None]
    prompted = task.input_form == "multiple_choice" or not task.texts
    for item, sequences in examples:
        room = longest - len(sequences[0]) - 1
        fitted, cut = _fit([[tokens[text] for text in texts] for texts in sequences], room, prompted)
        joined = [np.concatenate([start, a, *([delimiter, *rest] if rest else []), extract]) for a, *rest in fitted]
        label = (item.label or 0) if item.score is None else (item.score - np.mean(task.values)) / np.std(task.values)
        encoded.append(Encoded(joined, float(label), cut))
    return encoded
