"""How the next token is chosen from its logits."""

from typing import Annotated, Self

import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float, Int

from scaling.config import Seed
from scaling.io.settings import Count, Fraction, NonNegative, OneOrMany, Settings, Whole

Rows = Float[Array, "rows vocab"]
_MOST_BEAM_TOKENS = 2**16  # each has a slot in the cache


class Strategy(Settings):
    max_tokens: Count = 64
    temperature: NonNegative | None = None  # 0 is greedy. Left out, it is 1 with top_k or top_p, and 0 without
    top_k: Whole | None = None  # 0 keeps all
    top_p: Annotated[Fraction, pydantic.Field(gt=0)] | None = None
    beams: Annotated[Count, pydantic.Field(le=256)] = 1
    length_penalty: Annotated[float, pydantic.Field(allow_inf_nan=False, ge=-10, le=10)] = 1.0
    stop: Annotated[tuple[Annotated[str, pydantic.Field(min_length=1)], ...], OneOrMany] = ()
    stop_at_first_spaces: bool = True  # False where those only part a prompt from its answer
    seed: Seed = 0

    @property
    def used_temperature(self) -> float:
        return float(bool(self.top_k or self.top_p)) if self.temperature is None else self.temperature

    @pydantic.model_validator(mode="after")
    def _check_beams(self) -> Self:
        if self.beams > 1 and self.used_temperature:
            raise ValueError("beam search does not sample: leave out temperature, top_k and top_p, or beams")
        if self.beams > 1 and self.beams * self.max_tokens > _MOST_BEAM_TOKENS:
            raise ValueError(f"beams × max_tokens may be at most {_MOST_BEAM_TOKENS:,}")
        return self


def logprobs_of(logits: Rows, tokens: Int[Array, "rows options"]) -> Float[Array, "rows options"]:
    top = logits.max(1, keepdims=True)
    return jnp.take_along_axis(logits, tokens, 1) - top - jnp.log(jnp.exp(logits - top).sum(1, keepdims=True))


def _keep_leading(probabilities: Rows, weights: Rows, budget: Float[Array, ""]) -> Rows:
    """Keeps a token if the weights of those that rank before it sum to less than `budget`. Ties rank by index.

    The cut is found by bisection, since sorting a vocabulary takes as long as a small model's whole forward pass.
    """
    budget = budget * (1 - 1e-6)  # a sum that equals the budget may be rounded to just below it
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)  # these order as the floats do

    def raise_cut(step: Array, cut: Array) -> Array:
        higher = cut | (1 << (29 - step))
        return jnp.where((weights * (bits >= higher)).sum(1, keepdims=True) >= budget, higher, cut)

    cut = jax.lax.fori_loop(0, 30, raise_cut, jnp.zeros((len(bits), 1), jnp.int32))
    tied = bits == cut
    before = (weights * (bits > cut)).sum(1, keepdims=True) + weights * (jnp.cumsum(tied, 1) - 1)
    return jnp.where((bits > cut) | (tied & (before < budget)), probabilities, 0)


def distribution(logits: Rows, temperature: Array, top_k: Array | None, top_p: Array | None) -> Rows:
    """Temperature, then top-k, then top-p of what is left: the order of `transformers`."""
    probabilities = jax.nn.softmax((logits - logits.max(1, keepdims=True)) / jnp.maximum(temperature, 1e-30))
    if top_k is not None:
        probabilities = _keep_leading(probabilities, jnp.ones_like(probabilities), top_k)
    if top_p is not None:
        probabilities = _keep_leading(probabilities, probabilities / probabilities.sum(1, keepdims=True), top_p)
    return probabilities / probabilities.sum(1, keepdims=True)


def sample(probabilities: Rows, seed: Array, prompts: Int[Array, " rows"], step: Array) -> Int[Array, " rows"]:
    """A draw depends on the seed, the prompt's number and the step, and so not on the batch."""

    def draw(row: Array, prompt: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), prompt), step)
        return jax.random.categorical(key, jnp.log(row))

    return jax.vmap(draw)(probabilities, prompts)
