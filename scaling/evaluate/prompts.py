"""Draws each item's few-shot examples (shots), and truncates its prompt to fit a model's context window."""

import bisect
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scaling.errors import InputError
from scaling.evaluate.items import Item
from scaling.evaluate.task import Task
from scaling.inference.scoring import Span
from scaling.inference.text import Vocabulary
from scaling.io.numbers import fold


def _is_same_question(shot: Item, item: Item) -> bool:
    """Whether the two ask the same question, ignoring their ids, whitespace and the order of their choices."""

    def plain(*texts: str) -> set[str]:
        return {"".join(fold(text).split()) for text in texts}

    if plain(*shot.prompts) != plain(*item.prompts):
        return False
    # Some tasks ask every question in the same words, and only their choices differ.
    same_choices = plain(*shot.answers) == plain(*item.answers)
    return item.label is None or same_choices or plain(*shot.solved) == plain(*item.solved)


def draw_shots(
    items: Sequence[Item], pool: Sequence[Item], count: int, seed: int, fixed: bool, spare: bool
) -> Iterator[list[Item]]:
    """Yields each item's shots, which do not depend on later items. If `spare`, one more is drawn than is used."""
    stream, size = random.Random(seed), min(len(pool), count + spare)
    drawn = stream.sample(pool, size)
    for number, item in enumerate(items):
        if number and not fixed:
            drawn = stream.sample(pool, size)
        shots = [shot for shot in drawn if not _is_same_question(shot, item)][:count]
        if len(shots) < count:
            start = random.Random(f"{seed} {0 if fixed else number}").randrange(len(pool))
            others = (pool[(start + offset) % len(pool)] for offset in range(len(pool)))
            usable = (shot for shot in others if shot not in drawn and not _is_same_question(shot, item))
            shots += itertools.islice(usable, count - len(shots))
        if len(shots) < count:
            raise InputError(f"{count} shots are too many: row {item.row} has only {len(shots)} examples to draw from")
        yield shots


class Prompt(NamedTuple):
    texts: list[str]  # one for each answer
    spans: list[Span]
    shots: int  # the number that fitted
    cut: int  # tokens truncated from the start, after all shots were dropped


def text_pairs(task: Task, item: Item, shots: Sequence[Item]) -> list[tuple[str, str]]:
    description = task.description if item.description is None else item.description
    description += task.between_shots if description[-1:].strip() else ""
    lead = description + "".join(task.before_answer.join(shot.solved) + task.between_shots for shot in shots)
    return [
        (lead + prompt, task.before_answer + answer) for prompt, answer in zip(item.prompts, item.answers, strict=True)
    ]


def fit_prompts(
    task: Task, items: Sequence[Item], shots: Sequence[Sequence[Item]], vocabulary: Vocabulary, context: int
) -> list[Prompt]:
    """Drops whole shots from the start until the longest answer fits, and then tokens, equally for all answers."""
    to_write = min(task.max_tokens, context // 2) if task.generates else 0

    def excess(spans: Sequence[Span]) -> int:
        return max(max(len(span.tokens) - 1, span.start + to_write) for span in spans) - context

    def fit(item: Item, given: Sequence[Item], spans: list[Span]) -> Prompt:
        def without(dropped: int) -> list[Span]:
            return vocabulary.spans(text_pairs(task, item, given[dropped:]), False, task.before_answer)

        if excess(spans) > 0 and given:
            dropped = bisect.bisect_left(range(len(given)), True, lo=1, key=lambda n: excess(without(n)) <= 0)
            spans, given = without(dropped), given[dropped:]
        starts = [span.start for span in spans]
        if len(set(item.prompts)) == 1:
            # If a token spans the prompt's end for one choice, score all choices from there, to keep them comparable.
            starts = [min(starts)] * len(spans)
        # An answer that is too long by itself keeps half a context of its prompt, and is scored in windows.
        cut = max(0, min(excess(spans), min(starts) - max(1, context // 2)))
        spans = [Span(span.tokens[cut:], start - cut) for span, start in zip(spans, starts, strict=True)]
        return Prompt([text for text, _ in text_pairs(task, item, given)], spans, len(given), cut)

    pairs = [pair for item, given in zip(items, shots, strict=True) for pair in text_pairs(task, item, given)]
    whole = iter(vocabulary.spans(pairs, False, task.before_answer))
    return [fit(item, given, [next(whole) for _ in item.answers]) for item, given in zip(items, shots, strict=True)]
