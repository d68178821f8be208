"""Greedy, sampled and beam decoding: one loop, in which the first two have one beam.

A prompt has one row of the cache. Its beams append to that row and see their own ancestors through the mask,
so the prompt is held once and the cache is never reordered.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from scaling.devices.mesh import constrain
from scaling.inference.prefixes import arrange
from scaling.inference.runner import Runner, bucket
from scaling.inference.sampling import Strategy, distribution, logprobs_of, sample
from scaling.inference.scoring import check_numbers, gather_states
from scaling.inference.text import Vocabulary, Written
from scaling.model import Model, Params, cached
from scaling.model.cached import Cache

Finish = Literal["end", "stop", "max_tokens", "context"]
_HEADROOM = 64  # slots


@dataclass(frozen=True)
class Generation:
    text: str  # without the end token, or the stop string and what follows it
    tokens: list[int]  # all the new ones
    logprob: float  # of `tokens` under the model itself, before temperature and cuts
    finish: Finish | None  # None while it goes on

    def repetition(self, n: int = 4) -> float:
        """The share of the tokens' n-grams that came before (Welleck et al., 2020)."""
        grams = [tuple(self.tokens[start : start + n]) for start in range(len(self.tokens) - n + 1)]
        return 1 - len(set(grams)) / len(grams) if grams else 0.0


class _Beam(NamedTuple):
    tokens: list[int]
    logprob: float
    parent: int  # the beam that it grew from at the last step
    finish: Finish | None
    written: Written


class Search:
    """One prompt's live beams and its finished ones."""

    def __init__(self, number: int, prompt: np.ndarray, context: int, strategy: Strategy, vocabulary: Vocabulary):
        self.number, self.prompt, self._strategy, self._vocabulary = number, prompt, strategy, vocabulary
        self.limit = min(strategy.max_tokens, context + 1 - len(prompt))
        self.live: list[_Beam] = [_Beam([], 0.0, 0, None, vocabulary.nothing_after(prompt))]
        self._finished: list[_Beam] = []

    def _stop_in(self, text: str) -> int | None:
        """Where the first stop string starts."""
        start = 0 if self._strategy.stop_at_first_spaces else len(text) - len(text.lstrip(" "))
        return min((place for stop in self._strategy.stop if (place := text.find(stop, start)) >= 0), default=None)

    def _finish(self, tokens: list[int], written: Written) -> Finish | None:
        if tokens[-1] in self._vocabulary.ends:
            return "end"
        if self._stop_in(written.text) is not None:
            return "stop"
        if len(tokens) == self.limit:
            return "max_tokens" if self.limit == self._strategy.max_tokens else "context"
        return None

    def _score(self, logprob: float, length: int) -> float:
        return logprob / length**self._strategy.length_penalty

    def advance(self, tokens: Int[np.ndarray, "beams options"], logprobs: Float[np.ndarray, "beams options"]) -> None:
        width, parents = self._strategy.beams, self.live
        totals = logprobs[: len(parents)] + np.array([[beam.logprob] for beam in parents])
        self.live = []
        for rank, place in enumerate(np.argsort(-totals, axis=None, kind="stable")[: 2 * width]):
            parent, option = divmod(int(place), totals.shape[1])
            if len(self.live) == width or totals[parent, option] == -np.inf:
                break
            grown, written = [*parents[parent].tokens, int(tokens[parent, option])], parents[parent].written
            if grown[-1] not in self._vocabulary.ends:
                written = self._vocabulary.extend(written, grown[-1])
            beam = _Beam(grown, float(totals[parent, option]), parent, self._finish(grown, written), written)
            if beam.finish is None:
                self.live.append(beam)
            elif rank < width:
                self._finished.append(beam)
        self._finished.sort(key=lambda beam: -self._score(beam.logprob, len(beam.tokens)))
        del self._finished[width:]
        if self.live and self._finished:
            scores = [self._score(beam.logprob, len(beam.tokens)) for beam in self._finished]
            now, at_limit = (self._score(self.live[0].logprob, n) for n in (len(self.live[0].tokens), self.limit))
            # No live beam can win any more; or, by the rule of `transformers`, none is likely to.
            if max(now, at_limit) <= scores[0] or (len(scores) == width and now <= scores[-1]):
                self.live = []

    def result(self) -> Generation:
        beam = (self.live or self._finished)[0]
        text = beam.written.text
        end = self._stop_in(text)
        if beam.finish is None:  # hold back half a character, and what may turn into a stop string
            text, stops = beam.written.settled + beam.written.unsettled.rstrip("\ufffd"), self._strategy.stop
            end = len(text) - max((n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n])), default=0)
        return Generation(text[:end], beam.tokens, beam.logprob, beam.finish)


def _gather_cache(model: Model, chunks: list[Cache], nodes: Int[Array, "rows slots"]) -> Cache:
    def gather(*parts: Array) -> Array:
        by_node = jnp.stack(parts).swapaxes(2, 3).reshape(-1, *parts[0].shape[1::2])
        return constrain(by_node[nodes].swapaxes(1, 2), "batch", "heads", None, None)

    return jax.tree.map(gather, *chunks)


