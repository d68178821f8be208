import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scaling.config import UNSCORED
from scaling.errors import InputError
from scaling.evaluate import Task, built_in_tasks, load_task
from scaling.evaluate.rows import Row
from scaling.finetuning.examples import Encoded, encode, to_example
from scaling.finetuning.packed_batches import ABSENT, Batches, Costs
from scaling.inference.text import Vocabulary
from scaling.io.settings import validate
from tests.inference.tiny import tokenizer

CLASSES = {"name": "t", "prompt": "{{a}}", "choices": ["x", "y"], "label": "{{label}}"}
PAIR = CLASSES | {"texts": ["{{a}}", "{{b}}"]}


def numbered(lengths):
    return [Encoded([np.full(n, number) for n in each], number) for number, each in enumerate(lengths)]


@given(
    lengths=st.lists(st.lists(st.integers(2, 60), min_size=1, max_size=3), min_size=1, max_size=40),
    batch=st.integers(1, 12),
    shards=st.integers(1, 5),
)
def test_an_epoch_has_each_example_once_and_whole(lengths, batch, shards):
    batches, other = (Batches(numbered(lengths), batch, 2, 0, Costs(n, 32, 10 * n)) for n in (shards, 7))
    assert np.array_equal(batches.members, other.members), "the machine must not decide which examples share a step"
    seen, shapes = [], set()
    for step in range(batches.steps):
        packed = batches.packed(step, batches.rows)
        shapes.add(tuple(x.shape for x in packed))
        present = np.argwhere(packed.extracts[..., 0] != ABSENT)
        assert 0 < len(present) <= batch and batches.rows % shards == 0
        for row, slot in present:
            seen.append(number := int(packed.labels[row, slot]))
            ends = [end for end in packed.extracts[row, slot] if end != ABSENT]
            for end, length in zip(ends, lengths[number], strict=True):
                assert packed.tokens[row, end + 1 - length : end + 1].tolist() == [number] * length
                assert packed.positions[row, end + 1 - length : end + 1].tolist() == list(range(length))
        assert (packed.targets != UNSCORED).sum() == sum(n - 1 for i in seen[-len(present) :] for n in lengths[i])
    assert sorted(seen[: len(lengths)]) == sorted(seen[len(lengths) :]) == list(range(len(lengths)))
    assert len(shapes) <= 2


def test_little_is_padding_and_one_long_example_slows_one_step():
    lengths = [[int(n)] for n in 3 + np.random.default_rng(0).gamma(2, 10, 3200)]
    batches = Batches(numbered([*lengths[1:], [900]]), 32, 2, 0, Costs(1, 768, 1000))
    sizes = sorted(batches.packed(step, batches.rows).tokens.size for step in range(batches.steps))
    assert sizes[0] == sizes[-3] < 1.1 * batches.tokens / batches.steps < sizes[-2]
    first, second = ({frozenset(members) for members in epoch} for epoch in np.split(batches.members, 2))
    assert not first & second


@pytest.mark.parametrize(
    ("keys", "row", "expected", "cut"),
    [
        (PAIR | {"texts": "{{a}}"}, {"a": "123456"}, ["<123456>"], 0),
        (PAIR | {"texts": "{{a}}"}, {"a": " 123456789 "}, ["<1234567>"], 2),
        (CLASSES, {"a": "123456789"}, ["<3456789>"], 2),
        (PAIR, {"a": "123456789", "b": "00"}, ["<1234|00>"], 5),
        (PAIR | {"form": "similarity"}, {"a": "12345", "b": "6789"}, ["<123|678>", "<678|123>"], 6),
        (
            CLASSES | {"choices": "{{b}}", "before_answer": ""},
            {"a": "1234567", "b": ["8", "99"]},
            ["<4567|8>", "<4567|99>"],
            6,
        ),
        (
            {"name": "t", "prompt": "{{a}}", "target": "{{b}}", "before_answer": ""},
            {"a": "12345678", "b": "90"},
            ["34567890$"],
            2,
        ),
    ],
)
def test_the_forms_and_the_rule_for_cutting(keys, row, expected, cut):
    """Each digit is a token."""
    task, names = Task(**keys), {300: "<", 301: "|", 302: ">", tokenizer().separator: "$"}
    example = to_example(task, Row("", 1, row | {"label": 0}))
    (encoded,) = encode(task, [example], Vocabulary.of_run(tokenizer()), 303, 9)
    spelt = ["".join(names.get(token) or tokenizer().decode([token]) for token in each) for each in encoded.sequences]
    assert (spelt, encoded.cut) == (expected, cut)


def test_the_shipped_tasks_have_the_papers_forms():
    forms = {name: load_task(name).input_form for name in built_in_tasks()}
    assert [forms[name] for name in ("cola", "sick", "stsb", "hellaswag", "winogrande", "multi30k")] == [
        *("classification", "entailment", "similarity", "multiple_choice", "multiple_choice", "generation")
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (CLASSES | {"form": "Similarity"}, "takes 2 `texts`, not 0"),
        (CLASSES | {"form": "generation"}, "needs a `target` and no `choices`"),
        (PAIR | {"form": "entailment", "choices": "{{c}}"}, "the same `choices` in every row"),
        (PAIR | {"values": [1, 2, 3]}, "each choice a different number"),
        (PAIR | {"values": [1, 2], "metrics": "acc"}, "has no metric 'acc'; it has pearson"),
    ],
)
def test_a_form_that_does_not_suit_the_task_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        validate(Task, keys, "task.yaml")


@pytest.mark.parametrize(
    ("top", "label", "expected"),
    [
        *[(5, label, 3.8) for label in (3.8, " 3.80", "3,8", "3,800", "3.8E+00")],
        (5000, "4,000.5", 4000.5),
        (5000, "3,800", "could be 3.8 or 3800"),
        *[(5, label, "row 7: .* not a number from 0 to 5") for label in ("5.2", "nan", "high", "-1")],
    ],
)
def test_scores_as_people_write_them(top, label, expected):
    task, row = Task(**CLASSES, values=[0, top]), Row("f.csv", 7, {"a": "a", "label": label})
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            to_example(task, row)
    else:
        assert to_example(task, row).item[3:5] == (1, expected)
