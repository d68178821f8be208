"""Checks a model's plug-ins on a small copy of it: it must be causal, and inference must compute what training does."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from scaling import plugins
from scaling.config import MeshConfig, ModelConfig, Part
from scaling.devices.backend import PLAIN
from scaling.devices.mesh import make_mesh
from scaling.errors import InputError
from scaling.inference.runner import Runner
from scaling.inference.scoring import Span, score_spans
from scaling.model import Model, Params, cached
from scaling.spec.counts import check_counts, count_parameters

_LEAK, _DISAGREEMENT = 2e-5, 2e-4  # of the largest logit; rounding in float32 is some 1e-6
_CACHE_ADVICE = (
    "With cached=True, tokens may meet only in `block.attend` or `block.history`, and a token's place is in "
    "`block.positions`. Leave cached=True out to decode without a cache"
)


def small_copy(config: ModelConfig) -> ModelConfig:
    """With as many heads, since a part may depend on their number. If the part does not run so narrow, just as wide."""
    context, shrink = min(config.context, 64), max(1, config.head_dim // 8)
    window = config.window and min(config.window, max(1, context // 4))
    short = config.model_copy(
        update={"layers": min(config.layers, 4), "vocab": 61, "context": context, "window": window}
    )
    sizes = {name: getattr(config, name) // shrink for name in ("width", "mlp_width")}
    with contextlib.suppress(InputError):
        count_parameters(narrow := short.model_copy(update=sizes | {"head_dim": min(config.head_dim, 8)}))
        return narrow
    return short


def random_params(model: Model) -> Params:
    """Near those at initialization, but with none at zero, where it would hide the effect of others."""
    generator, start = np.random.default_rng(0), jax.device_get(jax.jit(model.init)(jax.random.key(0)))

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


def _fault(config: ModelConfig) -> str | None:
    model, mesh = Model(config, PLAIN), make_mesh(MeshConfig(), jax.local_devices())
    check_counts(config, model.parameters)
    params, time = random_params(model), config.context
    forward = PLAIN.jit(lambda params, tokens: model.hidden(params, tokens) @ model.head(params).T, mesh)
    tokens = np.random.default_rng(1).integers(0, config.vocab, (2, time), np.int32)
    tokens[1, : time // 8] = tokens[0, : time // 8]  # scoring computes a shared prefix once
    others, logits = (tokens + 1) % config.vocab, np.asarray(forward(params, tokens))
    if not np.isfinite(logits).all():
        return "gives logits that are NaN or infinite"

    def gap(found: np.ndarray, expected: np.ndarray) -> float:
        return np.nan_to_num(np.abs(found - expected), nan=np.inf).max() / np.abs(logits).max()

    if gap(np.asarray(forward(params, np.stack([tokens[0], others[1]])))[0], logits[0]) > _LEAK:
        return "mixes the sequences of a batch: one sequence changes the predictions for another"
    for cut in range(1, time):
        changed = np.asarray(forward(params, np.where(np.arange(time) < cut, tokens, others)))
        if gap(changed[:, :cut], logits[:, :cut]) > _LEAK:
            return f"looks ahead: changing the tokens from position {cut} on changes an earlier prediction"

    runner = Runner(
        config, PLAIN, mesh, lambda like: jax.device_put(params, {name: x.sharding for name, x in like.items()})
    )
    ends = [(row, end) for row in range(2) for end in range(1, min(time, time // 4 + 2))]
    scores = score_spans(runner, [Span(tokens[row, : end + 1], end) for row, end in ends])
    expected = [logits[row, end - 1, tokens[row, end]] - np.logaddexp.reduce(logits[row, end - 1]) for row, end in ends]
    error = gap(np.array([score.logprob for score in scores]), np.array(expected))
    if model.is_cached:
        decoded = np.stack(list(_decoded_logits(runner, tokens)), 1)
        error = max(error, gap(decoded, logits[:, -decoded.shape[1] :]))
    if error > _DISAGREEMENT:
        advice = _CACHE_ADVICE if model.is_cached else "A token's output must not depend on the length of its sequence"
        return f"gives other logits in inference than in training, by {error:.2%} of the largest. {advice}"
    return None


@plugins.cache(64)
def check_model(config: ModelConfig) -> None:
    """Raises InputError, which names the part at fault."""
    if not (suspects := plugins.used(config.parts)) or not (fault := _fault(small := small_copy(config))):
        return
    for part in suspects if len(suspects) > 1 else ():
        usual = {kind: Part(name=plugins.BUILT_IN[kind][0]) for kind, _ in config.parts if kind != part.kind}
        if alone := _fault(small.model_copy(update=usual)):
            raise InputError(f"{part} {alone}")
    raise InputError(f"{' with '.join(map(str, suspects))} {fault}")
