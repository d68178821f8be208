"""Tasks whose answers are generated: how they are written and matched, and which of them could be written at all."""

import functools
import re
from collections.abc import Callable, Sequence

from scaling.errors import InputError
from scaling.evaluate.items import Item
from scaling.evaluate.prompts import Prompt
from scaling.evaluate.task import Task
from scaling.inference import Generation, LanguageModel, Strategy
from scaling.inference.text import Vocabulary, before_generating


def _plain(task: Task, text: str) -> str:
    text = functools.reduce(lambda text, pattern: re.sub(pattern, "", text), task.ignore, text.strip())
    return text.lower() if task.ignore_case else text


def matches(task: Task, generation: str, answers: Sequence[str]) -> bool:
    return _plain(task, generation) in (_plain(task, answer) for answer in answers)


def write_answers(
    model: LanguageModel, task: Task, prompts: Sequence[Prompt], advance: Callable[[float], None]
) -> list[Generation]:
    whole = model.vocabulary.prompts([before_generating(prompt.texts[0], task.before_answer) for prompt in prompts])
    # This may run past the context, by what scoring counted as the answer's.
    fitted = [tokens[prompt.cut :][-model.config.context :] for tokens, prompt in zip(whole, prompts, strict=True)]
    strategy = Strategy(max_tokens=task.max_tokens, stop=task.stop, stop_at_first_spaces=False)
    return model.continue_tokens(fitted, strategy, advance)


def _forms(task: Task, item: Item) -> list[str]:
    """Texts that count as right, and hold no stop string."""
    forms = (form for answer in item.answers for form in (answer.strip(), _plain(task, answer)))
    return [form for form in dict.fromkeys(forms) if not any(stop in form for stop in task.stop)]


def check_stops(task: Task, item: Item, where: str) -> None:
    if "exact_match" in task.measured and not _forms(task, item):
        stop = next(stop for stop in task.stop if stop in item.answers[0])
        raise InputError(
            f"{where}: the answer {item.answers[0]!r:.60} holds {stop!r}, at which generation stops, so it could never "
            'match. Give the task a `stop` that no answer holds, such as "\\n\\n"'
        )


def is_reachable(task: Task, item: Item, vocabulary: Vocabulary, room: int) -> bool:
    """Whether a right answer fits in `max_tokens` and the `room` left, and comes through the tokenizer unchanged."""
    forms, room = _forms(task, item), min(task.max_tokens, room)
    for tokens in vocabulary.tokenizer.encode([space + form for form in forms for space in (" ", "")]) if forms else ():
        is_changed = "exact_match" in task.measured and not matches(
            task, vocabulary.tokenizer.decode(tokens.tolist()), item.answers
        )
        if len(tokens) <= room and not is_changed:
            return True
    return False
