import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scaling.errors import InputError
from scaling.evaluate import Task
from scaling.evaluate.items import Item
from scaling.evaluate.prompts import draw_shots, fit_prompts
from scaling.inference.text import Vocabulary
from tests.inference.tiny import encode, tokenizer

TASK = Task(name="t", prompt="", choices=("a", "b"), label="0", description="Pick:")


def item(row, prompt, answers=("no", "yes"), label=1):
    return Item(row, [prompt] * len(answers), list(answers), label)


@given(st.integers(0, 99), st.integers(1, 5), st.booleans(), st.booleans())
def test_no_item_is_among_its_own_shots_and_the_limit_changes_none(seed, count, fixed, spare):
    items = [item(row, f"q {row}") for row in range(6)]
    items += [item(row + 6, f" Q  {row}", ("yes", "no"), 0) for row in range(3)]  # again, under other ids
    drawn = list(draw_shots(items, items, count, seed, fixed, spare))
    for asked, shots in zip(items, drawn, strict=True):
        assert len({shot.row for shot in shots}) == count
        assert asked.row % 6 not in {shot.row % 6 for shot in shots}
    assert list(draw_shots(items[:4], items, count, seed, fixed, spare)) == drawn[:4]


def test_draws_are_the_harnesss_and_fixed_ones_are_shared():
    items, pool = [item(row, f"q{row}") for row in range(3)], [item(row, f"p{row}") for row in range(50)]
    stream = random.Random(1234)
    expected = [stream.sample(pool, 4) for _ in items]
    assert list(draw_shots(items, pool, 4, 1234, fixed=False, spare=False)) == expected
    assert list(draw_shots(items, pool, 4, 1234, fixed=True, spare=False)) == expected[:1] * 3
    with pytest.raises(InputError, match="3 shots are too many"):
        list(draw_shots(items, items, 3, 0, fixed=False, spare=True))


def test_one_question_with_other_choices_is_another_item():
    items = [item(row, "Which is right?", (f"x{row}", f"y{row}")) for row in range(2)]
    assert list(draw_shots(items, items, 1, 0, fixed=False, spare=True)) == [items[1:], items[:1]]


@given(st.integers(8, 120))
def test_whole_shots_go_first_and_alike_for_all_choices(context):
    asked, shots = item(9, "what is 1234?", ("1", "23456")), [item(row, f"shot {row}") for row in range(6)]
    (prompt,) = fit_prompts(TASK, [asked], [shots], Vocabulary.of_run(tokenizer()), context)

    def text(count):
        return "Pick:\n\n" + "".join(f"shot {row} yes\n\n" for row in range(6 - count, 6)) + "what is 1234?"

    fitting = [count for count in range(7) if len(encode(f"{text(count)} 23456")) <= context + 1]
    assert prompt.shots == max(fitting, default=0)
    assert prompt.texts == [text(prompt.shots)] * 2
    assert bool(prompt.cut) == (not fitting)
    for span, answer in zip(prompt.spans, asked.answers, strict=True):
        assert span.tokens[: span.start].tolist() == encode(text(prompt.shots))[prompt.cut :]
        assert tokenizer().decode(span.tokens[span.start :]) == f" {answer}"
