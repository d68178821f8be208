"""Generates a task's answers, matches them to the targets, and checks that a target can be generated at all."""

import functools
import re
from collections.abc import Callable, Sequence

from scaling.errors import InputError
from scaling.evaluate.items import Item
from scaling.evaluate.prompts import Prompt
from scaling.evaluate.task import Task
from scaling.inference import Generation, LanguageModel, Strategy
from scaling.inference.text import Vocabulary, before_generating


def _normalized(task: Task, text: str) -> str:
    text = functools.reduce(lambda text, pattern: re.sub(pattern, "", text), task.ignore, text.strip())
    return text.lower() if task.ignore_case else text


def matches(task: Task, generation: str, answers: Sequence[str]) -> bool:
    return _normalized(task, generation) in (_normalized(task, answer) for answer in answers)


def write_answers(
    model: LanguageModel, task: Task, prompts: Sequence[Prompt], advance: Callable[[float], None]
) -> list[Generation]:
    whole = model.vocabulary.prompts([before_generating(prompt.texts[0], task.before_answer) for prompt in prompts])
    # A prompt may exceed the context here, by the tokens that scoring counted as part of the answer.
    fitted = [tokens[prompt.cut :][-model.config.context :] for tokens, prompt in zip(whole, prompts, strict=True)]
    strategy = Strategy(max_tokens=task.max_tokens, stop=task.stop, stop_at_first_spaces=False)
    return model.continue_tokens(fitted, strategy, advance)


def _correct_texts(task: Task, item: Item) -> list[str]:
    """The texts that count as correct and contain no stop string."""
    forms = (form for answer in item.answers for form in (answer.strip(), _normalized(task, answer)))
    return [form for form in dict.fromkeys(forms) if not any(stop in form for stop in task.stop)]


def check_stops(task: Task, item: Item, where: str) -> None:
    if "exact_match" in task.measured and not _correct_texts(task, item):
        stop = next(stop for stop in task.stop if stop in item.answers[0])
        raise InputError(
            f"{where}: the answer {item.answers[0]!r:.60} holds {stop!r}, at which generation stops, so it could never "
            'match. Give the task a `stop` that no answer holds, such as "\\n\\n"'
        )


def is_reachable(task: Task, item: Item, vocabulary: Vocabulary, room: int) -> bool:
    """Whether a correct answer fits in `max_tokens` and `room`, and still matches after encoding and decoding."""
    forms, room = _correct_texts(task, item), min(task.max_tokens, room)
    tokenizer, must_match = vocabulary.tokenizer, "exact_match" in task.measured
    encoded = tokenizer.encode([space + form for form in forms for space in (" ", "")]) if forms else []
    fitting = (tokens for tokens in encoded if len(tokens) <= room)
    return any(not must_match or matches(task, tokenizer.decode(tokens.tolist()), item.answers) for tokens in fitting)
