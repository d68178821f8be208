"""Checks a model's plug-ins on a small copy of it: it must be causal, and inference must compute what training does."""

import contextlib
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from scaling import plugins
from scaling.config import MeshConfig, ModelConfig, Part
from scaling.devices.backend import PLAIN
from scaling.devices.mesh import make_mesh, sharding
from scaling.errors import InputError
from scaling.inference.runner import Runner
from scaling.inference.scoring import Span, score_spans
from scaling.model import Model, Params, cached
from scaling.spec.counts import check_counts

_LEAK, _DISAGREEMENT = 2e-5, 2e-4  # of the largest logit; rounding in float32 is some 1e-6
_MOST_SCORES = 2**26  # attention scores in one layer of the long copy: 2,048 positions with 16 heads
_CACHE_ADVICE = (
    "With cached=True, tokens may meet only in `block.attend` or `block.history`, and a token's place is in "
    "`block.positions`. Leave cached=True out to decode without a cache"
)


def small_copy(config: ModelConfig, layers: int = 4, context: int = 64) -> ModelConfig:
    """With as many heads, since a part may depend on their number. If the part does not run so narrow, just as wide."""
    context, shrink = min(config.context, context), max(1, config.head_dim // 8)
    window = config.window and min(config.window, max(1, context // 4))
    short = config.model_copy(
        update={"layers": min(config.layers, layers), "vocab": 61, "context": context, "window": window}
    )
    sizes = {name: getattr(config, name) // shrink for name in ("width", "mlp_width")}
    with contextlib.suppress(InputError):
        if Model(narrow := short.model_copy(update=sizes | {"head_dim": min(config.head_dim, 8)}), PLAIN).parameters:
            return narrow
    return short


def random_params(model: Model) -> Params:
    """Near those at initialization, but with none at zero, where it would hide the effect of others."""
    init = jax.jit(model.init, compiler_options=PLAIN.compiler_options)
    generator, start = np.random.default_rng(0), jax.device_get(init(jax.random.key(0)))

    def noise(name: str) -> np.ndarray:
        parameter = model.parameters[name]
        std = 0.2 if parameter.group == "vector" else parameter.shape[-2 if parameter.group == "matrix" else -1] ** -0.5
        return generator.normal(0, std, parameter.shape).astype(np.float32)

    return {name: x + noise(name) for name, x in start.items()}


def _decoded_logits(runner: Runner, tokens: np.ndarray) -> Iterator[np.ndarray]:
    """Of the last tokens, one at a time, after the others have filled the cache."""
    rows, time = tokens.shape
    cache, first = runner.empty_cache(rows, time), max(1, time - 3)
    for places in [np.arange(first), *np.arange(first, time)[:, None]]:
        visible = np.concatenate(
            [np.tile(np.arange(time) < places[0], (len(places), 1)), np.tri(len(places), dtype=bool)], 1
        )
        positions = np.tile(places, (rows, 1))
        states, new = runner.forward(cache, tokens[:, places], positions, np.tile(visible, (rows, 1, 1)))
        cache = runner.store(cache, new, positions)
        yield np.asarray(runner.compiled(cached.logits)(runner.params, states[:, -1]))


def _gap(found: np.ndarray, expected: np.ndarray, logits: np.ndarray) -> float:
    return np.nan_to_num(np.abs(found - expected), nan=np.inf).max() / np.abs(logits).max()


def _leak(forward: Callable[[np.ndarray], np.ndarray], tokens: np.ndarray) -> str | None:
    logits, time = forward(tokens), tokens.shape[1]
    if not np.isfinite(logits).all():
        return "gives logits that are NaN or infinite"
    # In a long sequence, the tokens change from the edges of likely chunks and windows, and from inside them.
    edges = 2 ** np.arange(6, (time - 1).bit_length())
    for cut in range(1, time) if time <= 64 else [*edges, *(edges + edges // 2 + 5)[:-1], time - 1]:
        changed = forward(np.where(np.arange(time) < cut, tokens, (tokens + 1) % logits.shape[-1]))
        if _gap(changed[:, :cut], logits[:, :cut], logits) > _LEAK:
            return f"looks ahead: changing the tokens from position {cut} on changes an earlier prediction"
    return None


def _fault(config: ModelConfig, only_leaks: bool) -> str | None:
    model, mesh = Model(config, PLAIN), make_mesh(MeshConfig(), jax.local_devices())
    check_counts(config, model.parameters)
    params, time = jax.device_put(random_params(model), sharding([], [], mesh)), config.context
    compiled = PLAIN.jit(lambda params, tokens: model.hidden(params, tokens) @ model.head(params).T, mesh)

    def forward(tokens: np.ndarray) -> np.ndarray:
        return np.asarray(compiled(params, tokens))

    tokens = np.random.default_rng(1).integers(0, config.vocab, (2, time), np.int32)
    if only_leaks:
        return _leak(forward, tokens[:1])
    tokens[1, : time // 8] = tokens[0, : time // 8]  # scoring computes a shared prefix once
    logits, beside_another = forward(tokens), forward(np.stack([tokens[0], (tokens[1] + 1) % config.vocab]))
    if np.isfinite(logits).all() and _gap(beside_another[0], logits[0], logits) > _LEAK:
        return "mixes the sequences of a batch: one sequence changes the predictions for another"
    if leak := _leak(forward, tokens):
        return leak

    runner = Runner(
        config, PLAIN, mesh, lambda like: jax.device_put(params, {name: x.sharding for name, x in like.items()})
    )
    ends = [(row, end) for row in range(2) for end in range(1, min(time, time // 4 + 2))]
    scores = score_spans(runner, [Span(tokens[row, : end + 1], end) for row, end in ends])
    expected = [logits[row, end - 1, tokens[row, end]] - np.logaddexp.reduce(logits[row, end - 1]) for row, end in ends]
    error = _gap(np.array([score.logprob for score in scores]), np.array(expected), logits)
    if model.is_cached:
        decoded = np.stack(list(_decoded_logits(runner, tokens)), 1)
        error = max(error, _gap(decoded, logits[:, -decoded.shape[1] :], logits))
    if error > _DISAGREEMENT:
        advice = _CACHE_ADVICE if model.is_cached else "A token's output must not depend on the length of its sequence"
        return f"gives other logits in inference than in training, by {error:.2%} of the largest. {advice}"
    return None


def _check_copy(copy: ModelConfig, only_leaks: bool) -> None:
    if not (fault := _fault(copy, only_leaks)):
        return
    suspects = plugins.used(copy.parts)
    for part in suspects if len(suspects) > 1 else ():
        usual = {kind: Part(name=plugins.BUILT_IN[kind][0]) for kind, _ in copy.parts if kind != part.kind}
        if alone := _fault(copy.model_copy(update=usual), only_leaks):
            raise InputError(f"{part} {alone}")
    raise InputError(f"{' with '.join(map(str, suspects))} {fault}")


@plugins.cache(64)
def check_model(config: ModelConfig) -> None:
    """Raises InputError, which names the part at fault."""
    if not (suspects := plugins.used(config.parts)):
        return
    try:
        _check_copy(small := small_copy(config), only_leaks=False)
    except jax.errors.UnexpectedTracerError as error:
        raise InputError(
            f"{' or '.join(map(str, suspects))} declares a weight inside a JAX loop or transformation. Declare it "
            "outside, or use a Python loop"
        ) from error
    # A leak may begin only in a later layer, or after the first chunk of tokens.
    if config.layers > small.layers:
        _check_copy(small_copy(config, layers=config.layers), only_leaks=True)
    if config.context > small.context:
        longest = 2 ** int(math.log2(_MOST_SCORES / config.heads) / 2)
        _check_copy(small_copy(config, layers=2, context=longest), only_leaks=True)
