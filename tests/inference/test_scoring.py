import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scaling.errors import InputError
from scaling.inference import LanguageModel, Span, prefixes
from scaling.inference.scoring import score_spans, windows
from tests.inference.tiny import ONE_DEVICE, VARIANTS, encode, tiny, tokenizer
from tests.support import prose


def branching_spans(seed, count):
    """Each goes on from some point of an earlier one; some repeat it, or end inside it."""
    chance, sequences = np.random.default_rng(seed), [[5, 6]]
    for _ in range(count):
        stem = sequences[chance.integers(len(sequences))]
        grown = stem[: chance.integers(len(stem) + 1)] + chance.integers(300, size=chance.integers(60)).tolist()
        sequences.append(grown[:97] if len(grown) > 1 else stem)
    return [Span(np.array(tokens, np.int32), int(chance.integers(1, len(tokens)))) for tokens in sequences]


def check(reference, model, spans, tolerance=2e-4):
    found, expected = score_spans(model.runner, spans), [reference.score(*span) for span in spans]
    np.testing.assert_allclose([s.logprob for s in found], [s[0] for s in expected], atol=tolerance, rtol=1e-6)
    assert [s.is_greedy for s in found] == [s[1] for s in expected]


@pytest.mark.parametrize("preset", VARIANTS)
def test_sharing_prefixes_changes_no_score(preset, monkeypatch):
    monkeypatch.setattr(prefixes, "_CPU_CHUNK", 16)  # so that paths cross chunks, and chunks cross heads
    reference = tiny(preset)
    greedy = Span(np.array([7, 8, *reference.greedy([7, 8], 5)], np.int32), 2)
    check(reference, reference.model, [*branching_spans(0, 40), greedy])
    assert score_spans(reference.model.runner, [greedy])[0].is_greedy


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(0, 30))
def test_any_tree_scores_as_its_sequences_do_alone(seed, count):
    check(tiny("modern"), tiny("modern").model, branching_spans(seed, count))


def test_each_distinct_prefix_is_computed_once():
    sequences = [span.tokens for span in branching_spans(1, 60)]
    tree = prefixes.PrefixTree(tiny("modern").model.runner, sequences)
    distinct = {tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens) + 1)}
    assert set(np.concatenate(tree.nodes)) == set(range(len(distinct)))
    assert tree.chunks == -(-len(distinct) // tree.chunk)


def test_on_a_mesh_the_weights_are_split_and_the_scores_stay():
    model = tiny("modern").on({"data": 2, "fsdp": 2, "tensor": 2})
    check(tiny("modern"), model, branching_spans(2, 13))
    assert model.runner._layers[0]["blocks.up"].addressable_shards[0].data.shape == (48, 16)
    prompts = ["a", *(text[:length] for text, length in zip(prose(2), (20, 70), strict=True))]
    assert [new.tokens for new in model.generate(prompts, max_tokens=5)] == [
        tiny("modern").greedy(encode(prompt), 5) for prompt in prompts
    ]
    with pytest.raises(InputError, match="does not fit the 8 devices"):
        tiny("modern").on({"data": 16})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_accelerators_path_on_a_cpu(dtype):
    reference = tiny("modern")
    model = reference.on(ONE_DEVICE, dtype)
    model.backend = dataclasses.replace(model.backend, platform="tpu")
    spans = branching_spans(3, 150)
    assert prefixes.PrefixTree(model.runner, [span.tokens for span in spans]).lanes > 1
    found, expected = [s.logprob for s in score_spans(model.runner, spans)], [reference.score(*s)[0] for s in spans]
    np.testing.assert_allclose(found, expected, rtol=1e-5 if dtype == "float32" else 1e-2)
    (new,) = model.generate("ab", max_tokens=4, beams=2)
    assert new.logprob == pytest.approx(reference.score(encode("ab") + new.tokens, len(encode("ab")))[0], rel=2e-2)


@given(st.integers(1, 12), st.data())
def test_windows_score_each_token_once_with_all_the_context_that_fits(context, data):
    stride, length = data.draw(st.integers(1, context)), data.draw(st.integers(2, 3 * context + 2))
    found = list(windows(Span(np.arange(length), 1), context, stride))
    assert [token for tokens, start in found for token in tokens[start:]] == list(range(1, length))
    assert all(start >= 1 and len(tokens) == min(length, context + 1) for tokens, start in found)
    assert all(len(tokens) - start <= stride for tokens, start in found[1:])


def test_the_join_of_context_and_continuation():
    reference, word = tiny("modern"), next(w for w in prose(1)[0].split() if encode(f" {w}")[1:] != encode(w))
    pair = next(
        tokenizer().decode([t])
        for t in range(258, 300)
        if tokenizer().decode([t]).isalpha() and len(tokenizer().decode([t])) == 2
    )
    found = reference.model.loglikelihood(
        [
            ("ab", f" {word}"),
            ("ab ", word),
            ("ab\n", "c"),
            ("", word),
            (" ", word),
            (f"1{pair[0]}", pair[1]),
            (f"1{pair[0]}", f"{pair[1]}2"),
        ]
    )
    start, context = [tokenizer().separator], encode(f"1{pair[0]}")
    expected = [
        *[(encode(f"ab {word}"), len(encode("ab")))] * 2,
        (encode("ab\nc"), len(encode("ab"))),
        (start + encode(word), 1),
        (start + encode(f" {word}"), 1),
        (encode(f"1{pair}"), 1),  # the harness would have nothing left to score
        (context + encode("2"), len(context)),  # the harness's rule
    ]
    np.testing.assert_allclose([s.logprob for s in found], [reference.score(*span)[0] for span in expected], atol=1e-4)
    (exact,) = reference.model.vocabulary.spans([(f"1{pair[0]}", f"{pair[1]}2")], as_harness=False)
    assert (exact.tokens.tolist(), exact.start) == (encode(f"1{pair}2"), 1)


def test_a_long_context_loses_its_start_and_says_so(caplog):
    reference, text = tiny("modern"), prose(1)[0].strip()
    ((logprob, _),) = reference.model.loglikelihood([(text, " ab")])
    assert logprob == pytest.approx(reference.score(encode(f"{text} ab")[-97:], 97 - len(encode(" ab")))[0], abs=1e-4)
    assert "1 of 1 pairs lose their start" in caplog.text


@pytest.mark.parametrize("pairs", [[("a", "")], ["ab"], [("a", 1)], [("a", "\ud800")]])
def test_what_cannot_be_scored_is_refused(pairs):
    with pytest.raises(InputError):
        tiny("modern").model.loglikelihood(pairs)


def test_damaged_weights_give_no_score_and_no_text():
    reference = tiny("modern")
    params = reference.params | {"final_norm_gain": np.full(32, np.nan, np.float32)}
    model = LanguageModel.from_params(reference.config, params, tokenizer(), mesh=ONE_DEVICE)
    for use in (lambda: model.loglikelihood([("a", " b")]), lambda: model.generate("a")):
        with pytest.raises(InputError, match="not numbers"):
            use()
    assert model.loglikelihood([]) == model.generate([]) == []
