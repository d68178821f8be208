import dataclasses
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scaling.errors import InputError
from scaling.inference import Generation, LanguageModel, Strategy
from scaling.inference.sampling import distribution, sample
from tests.inference.tiny import ONE_DEVICE, VARIANTS, encode, tiny, tokenizer
from tests.support import prose

PROMPTS = [text[:length] for text, length in zip(prose(4), (1, 9, 40, 25), strict=True)]
cut = jax.jit(distribution)


@pytest.mark.parametrize("preset", VARIANTS)
def test_cached_and_ragged_is_uncached_and_alone(preset):
    reference = tiny(preset)
    for prompt, new in zip(PROMPTS, reference.model.generate(PROMPTS, max_tokens=12), strict=True):
        assert new.tokens == reference.greedy(encode(prompt), 12)
        assert new.logprob == pytest.approx(
            reference.score(encode(prompt) + new.tokens, len(encode(prompt)))[0], abs=1e-4
        )


def test_rows_that_end_early_leave_the_others_alone_and_the_context_ends_all():
    reference, text = tiny("modern"), encode(prose(1)[0])
    prompts = [np.array(text[:length], np.int32) for length in (96, 95, 90, 70)]
    found = reference.model.continue_tokens(prompts, Strategy(max_tokens=200), lambda _: None)
    assert [new.tokens for new in found] == [reference.greedy(prompt, 97 - len(prompt)) for prompt in prompts]
    assert [new.finish for new in found] == ["end" if new.tokens[-1] == 1 else "context" for new in found]
    with pytest.raises(InputError, match=r"prompt 2 has \d+ tokens; the model's context is 96"):
        reference.model.generate(["a", prose(1)[0]])


@pytest.mark.parametrize(("top_p", "kept"), [(0.75, 2), (0.76, 3), (1e-9, 1), (0.5, 1), (0.875, 3), (1.0, 4)])
def test_top_p_at_its_boundaries(top_p, kept):
    assert np.count_nonzero(cut(np.log([[0.125, 0.5, 0.125, 0.25]]), 1.0, None, top_p)) == kept


@given(
    st.lists(st.integers(-6, 6), min_size=9, max_size=9),
    st.sampled_from([0.5, 1.0, 3.0]),
    st.integers(1, 9),
    st.sampled_from([0.013, 0.317, 0.707, 0.931]),
)
def test_temperature_top_k_and_top_p_together_match_a_sort(logits, temperature, top_k, top_p):
    order = np.argsort(np.negative(logits), kind="stable")[:top_k]
    weights = np.exp(np.array(logits)[order] / temperature)
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    expected = np.zeros(9)
    expected[order] = weights / weights.sum()
    np.testing.assert_allclose(cut(np.float32([logits]), temperature, top_k, top_p)[0], expected, atol=1e-6)


def test_draws_follow_the_distribution():
    probabilities = np.float32([0.5, 0, 0.3, 0.2])
    counts = np.bincount(jax.jit(sample)(np.tile(probabilities, (4000, 1)), 0, np.arange(4000), 0))
    np.testing.assert_allclose(counts / 4000, probabilities, atol=0.025)
    assert counts[1] == 0


def test_a_seed_fixes_the_sample_whatever_the_batch():
    reference, options = tiny("modern"), {"max_tokens": 8, "temperature": 0.9, "top_k": 5, "top_p": 0.99}

    def tokens(prompts, seed):
        return [new.tokens for new in reference.model.generate(prompts, seed=seed, **options)]

    first, twin, *_ = tokens([PROMPTS[1], *PROMPTS[1:]], 3)
    assert [first] == tokens(PROMPTS[1], 3) != tokens(PROMPTS[1], 4)
    assert first != twin
    logprobs = reference.logprobs(encode(PROMPTS[1]) + first[:-1])[-8:]
    assert all(token in np.argsort(-row)[:5] for token, row in zip(first, logprobs, strict=True))


def test_ids_that_only_pad_the_vocabulary_are_never_written():
    written = tiny("modern", vocab=600).model.generate("ab", max_tokens=20, temperature=5)[0].tokens
    assert max(written) < tokenizer().vocab


def test_an_exhaustive_beam_is_brute_force():
    reference, prompt, winners = tiny("modern", vocab=4), [0, 2, 3, 3, 2, 0], set()
    end = int(reference.logprobs(prompt)[-1].argmin())
    stored = reference.model.stored
    small = type("FourTokens", (), {"vocab": 4, "decode": staticmethod(lambda tokens: "".join(map(str, tokens)))})
    vocabulary = dataclasses.replace(stored.vocabulary, tokenizer=small, ends=(end,))
    model = LanguageModel(dataclasses.replace(stored, vocabulary=vocabulary), mesh=ONE_DEVICE)
    every = [list(new) for n in range(1, 5) for new in itertools.product(range(4), repeat=n)]
    every = [new for new in every if end not in new[:-1] and (new[-1] == end or len(new) == 4)]
    logprobs = [reference.score(prompt + new, len(prompt))[0] for new in every]
    for penalty in (0, 0.6, 1):
        best = int(np.argmax([logprob / len(new) ** penalty for new, logprob in zip(every, logprobs, strict=True)]))
        strategy = Strategy(max_tokens=4, beams=108, length_penalty=penalty)
        (found,) = model.continue_tokens([np.array(prompt, np.int32)], strategy, lambda _: None)
        assert (found.tokens, found.logprob) == (every[best], pytest.approx(logprobs[best], abs=1e-4))
        winners.add(len(found.tokens))
    assert len(winners) > 1  # or the penalty was never put to the test


def test_beams_in_a_ragged_batch_match_a_plain_search():
    reference = tiny("gpt3")
    for prompt, found in zip(PROMPTS, reference.model.generate(PROMPTS, max_tokens=9, beams=3), strict=True):
        beams = [(0.0, [])]
        for _ in range(9):
            grown = [
                (total + logprob, [*new, token])
                for total, new in beams
                for token, logprob in enumerate(reference.logprobs(encode(prompt) + new)[-1])
            ]
            beams = sorted(grown, reverse=True)[:3]
        assert found.tokens == beams[0][1]


def test_stop_strings_and_streaming():
    model, options = tiny("modern").model, {"max_tokens": 40, "temperature": 1, "seed": 1}
    (whole,) = model.generate("ab", **options)
    start = next(i for i in range(8, len(whole.text)) if whole.text[i : i + 3].isascii())
    stop = whole.text[start : start + 3]
    steps = list(model.stream("ab", stop=[stop, "never"], **options))
    assert (steps[-1].text, steps[-1].finish) == (whole.text[: whole.text.index(stop)], "stop")
    assert steps[-1].tokens == whole.tokens[: len(steps)] != whole.tokens
    assert all(later.text.startswith(step.text) for step, later in itertools.pairwise(steps))
    assert model.generate("ab", stop="ab", max_tokens=1)[0].finish == "max_tokens"  # the prompt's own does not count


def test_repetition():
    assert Generation("", [1, 2, 1, 2, 1, 2, 1], 0, None).repetition() == 0.5
    assert Generation("", [1, 1], 0, None).repetition() == 0


@pytest.mark.parametrize(
    "options",
    [{"top_p": 0}, {"top_p": 1.1}, {"temperature": -1}, {"beams": 2, "top_k": 3}, {"max_token": 1}, {"stop": ""}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError):
        tiny("modern").model.generate("a", **options)
