import jax
import numpy as np
import pytest

from scaling.devices.backend import Backend
from scaling.inference.model_checks import random_params
from scaling.model import Model
from scaling.model.kernels import splash_attention, xla_attention
from scaling.spec.shapes import build_model

CPU = Backend("cpu", "float32")


def attend(query, key, value, window):
    """One position and head at a time."""
    out, group = np.zeros_like(query), query.shape[1] // key.shape[1]
    for time, head in np.ndindex(query.shape[:2]):
        seen = slice(max(0, time + 1 - window) if window else 0, time + 1)
        weights = np.exp(key[seen, head // group] @ query[time, head] / np.sqrt(query.shape[-1]))
        out[time, head] = weights @ value[seen, head // group] / weights.sum()
    return out


def reference(config, params, tokens):
    """The papers' equations in float64, for one sequence."""

    def norm(x, weights, name):
        if config.norm == "layer":
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config.norm_eps)
            return x * weights[f"{name}_gain"] + weights[f"{name}_bias"]
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps) * weights[f"{name}_gain"]

    def linear(x, weights, name):
        return x @ weights[name] + weights.get(f"{name}_bias", 0)

    def rotate(x):
        half = config.head_dim // 2
        angles = np.arange(len(x))[:, None, None] / config.rope_base ** (np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    def attention(x, weights, layer):
        q, k, v = (linear(x, weights, name).reshape(len(x), -1, config.head_dim) for name in ("query", "key", "value"))
        if config.positions == "rotary":
            q, k = rotate(norm(q, weights, "query_norm")), rotate(norm(k, weights, "key_norm"))
        return linear(attend(q, k, v, layer % 2 and config.window).reshape(len(x), -1), weights, "attention_out")

    def mlp(x, weights, _):
        up = linear(x, weights, "up")
        if config.mlp.name == "gelu":
            return linear(up * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3))) / 2, weights, "down")
        gate = linear(x, weights, "gate")
        return linear(up * gate / (1 + np.exp(-gate)), weights, "down")

    x = params["embedding"][tokens].astype(float) + params.get("positions", 0)
    for layer in range(config.layers):
        weights = {name.removeprefix("blocks."): value[layer] for name, value in params.items() if "blocks." in name}
        for part, name in ((attention, "attention_norm"), (mlp, "mlp_norm")):
            if config.norm_first:
                x = x + part(norm(x, weights, name), weights, layer)
            else:
                x = norm(x + part(x, weights, layer), weights, name)
    return norm(x, params, "final_norm") if config.norm_first else x


@pytest.mark.parametrize(
    ("preset", "changes", "options"),
    [
        ("gpt1", {}, {}),
        ("gpt2", {}, {"unroll": True}),
        ("gpt3", {"window": 4}, {"remat": "full"}),
        ("modern", {"kv_heads": 2, "head_dim": 6}, {"remat": "matmuls"}),
    ],
)
def test_each_preset_follows_its_equations(preset, changes, options):
    config = build_model(preset, layers=3, width=16, heads=4, vocab=30, context=11, **changes)
    model, tokens = Model(config, CPU, **options), np.random.default_rng(0).integers(0, 30, (2, 11))
    params = random_params(model)
    expected = [reference(config, params, row) for row in tokens]
    np.testing.assert_allclose(jax.jit(model.hidden)(params, tokens), expected, atol=3e-5)


@pytest.mark.parametrize("window", [None, 100])
def test_the_blocked_and_splash_kernels_equal_plain_attention(window):
    query, key, value = (np.random.default_rng(n).normal(size=(1, 384, n, 8)).astype("float32") for n in (4, 2, 2))
    value = value[:, ::-1]
    expected = attend(query[0], key[0], value[0], window)[None]
    np.testing.assert_allclose(jax.jit(xla_attention, static_argnums=3)(query, key, value, window), expected, atol=1e-5)
    np.testing.assert_allclose(splash_attention(query, key, value, window, interpret=True), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("preset", "deviations"),
    [
        ("gpt2", {"embedding": 0.02, "positions": 0.01, "blocks.query": 0.02, "blocks.down": 0.02 / 8**0.5}),
        ("modern", {"embedding": 1, "head": 0, "blocks.query": 1 / 8, "blocks.down": 0, "blocks.attention_out": 0}),
    ],
)
def test_initial_weights_are_those_that_the_settings_name(preset, deviations):
    params = jax.jit(Model(build_model(preset, layers=4, width=64, vocab=200, context=128), CPU).init)(
        jax.random.key(0)
    )
    assert {name: np.std(params[name]) for name in deviations} == pytest.approx(deviations, rel=0.03)
    assert np.all(params["blocks.mlp_norm_gain"] == 1)
    for other in (params["blocks.query"][1], params["blocks.key"][0]):
        assert abs(np.corrcoef(params["blocks.query"][0].ravel(), other.ravel())[0, 1]) < 0.06
