"""Log-probabilities of spans of tokens. The output head runs only where a token is scored."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from scaling.devices.mesh import constrain
from scaling.errors import InputError
from scaling.inference.prefixes import arrange
from scaling.inference.runner import Runner, bucket
from scaling.inference.sampling import logprobs_of
from scaling.model import Model, Params, cached

_CHUNKS_PER_HEAD = 16  # a chunk may score a few tokens only, which are not worth reading the head for
_TREE_TOKENS = 2**24  # of one tree's sequences, which bounds the host's memory


class Span(NamedTuple):
    tokens: np.ndarray
    start: int  # the first scored token; at least 1


class Score(NamedTuple):
    logprob: float
    is_greedy: bool


def windows(span: Span, context: int, stride: int) -> Iterator[Span]:
    """Pieces that fit the context and score each token once: `stride` of them, after as many others as fit."""
    tokens, start = span
    while start < len(tokens):
        end = min(len(tokens), max(start + stride, context + 1))
        first = max(0, end - context - 1)
        yield Span(tokens[first:end], start - first)
        start = end


def check_numbers(logprobs: np.ndarray) -> None:
    if np.isnan(logprobs).any():
        raise InputError("the model's outputs are not numbers: its weights are damaged, or its run diverged")


def gather_states(model: Model, chunks: list[Array], nodes: Int[Array, " rows"]) -> Float[Array, "rows width"]:
    return constrain(jnp.stack(chunks).reshape(-1, model.config.width)[nodes], "batch", None)


def _score(
    model: Model, params: Params, states: Float[Array, "rows width"], targets: Int[Array, " rows"]
) -> tuple[Float[Array, " rows"], Bool[Array, " rows"]]:
    logits = cached.logits(model, params, states)
    return logprobs_of(logits, targets[:, None])[:, 0], jax.lax.top_k(logits, 1)[1][:, 0] == targets


def _score_tree(runner: Runner, spans: Sequence[Span], advance: Callable[[float], None]) -> np.ndarray:
    """For each span, its log-probability and how many of its tokens are not the greedy choice."""
    tree, vocab = arrange(runner, [span.tokens[:-1] for span in spans]), runner.config.vocab
    asked = [
        nodes[start - 1 :] * vocab + tokens[start:] for nodes, (tokens, start) in zip(tree.nodes, spans, strict=True)
    ]
    distinct, answers = np.unique(np.concatenate(asked), return_inverse=True)
    nodes, targets = np.divmod(distinct, vocab)
    most, size = runner.shards * (256 if runner.on_cpu else 2048), _CHUNKS_PER_HEAD * tree.lanes * tree.chunk
    passes, found = tree.run(), []
    for first in range(0, tree.chunks * tree.lanes * tree.chunk, size):
        chunks = []
        for states, _ in itertools.islice(passes, _CHUNKS_PER_HEAD):
            chunks.append(states)
            # One chunk behind: the devices stay busy, and no more than two chunks' keys are alive.
            chunks[-2:][0].block_until_ready()
            advance(len(spans) / tree.chunks)
        chunks += chunks[:1] * (bucket(len(chunks), _CHUNKS_PER_HEAD if runner.is_tiny else 1) - len(chunks))
        low, high = np.searchsorted(nodes, [first, first + size]).tolist()
        for start in range(low, high, most):
            count = min(most, high - start)
            rows = start + np.arange(most if runner.is_tiny else runner.padded_rows(max(16, count))) % count
            states = runner.compiled(gather_states)(chunks, nodes[rows] - first)
            found.append((count, runner.compiled(_score, to_host=True)(runner.params, states, targets[rows])))
    logprobs, greedy = np.concatenate([np.array(pair)[:, :count] for count, pair in jax.device_get(found)], 1)
    owners = np.repeat(np.arange(len(spans)), [len(part) for part in asked])
    return np.stack([np.bincount(owners, values[answers]) for values in (logprobs, 1 - greedy)], 1)


def score_spans(
    runner: Runner, spans: Sequence[Span], advance: Callable[[float], None] = lambda _: None
) -> list[Score]:
    """A span that is longer than the context is scored in windows. `advance` hears how many more spans are done."""
    context = runner.config.context
    pieces = [(owner, piece) for owner, span in enumerate(spans) for piece in windows(span, context, context)]
    totals, most = np.zeros((len(spans), 2)), max(1, _TREE_TOKENS // context)
    for start in range(0, len(pieces), most):
        owners, part = zip(*pieces[start : start + most], strict=True)
        np.add.at(
            totals, list(owners), _score_tree(runner, part, lambda done: advance(done * len(spans) / len(pieces)))
        )
    check_numbers(totals)
    return [Score(float(logprob), bool(misses == 0)) for logprob, misses in totals]
