import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scaling.config import Part
from scaling.devices.backend import Backend
from scaling.devices.mesh import make_mesh
from scaling.model import Model
from scaling.spec.counts import count_parameters, flops_per_token, state_bytes
from scaling.spec.shapes import PRESETS, build_model, model_of_size
from scaling.train.step import Trainer
from tests.support import mesh_config, published_model

CPU = Backend("cpu", "float32")


def real_count(config):
    return sum(math.prod(shape) for shape, _ in Model(config, CPU).parameters.values())


@pytest.mark.parametrize(
    ("name", "count"),
    [("gpt1", 116_534_784), ("gpt2", 124_439_808), ("gpt2-medium", 354_823_168), ("gpt2-xl", 1_557_611_200)],
)
def test_published_counts(name, count):
    assert count_parameters(published_model(name)).total == real_count(published_model(name)) == count


def test_gpt3_has_the_size_and_the_compute_of_its_paper():
    model = published_model("gpt3-175b")
    assert count_parameters(model).total == pytest.approx(174.6e9, rel=1e-3)
    assert flops_per_token(model) * 300e9 == pytest.approx(3.14e23, rel=0.01)


@settings(max_examples=20)
@given(
    st.sampled_from(list(PRESETS)),
    st.fixed_dictionaries(
        {"layers": st.integers(1, 3), "vocab": st.integers(5, 40), "context": st.integers(2, 9)},
        optional={
            "kv_heads": st.sampled_from([1, 2]),
            "head_dim": st.sampled_from([2, 6]),
            "mlp": st.sampled_from(["gelu", "swiglu"]),
            "norm": st.sampled_from(["layer", "rms"]),
            **dict.fromkeys(["tied", "bias", "qk_norm", "norm_first"], st.booleans()),
        },
    ),
)
def test_the_formula_equals_the_parameter_tree(preset, changes):
    model = build_model(preset, width=16, heads=4, **changes)
    assert count_parameters(model).total == real_count(model)


def products(jaxpr):
    """FLOPs of a traced program's matrix products: those with a weight, and those between activations."""
    total = np.zeros(2)
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), (batched, _) = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total[int(bool(batched))] += 2 * depth * equation.outvars[0].aval.size
        if inner := equation.params.get("jaxpr"):
            total += products(getattr(inner, "jaxpr", inner)) * equation.params.get("length", 1)
    return total


@pytest.mark.parametrize("preset", ["gpt2", "modern"])
def test_flops_equal_those_of_the_traced_backward_pass(preset):
    config = build_model(preset, layers=3, width=32, heads=4, kv_heads=2, vocab=50, context=16)
    model, tokens = Model(config, CPU), jnp.zeros((1, 16), int)
    loss = jax.grad(lambda params: (model.hidden(params, tokens) @ model.head(params).T).sum())
    weights, attention = products(jax.make_jaxpr(loss)(jax.eval_shape(model.init, jax.random.key(0))).jaxpr)
    assert 16 * flops_per_token(config) == pytest.approx(weights + attention * np.tri(16).mean())


def test_banded_layers_count_the_pairs_in_their_band():
    dense, banded = (build_model("gpt3", layers=3, width=32, context=16, window=window) for window in (16, 5))
    assert 16 * (flops_per_token(dense) - flops_per_token(banded)) == pytest.approx(12 * 32 * np.tri(16, k=-5).sum())


@pytest.mark.parametrize(("preset", "optimizer", "vocab"), [("gpt2", "adamw", 257), ("modern", "muon", 256)])
@pytest.mark.parametrize("mesh", [(8, 1, 1), (1, 8, 1), (1, 2, 4)])
def test_state_bytes_are_exact(preset, optimizer, vocab, mesh):
    config = build_model(preset, layers=2, width=32, heads=4, vocab=vocab, context=16)
    state = Trainer(Model(config, CPU), Part(name=optimizer), make_mesh(mesh_config(*mesh))).abstract_state
    held = [
        sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(part))
        for part in state
    ]
    assert list(state_bytes(config, Part(name=optimizer), mesh_config(*mesh))) == held


@given(st.floats(4.5, 12), st.sampled_from(list(PRESETS)))
def test_the_dial_gives_a_sensible_shape_near_any_count(exponent, preset):
    model = model_of_size(10**exponent, preset, {"vocab": 512 if exponent < 7.5 else 50257, "context": 64})
    assert count_parameters(model).total == pytest.approx(10**exponent, rel=0.2)
    assert 10 <= model.width / model.layers <= 260
    assert model.heads * model.head_dim == model.width
