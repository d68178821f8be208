"""What follows from a plug-in with no further edit, against answers that are worked out apart."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import scaling
from scaling.config import UNSCORED, Part
from scaling.devices.backend import PLAIN
from scaling.devices.mesh import make_mesh
from scaling.inference import Span
from scaling.inference.model_checks import random_params
from scaling.inference.scoring import score_spans
from scaling.model import Model
from scaling.model.packing import Packing, one_sequence_per_row
from scaling.optimizers import Optimizer, pack_hyperparameters
from scaling.runs import checkpoint
from scaling.runs.records import RunFolder
from scaling.spec.counts import activation_bytes, count_parameters, flops_per_token, state_bytes
from scaling.spec.recipe import Recipe, choose_optimizer
from scaling.spec.shapes import build_model
from scaling.train.feeding import place_rows
from scaling.train.objective import NextToken
from scaling.train.step import Trainer
from tests.inference.tiny import Tiny, encode
from tests.support import ADAMW, MUON, mesh_config, write_study

pytestmark = pytest.mark.usefixtures("ideas")
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def small(preset="modern", **changes):
    return build_model(preset, **{"layers": 2, "width": 32, "heads": 4, "vocab": 64, "context": 16} | changes)


def test_counts_follow_from_the_code():
    dense, sparse = small(), small(mlp={"name": "experts", "count": 5})
    matrices = 32 * 5 + 5 * 2 * 32 * 96 - 3 * 32 * 96  # the router and the experts, in place of SwiGLU
    assert count_parameters(sparse).total - count_parameters(dense).total == 2 * matrices
    assert flops_per_token(sparse) - flops_per_token(dense) == 6 * 2 * matrices
    assert activation_bytes(sparse, "none", 2, 1) > activation_bytes(small(mlp="experts"), "none", 2, 1)
    twice, deep = small("gpt3", block="two_of_each", window=5), small("gpt3", layers=4, window=5)
    assert (count_parameters(twice), flops_per_token(twice)) == (count_parameters(deep), flops_per_token(deep))
    # Attention that is written by hand is charged for the causal pairs alone, like the built-in one.
    extra = 2 * (6 * 32 * 4 + 6 * 32 * np.tri(16).sum(1).mean())
    assert flops_per_token(small(attention="alibi")) == pytest.approx(flops_per_token(dense) + extra)


def test_a_plan_sizes_a_plug_in_by_its_real_count(tmp_path):
    study = write_study(tmp_path, sizes="300K", model={"context": 32, "mlp": {"name": "experts", "count": "8"}})
    for run in scaling.plan(study):
        config = small(
            mlp={"name": "experts", "count": 8}, vocab=300, heads=None, width=run["width"], layers=run["layers"]
        )
        assert run["params"] == sum(x.size for x in Model(config, PLAIN).parameters.values())
        assert run["params"] == pytest.approx(300_000, rel=0.1)


def test_a_plug_in_that_changes_nothing_starts_from_its_baselines_weights():
    plain, mixed = (
        jax.jit(Model(small(attention=name), PLAIN).init)(jax.random.key(3)) for name in ("softmax", "mixed_heads")
    )
    assert not mixed.pop("blocks.head_mixing").any()
    jax.tree.map(np.testing.assert_array_equal, plain, mixed)


def steps(config, optimizer, terms, mesh, micro_batches, count=6):
    settings = choose_optimizer(Recipe(optimizer=optimizer), config, 8)
    trainer = Trainer(
        Model(config, PLAIN, "matmuls"), settings.name, make_mesh(mesh), NextToken(tuple(Part(name=x) for x in terms))
    )
    state, reports = trainer.init(pack_hyperparameters(settings), 0), []
    for rows in (np.random.default_rng(0).zipf(1.5, (count, 8, 2, 16)) % 64).astype("int32"):
        rows[7, 1], rows[2, 1, :9] = UNSCORED, UNSCORED
        batch = place_rows(trainer, rows.__getitem__, np.arange(8).reshape(micro_batches, -1))
        state, report = trainer.step(state, batch, pack_hyperparameters(settings), trainer.request(0))
        reports.append(report.read())
    return trainer, state, reports


@pytest.mark.parametrize(
    ("changes", "optimizer", "terms"),
    [
        ({"mlp": "experts", "attention": "alibi"}, "muon", ["balance", "z_loss"]),
        ({"attention": "mixed_heads"}, "schedule_free", []),
        ({"attention": "running_mean"}, "adafactor", []),
        pytest.param({}, "noisy_lamb", [], marks=pytest.mark.slow),
    ],
)
def test_a_mesh_changes_no_result_and_the_state_survives_a_checkpoint(tmp_path, changes, optimizer, terms):
    config, mesh = small(**changes), mesh_config(2, 2, 2)
    _, _, alone = steps(config, optimizer, terms, mesh_config(1, 1, 1), 1)
    trainer, state, sharded = steps(config, optimizer, terms, mesh, 2)
    jax.tree.map(close, sharded, alone)
    assert alone[-1]["loss"] < alone[0]["loss"]
    held = [sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(part)) for part in state]
    assert (
        list(state_bytes(config, Part(name=optimizer), mesh)) == held
        and held[0] < 4 * count_parameters(config).total / 3
    )

    run = RunFolder(str(tmp_path))
    saver = checkpoint.Saver(run, run.claim(), 1, lambda step: False)
    saver.save(1, state)
    saver.wait()
    saver.close()
    restored = checkpoint.restore_newest(run, trainer.abstract_state)[1]
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), restored, state))


def test_loss_terms_equal_the_plain_sums():
    model, terms = (
        Model(small(mlp="experts"), PLAIN),
        [Part(name="z_loss", weight=0.1), Part(name="smoothing"), Part(name="balance")],
    )
    params, rows = random_params(model), np.random.default_rng(0).integers(0, 64, (4, 2, 16))
    rows[0, 1, 3:] = rows[3, 1] = UNSCORED
    scored = rows[:, 1] != UNSCORED

    def plain(params):
        hidden, recorded = model.forward(params, rows[:, 0], wanted=["routing"])
        logits = (hidden @ params["head"].T)[scored]
        log_z, right = jax.nn.logsumexp(logits, 1), logits[np.arange(len(logits)), rows[:, 1][scored]]
        balance = 0.01 * jnp.square(recorded["routing"].mean(2)).sum(-1).mean(0) @ scored.sum(1) / scored.sum()
        parts = {"loss": log_z - right, "z_loss/term": 0.1 * log_z**2, "smoothing/term": 0.1 * (right - logits.mean(1))}
        parts = {name: x.mean() for name, x in parts.items()} | {"balance/term": balance}
        return sum(parts.values()), parts | {"z_loss/log_z": log_z.mean()}

    gradients, metrics = jax.jit(jax.grad(plain, has_aux=True))(params)
    found = Trainer(model, MUON, make_mesh(mesh_config(1, 1, 1)), NextToken(tuple(terms))).gradients(
        params, rows.reshape(2, 2, 2, 16)
    )
    jax.tree.map(close, ({name: found[0][name] for name in metrics}, found[1]), (metrics, gradients))


@pytest.mark.parametrize("name", ["adafactor", "schedule_free"])
def test_an_optimizer_equals_optax_on_a_model_whose_layers_are_apart(name):
    model = Model(small("gpt2"), PLAIN)
    settings = choose_optimizer(Recipe(optimizer=name, weight_decay=0, clip=1e9, beta1=0.8), model.config, 8)
    ours, packed, params = (
        Optimizer(settings.name, model.parameters),
        pack_hyperparameters(settings),
        random_params(model),
    )
    stock = optax.contrib.schedule_free_adamw(settings.rate, b1=0.8, b2=settings.beta2)
    if name == "adafactor":
        stock = optax.adafactor(settings.rate, min_dim_size_to_factor=2, dtype_momentum=jnp.bfloat16, momentum=0.9)

    def apart(params):
        return {key: list(x) if key.startswith("blocks.") else x for key, x in params.items()}

    @jax.jit
    def step(params, state, theirs, their_state):
        gradients = jax.tree.map(jnp.exp, ours.gradient_point(params, state))
        updates, their_state = stock.update(jax.tree.map(jnp.exp, theirs), their_state, theirs)
        return *ours.update(params, gradients, state, packed, 0.0), optax.apply_updates(theirs, updates), their_state

    both = jax.jit(lambda x: (x, ours.init(x, packed), apart(x), stock.init(apart(x))))(params)
    params, _, theirs, their_state = step(*step(*step(*both)))
    if name == "schedule_free":
        theirs = jax.jit(optax.contrib.schedule_free_eval_params)(their_state, theirs)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-6), apart(jax.device_get(params)), theirs)


def test_muon_treats_each_expert_as_a_matrix():
    model = Model(small(mlp="experts"), PLAIN)
    settings = choose_optimizer(Recipe(weight_decay=0, clip=1e9), model.config, 8)
    optimizer, packed, params = Optimizer(MUON, model.parameters), pack_hyperparameters(settings), random_params(model)
    after, _ = jax.jit(lambda x: optimizer.update(x, x, optimizer.init(x, packed), packed, 0.0))(params)
    for name, scale in (("blocks.experts_up", math.sqrt(3)), ("blocks.experts_down", 1)):
        singular = np.linalg.svd((params[name] - after[name]) / settings.rate / scale, compute_uv=False)
        assert singular.shape == (2, 3, 32) and singular.min() > 0.6 and singular.max() < 1.25
    assert Optimizer(ADAMW, model.parameters).parameters["blocks.router"].group == "matrix"


@pytest.mark.parametrize(
    ("preset", "changes", "mesh"),
    [
        ("gpt3", {"attention": "alibi", "mlp": "experts"}, {"data": 2, "fsdp": 2, "tensor": 2}),
        pytest.param(
            "modern", {"attention": "mixed_heads", "block": "two_of_each"}, {"data": 1}, marks=pytest.mark.slow
        ),
        ("gpt2", {"attention": "running_mean"}, {"data": 2, "fsdp": 2, "tensor": 2}),
    ],
)
def test_scoring_and_decoding_equal_the_training_forward_pass(preset, changes, mesh):
    reference = Tiny(preset, **changes)
    model, texts = reference.on(mesh), np.random.default_rng(0).integers(1, 300, (12, 90), np.int32)
    texts[:6, :20] = texts[0, :20]
    spans = [Span(text[: 25 + 5 * number], 18) for number, text in enumerate(texts)]
    close(
        [x.logprob for x in score_spans(model.runner, spans)], [reference.score(*span)[0] for span in spans], rtol=2e-5
    )
    prompts = ["a", "one two three four five"]
    assert [x.tokens for x in model.generate(prompts, max_tokens=6)] == [
        reference.greedy(encode(x), 6) for x in prompts
    ]
    for prompt, found in zip(prompts, model.generate(prompts, max_tokens=5, beams=3), strict=True):
        close(found.logprob, reference.score(encode(prompt) + found.tokens, len(encode(prompt)))[0])


@pytest.mark.parametrize("attention", ["running_mean", "alibi"])
def test_sequences_that_share_a_row_do_not_see_each_other(attention):
    model = Model(small("gpt2", attention=attention), PLAIN)
    forward, tokens = functools.partial(jax.jit(model.hidden), random_params(model)), np.arange(40).reshape(2, 20)
    packing = Packing(np.array([[*range(7), *range(13)], [*range(5), *range(5), *range(7), 0, 0, 0]]))
    found = forward(tokens, packing) if model.is_cached else one_sequence_per_row(forward, tokens, packing, 3, 16)
    for row, start, end in ((0, 0, 7), (0, 7, 20), (1, 5, 10), (1, 10, 17)):
        close(found[row, start:end], forward(tokens[None, row, start:end])[0])
