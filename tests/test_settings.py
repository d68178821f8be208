import pytest
from hypothesis import given
from hypothesis import strategies as st

from scaling.config import Schedule
from scaling.errors import InputError
from scaling.io.numbers import format_count, parse_number
from scaling.io.settings import parse_yaml


@pytest.mark.parametrize(
    ("text", "value"), [("20B", 20e9), ("8.2m", 8_200_000), ("1e-3", 0.001), (" 1_000 ", 1000), ("010", 10)]
)
def test_numbers(text, value):
    assert parse_number(text) == value


@pytest.mark.parametrize("text", ["", "M", "nan", "inf", "1,5", "1e999999999", "2GB"])
def test_what_is_no_number(text):
    with pytest.raises(ValueError, match="not a number"):
        parse_number(text)


@given(st.floats(1e-3, 1e30))
def test_a_formatted_count_reads_back(value):
    assert parse_number(format_count(value)) == pytest.approx(value, rel=5.1e-3)


def test_yaml_as_windows_saves_it():
    assert parse_yaml(b"\xef\xbb\xbfTrain:\r\n\r\n  Seed: 010\r\nname: no\r\n", "f") == {
        "train": {"seed": "010"},
        "name": "no",
    }


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(10))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\nA: 3", "line 3: the key 'a' is given twice"),
        ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("[" * 5000, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        (BOMB, "more than 100,000 values"),
        ("a: [1\nb: 2", "line 2"),
    ],
    ids=range(6),
)
def test_bad_yaml_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_yaml(text, "study.yaml")


def test_schedules_agree_with_optax():
    import optax

    cosine = Schedule(steps=100, warmup_steps=10, decay="cosine", decay_steps=90, floor=0.1)
    expected = optax.warmup_cosine_decay_schedule(0, 1, 10, 100, 0.1)
    assert [cosine.factor(step) for step in range(10, 100)] == pytest.approx(
        [float(expected(n)) for n in range(10, 100)], abs=1e-6
    )
    cooldown = Schedule(steps=10, warmup_steps=2, decay="cooldown", decay_steps=4, floor=0)
    assert [cooldown.factor(step) for step in range(10)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
