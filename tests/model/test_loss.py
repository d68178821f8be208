import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logsumexp

from scaling.config import UNSCORED
from scaling.devices.backend import Backend
from scaling.devices.mesh import make_mesh
from scaling.model.loss import summed_loss, token_losses
from tests.support import mesh_config

CPU = Backend("cpu", "float32")


def plain(hidden, head, targets):
    losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ head.T, jnp.maximum(targets, 0))
    return jnp.where(targets == UNSCORED, 0, losses).sum()


def example(batch, time, vocab, width=8):
    generator = np.random.default_rng(0)
    targets = generator.integers(0, vocab, (batch, time))
    targets[generator.random(targets.shape) < 0.2] = UNSCORED
    return *(
        generator.normal(size=shape).astype("float32") for shape in [(batch, time, width), (vocab, width)]
    ), targets


@pytest.mark.parametrize(
    ("shape", "mesh", "platform"),
    [
        ((1, 769, 3000), (1, 1, 1), "cpu"),  # a prime number of tokens, over several chunks
        ((4, 300, 3000), (2, 2, 2), "cpu"),
        ((2, 9, 257), (2, 1, 4), "cpu"),  # padded for the tensor axis
        ((2, 9, 257), (1, 1, 1), "gpu"),  # padded for the matrix units
    ],
)
def test_loss_and_gradients_equal_the_plain_ones(shape, mesh, platform):
    hidden, head, targets = example(*shape)
    with jax.set_mesh(make_mesh(mesh_config(*mesh))):
        ours = jax.value_and_grad(lambda *x: 0.5 * summed_loss(*x, targets, Backend(platform, "float32")), (0, 1))
        found = jax.jit(ours)(hidden, head)
    expected = jax.jit(jax.value_and_grad(lambda *x: 0.5 * plain(*x, targets), (0, 1)))(hidden, head)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=2e-5), found, expected)


def test_padding_has_probability_zero():
    hidden, head, _ = example(1, 1, 257)
    with jax.set_mesh(make_mesh(mesh_config(1, 1, 4))):
        losses = jax.jit(token_losses, static_argnums=3)(hidden.repeat(257, 1), head, np.arange(257)[None], CPU)
    assert np.exp(-losses).sum() == pytest.approx(1, abs=1e-5)


def test_bfloat16_logits_of_50000_classes_are_summed_in_float32():
    # With one-hot states, the logits are exactly the head's columns.
    head = jnp.asarray(3 * np.random.default_rng(0).normal(size=(50_000, 8)), jnp.bfloat16)
    logits, targets = np.asarray(head.T, np.float64), np.arange(8) * 6000
    losses = jax.jit(token_losses, static_argnums=3)(jnp.eye(8, dtype=jnp.bfloat16)[None], head, targets[None], CPU)
    np.testing.assert_allclose(losses[0], logsumexp(logits, 1) - logits[np.arange(8), targets], atol=1e-4, rtol=0)


def test_the_logits_are_never_all_held():
    hidden, head, targets = example(8, 512, 50_000, width=128)

    def peak(loss):
        return (
            jax.jit(jax.grad(loss, (0, 1))).lower(hidden, head, targets).compile().memory_analysis().temp_size_in_bytes
        )

    assert peak(lambda *x: summed_loss(*x, CPU)) < peak(plain) / 4
