import functools
import math

import jax
import numpy as np
import optax
import pytest

from scaling.config import UNSCORED, Execution, Part
from scaling.devices.backend import Backend
from scaling.devices.mesh import abstract_mesh, make_mesh
from scaling.inference.model_checks import random_params
from scaling.model import Model
from scaling.model.loss import loss_with_terms
from scaling.optimizers import pack_hyperparameters
from scaling.spec.counts import state_bytes
from scaling.spec.placement import Machine, choose_placement
from scaling.spec.recipe import Recipe, choose_optimizer
from scaling.spec.shapes import build_model
from scaling.train import doctor
from scaling.train.feeding import place_rows
from scaling.train.step import Trainer
from tests.support import ADAMW, MUON, mesh_config, published_model

CPU = Backend("cpu", "float32")


def tiny(preset, **changes):
    return build_model(preset, **{"layers": 2, "width": 32, "heads": 4, "vocab": 257, "context": 16} | changes)


@functools.cache
def ten_steps(preset, mesh, micro_batches=1, remat="none"):
    config = tiny(preset)
    optimizer = choose_optimizer(Recipe(), config, 16)
    trainer = Trainer(Model(config, CPU, remat), optimizer.name, make_mesh(mesh_config(*mesh)))
    state, losses = trainer.init(pack_hyperparameters(optimizer), 3), []
    initial = jax.tree.map(np.array, state.params)
    for rows in (np.random.default_rng(0).zipf(1.5, (10, 16, 2, 16)) % 257).astype("int32"):
        batch = place_rows(trainer, rows.__getitem__, np.arange(16).reshape(micro_batches, -1))
        state, report = trainer.step(state, batch, pack_hyperparameters(optimizer, 1), trainer.request(0))
        losses.append(report.read()["loss"])
    return initial, losses, state


@pytest.mark.parametrize(
    ("preset", "mesh", "options"),
    [
        ("modern", (8, 1, 1), ()),
        ("modern", (1, 8, 1), (2,)),
        ("modern", (2, 2, 2), (2, "full")),
        ("gpt2", (8, 1, 1), ()),
        ("gpt2", (1, 8, 1), ()),
        ("gpt2", (2, 2, 2), (1, "matmuls")),
        ("gpt2", (2, 1, 4), ()),
    ],
)
def test_one_seed_gives_equal_results_on_every_mesh(preset, mesh, options):
    alone, expected, _ = ten_steps(preset, (1, 1, 1))
    initial, losses, state = ten_steps(preset, mesh, *options)
    jax.tree.map(np.testing.assert_array_equal, initial, alone)
    np.testing.assert_allclose(losses, expected, atol=1e-5, rtol=0)
    assert expected[-1] < expected[0] - 0.5
    matrices = [x for path, x in jax.tree.leaves_with_path(state) if getattr(path[-1], "key", "") == "blocks.up"]
    assert len(matrices) >= 2  # the parameter and its moments
    assert {x.addressable_shards[0].data.size for x in matrices} == {matrices[0].size // (mesh[1] * mesh[2])}


def test_micro_batches_of_unequal_weight_give_the_whole_batchs_gradient():
    trainer = Trainer(Model(tiny("modern", context=100), CPU), MUON, make_mesh(mesh_config(1, 1, 1)))
    params, rows = random_params(trainer.model), np.random.default_rng(0).integers(0, 257, (3, 2, 100))
    rows[0, 1, 1:] = rows[2, 1] = UNSCORED

    def mean_loss(params):
        logits = trainer.model.hidden(params, rows[:, 0]) @ params["head"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1] % 257)[rows[:, 1] != UNSCORED].mean()

    metrics, gradients = trainer.gradients(params, rows[:, None])
    found, expected = (metrics["loss"], gradients), jax.jit(jax.value_and_grad(mean_loss))(params)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-6, rtol=1e-5), found, expected)


