import io

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st

from scaling.data.tokenizer import SentencePiece, load_tokenizer, train_tokenizer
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


@given(st.lists(st.text() | st.text(" \n▁abeifx"), min_size=1))
@example(["", "  if x:  ", "", " ▁ ▁a", " ", *prose(3, 1), "三国 演义", ""])
def test_word_by_word_gives_the_same_tokens(tokenizer, texts):
    assert [list(tokens) for tokens in tokenizer._encode_by_word(texts)] == tokenizer._encode_whole(texts)


@pytest.mark.parametrize("options", [{}, {"split_by_whitespace": False}, {"add_dummy_prefix": True}])
def test_a_long_text_gets_sentencepieces_own_tokens(options):
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "add_dummy_prefix": False}
    texts, model = [text.strip() for text in prose(400)], io.BytesIO()
    settings = {"model_type": "bpe", "vocab_size": 900, "byte_fallback": True, "minloglevel": 2} | plain | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts[:50]), model_writer=model, **settings)
    ours = SentencePiece(model.getvalue())
    assert ours._pieces_stay_within_words == (not options)
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(texts)
    assert [list(tokens) for tokens in ours.encode(texts)] == expected


def test_chinese_fits_a_vocabulary_smaller_than_its_alphabet():
    text = "".join(chr(0x4E00 + number * number % 3001) for number in range(20_000))
    tokenizer = train_tokenizer([text], 400)
    (tokens,) = tokenizer.encode([text])
    assert (tokenizer.vocab, tokenizer.decode(tokens)) == (400, text)
    assert len(tokens) < len(text.encode())


def test_a_saved_tokenizer_is_the_same(tokenizer, tmp_path):
    tokenizer.save(str(tmp_path))
    assert load_tokenizer(str(tmp_path)).digest == tokenizer.digest


@pytest.mark.parametrize(("vocab", "message"), [(100, "at least 266"), (50_000, r"has enough text for \d+ at most")])
def test_an_impossible_vocabulary_is_refused(vocab, message):
    with pytest.raises(InputError, match=message):
        train_tokenizer(prose(5), vocab)
