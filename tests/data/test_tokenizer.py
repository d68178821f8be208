import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from scaling.data.tokenizer import load_tokenizer, train_tokenizer
from scaling.errors import InputError
from tests.support import prose


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer([*prose(20), "def f():\n    if x:\n        return '▁ ▁a'\r\n" * 50], 330)


@given(st.text() | st.text(" \n\r\t▁ab<>/s\0"))
@example("def f():\n    return  1 \r\n\tx\xa0y 😀 三国演义 ▁a ▁ </s> <unk> <0x41>\ufeff ")
def test_nothing_is_lost(tokenizer, text):
    (tokens,) = tokenizer.encode([text])
    assert tokenizer.decode(tokens) == text
    assert tokenizer.separator not in tokens


def test_chinese_fits_a_vocabulary_smaller_than_its_alphabet():
    text = "".join(chr(0x4E00 + number * number % 3001) for number in range(20_000))
    tokenizer = train_tokenizer([text], 400)
    (tokens,) = tokenizer.encode([text])
    assert (tokenizer.vocab, tokenizer.decode(tokens)) == (400, text)
    assert len(tokens) < len(text.encode())


def test_a_saved_tokenizer_is_the_same(tokenizer, tmp_path):
    tokenizer.save(str(tmp_path))
    assert load_tokenizer(str(tmp_path)).digest == tokenizer.digest


@pytest.mark.parametrize(("vocab", "message"), [(100, "at least 266"), (50_000, r"has text for \d+ at most")])
def test_an_impossible_vocabulary_is_refused(vocab, message):
    with pytest.raises(InputError, match=message):
        train_tokenizer(prose(5), vocab)