def _read_prompts(runner: Runner, prompts: Sequence[np.ndarray], slots: int) -> tuple[Array, list[Cache]]:
    """The state at each prompt's last token, and a cache in which each prompt starts its row."""
    tree = arrange(runner, prompts)
    chunks = list(tree.run())
    states, caches = zip(*chunks, *chunks[:1] * (bucket(len(chunks)) - len(chunks)), strict=True)
    nodes = np.stack([np.pad(path, (0, slots - len(path)), "edge") for path in tree.nodes])
    cache = [runner.compiled(_gather_cache)(list(layer), nodes) for layer in zip(*caches, strict=True)]
    return runner.compiled(gather_states)(list(states), nodes[:, -1]), cache


def _propose(
    model: Model, params: Params, states: Array, draw: tuple | None, *, options: int, known: int
) -> tuple[Int[Array, "rows options"], Float[Array, "rows options"]]:
    """The likeliest tokens, or one drawn; and their log-probabilities. Ids from `known` on only pad the vocabulary."""
    logits = cached.logits(model, params, states.reshape(-1, states.shape[-1]))
    if draw is not None:
        tokens = sample(distribution(logits[:, :known], *draw[:3]), *draw[3:])[:, None]
    else:
        tokens = jax.lax.top_k(logits[:, :known], options)[1]
    return tokens, logprobs_of(logits, tokens)


def _capacity(used: int, at_most: int) -> int:
    """Slots for the cache. Every step reads them all, but growing copies them and compiles the block again."""
    step = bucket(at_most // 8, 32)
    return min(bucket(used + _HEADROOM), -(-at_most // step) * step)


def decode(runner: Runner, searches: Sequence[Search], strategy: Strategy, known: int) -> Iterator[None]:
    """Advances one batch of searches to their ends, and yields after each token."""
    beams, options = strategy.beams, 1 if strategy.beams == 1 else min(known, 2 * strategy.beams)
    propose: Callable = functools.partial(
        runner.compiled(_propose, to_host=True, static_argnames=("options", "known")), options=options, known=known
    )
    top_k = strategy.top_k if 0 < (strategy.top_k or 0) < known else None
    shape = strategy.used_temperature, top_k, None if strategy.top_p == 1 else strategy.top_p
    rows = [searches[min(row, len(searches) - 1)] for row in range(runner.padded_rows(len(searches)))]
    used = max(len(search.prompt) for search in searches)
    at_most = used + beams * max(search.limit for search in searches)
    states, cache = _read_prompts(runner, [search.prompt for search in rows], slots := _capacity(used, at_most))
    lengths = np.array([len(search.prompt) for search in rows])
    seen = np.arange(slots) < lengths[:, None, None]  # [row, beam, slot]
    real = len(searches)  # the rows after these only fill the batch
    for step in range(strategy.max_tokens):
        draw = (
            (*shape, strategy.seed, np.array([search.number for search in rows]), step)
            if strategy.used_temperature
            else None
        )
        tokens, logprobs = (
            x.reshape(len(rows), -1, options) for x in jax.device_get(propose(runner.params, states, draw))
        )
        check_numbers(logprobs)
        fed, parents = np.zeros((2, len(rows), beams), np.int32)
        for row, search in enumerate(rows[:real]):
            if search.live:
                search.advance(tokens[row], logprobs[row])
            for index, beam in enumerate(search.live):
                fed[row, index], parents[row, index] = beam.tokens[-1], beam.parent
        yield
        if not (going := [row for row, search in enumerate(rows[:real]) if search.live]):
            return
        if not runner.model.is_cached:
            written = [[beam.tokens for beam in search.live] + [[]] * (beams - len(search.live)) for search in rows]
            whole = [np.array([*s.prompt, *new], np.int32) for s, own in zip(rows, written, strict=True) for new in own]
            states, _ = _read_prompts(runner, whole, max(map(len, whole)))
            continue
        # The cache grows as it fills, and the batch shrinks once three quarters of it have ended.
        kept = np.arange(len(rows))
        slots = seen.shape[2] if used + beams <= seen.shape[2] else _capacity(used + beams, at_most)
        if 4 * runner.padded_rows(len(going)) <= len(rows):
            kept, real = np.resize(going, runner.padded_rows(len(going))), len(going)
        cache, rows, lengths = runner.resize(cache, kept, slots), [rows[row] for row in kept], lengths[kept]
        seen = np.pad(seen[kept[:, None], parents[kept]], [(0, 0), (0, 0), (0, slots - seen.shape[2])])
        itself = np.broadcast_to(np.eye(beams, dtype=bool), (len(rows), beams, beams))
        positions = np.minimum(lengths + step, runner.config.context - 1)[:, None].repeat(beams, 1)
        states, new = runner.forward(cache, fed[kept], positions, np.concatenate([seen, itself], 2))
        cache = runner.store(cache, new, np.tile(used + np.arange(beams), (len(rows), 1)))
        seen[:, :, used : used + beams] = itself
        used += beams