@pytest.mark.parametrize("unroll", [False, True])
def test_each_parameter_gets_its_optimizer(unroll):
    config = tiny("modern", bias=True, positions="learned")
    trainer = Trainer(Model(config, CPU, unroll=unroll), MUON, make_mesh(mesh_config(1, 1, 1)))
    matrices = {f"blocks.{name}" for name in ("query", "key", "value", "attention_out", "up", "gate", "down")}
    groups = trainer.abstract_state.optimizer[1].inner_states
    states = {group: state.inner_state[0] for group, state in groups.items()}
    members = {group: {name for name, x in state.mu.items() if jax.tree.leaves(x)} for group, state in states.items()}
    assert [group for group, state in states.items() if not hasattr(state, "nu")] == ["matrix"]
    assert (members["matrix"], members["embedding"], members["head"]) == (
        matrices,
        {"embedding", "positions"},
        {"head"},
    )
    assert {"blocks.up_bias", "blocks.mlp_norm_gain"} < members["vector"]


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_updates_equal_stock_optax(name):
    config = tiny("gpt2")
    settings = choose_optimizer(Recipe(optimizer=name), config, 16)
    trainer = Trainer(Model(config, CPU), Part(name=name), make_mesh(mesh_config(1, 1, 1)))
    params = random_params(trainer.model)
    adamw = functools.partial(optax.adamw, b1=settings.beta1, b2=settings.beta2, eps=1e-10)
    for_matrices = adamw(settings.rate, weight_decay=settings.weight_decay)
    if name == "muon":
        stacked = optax.contrib.MuonDimensionNumbers(1, 2)
        dimensions = functools.partial(jax.tree.map, lambda _: stacked)
        for_matrices = optax.contrib.muon(
            settings.rate, weight_decay=settings.weight_decay, muon_weight_dimension_numbers=dimensions
        )

    @jax.jit
    def both(params):
        ours, state, stock = params, trainer.optimizer.init(params, pack_hyperparameters(settings)), dict(params)
        groups = [(for_matrices, [key for key in params if params[key].ndim == 3])]
        groups.append((adamw(settings.vector_rate, weight_decay=0), [key for key in params if params[key].ndim < 3]))
        states = [method.init({key: params[key] for key in keys}) for method, keys in groups]
        for step in (1, 2):
            gradients = jax.tree.map(lambda x, step=step: jax.numpy.sin(1e3 * step * x), params)
            ours, state = trainer.optimizer.update(ours, gradients, state, pack_hyperparameters(settings), 0.0)
            clipped, _ = optax.clip_by_global_norm(1).update(gradients, ())
            for index, (method, keys) in enumerate(groups):
                part = {key: stock[key] for key in keys}
                updates, states[index] = method.update({key: clipped[key] for key in keys}, states[index], part)
                stock |= optax.apply_updates(part, updates)
        return ours, stock

    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-6), *both(params))


def test_the_doctor_passes_on_a_mesh_and_leaves_nothing(tmp_path):
    checks = doctor.examine(str(tmp_path), "bfloat16")
    assert len(checks) == 5
    assert [check for check in checks if not check.ok] == []
    assert list(tmp_path.iterdir()) == []


def test_the_doctor_notices_a_wrong_fast_path(monkeypatch):
    monkeypatch.setattr(
        "scaling.train.objective.loss_with_terms", lambda hidden, *rest: loss_with_terms(hidden * 1.02, *rest)
    )
    checks = doctor.compare("", Trainer(Model(tiny("gpt2"), CPU), ADAMW, make_mesh(mesh_config(1, 1, 1))))
    assert [check.ok for check in checks] == [False, False]


@pytest.mark.parametrize(("optimizer", "given"), [(ADAMW, None), (MUON, {"data": 4, "fsdp": 64, "tensor": 4})])
def test_gpt3_175b_lowers_for_1024_tpu_chips_with_splash_attention(optimizer, given):
    config = published_model("gpt3-175b")
    layout = choose_placement(config, optimizer, 2048, Execution(mesh=given), Machine("tpu", 1024, 95e9))
    mesh = abstract_mesh(layout.mesh)
    trainer = Trainer(Model(config, Backend("tpu", "bfloat16"), layout.remat, layout.unroll), optimizer, mesh)
    program = trainer.trace_step(layout.micro_batches, layout.micro_rows).lower(lowering_platforms=("tpu",)).as_text()
    assert "num_partitions = 1024" in program
    assert "splash_mha_fwd" in program
    assert "splash_mha_dkv" in program
    held = sum(4 * math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(trainer.abstract_state))
    assert held == layout.state_bytes == sum(state_bytes(config, optimizer, layout.mesh))
