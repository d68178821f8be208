"""Parts of every kind, sound and faulty, as researchers would write them."""

import jax
import jax.numpy as jnp
import optax

from scaling import plugins
from scaling.model import merge_heads, normal, queries_keys_values, residual, softmax, swiglu


@plugins.mlp(cached=True)
def experts(block, x, *, count: int = 3):
    width, hidden = block.config.width, block.config.mlp_width
    chances = block.record("routing", jax.nn.softmax(block.linear("router", x, count, ("embed", None))))
    up = block.weight("experts_up", (count, width, hidden), (None, "embed", "mlp"), normal(width**-0.5))
    down = block.weight("experts_down", (count, hidden, width), (None, "mlp", "embed"))
    return jnp.einsum("bteh,ehw->btw", jax.nn.gelu(jnp.einsum("btw,ewh->bteh", x, up)) * chances[..., None], down)


@plugins.loss_term
def balance(routing, *, weight: float = 0.01):
    load = routing.mean(1)
    return weight * jnp.square(load).sum(-1), {"largest_load": load.max()}


@plugins.loss_term
def smoothing(logits, target, *, weight: float = 0.1):
    return weight * (logits[target] - logits.mean())


@plugins.attention
def running_mean(block, x):
    return softmax(block, x + jnp.cumsum(x, 1) / (1 + jnp.arange(x.shape[1]))[:, None])


@plugins.attention(cached=True)
def alibi(block, x):
    """Its own scores, a square matrix over the heads, and the previous token's input."""
    heads = block.config.heads
    query, key, value = queries_keys_values(block, x)
    (key, value, inputs), distance = block.history(key, value, x)
    key, value = (jnp.repeat(each, heads // each.shape[2], 2) for each in (key, value))
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5 - 0.1 * distance[:, None]
    weights = jax.nn.softmax(jnp.where(distance[:, None] >= 0, scores, -jnp.inf))
    mixing = block.weight("mixing", (heads, heads), ("heads", "heads"), jnp.eye(heads))
    mixed = jnp.einsum("bhqk,bkhd,hg->bqgd", weights, value, mixing)
    return merge_heads(block, mixed) + 0.1 * (distance == 1).astype(x.dtype) @ inputs


@plugins.block(cached=True)
def two_of_each(block, x):
    for half in (block, block.within("second")):
        x = residual(half, "mlp", residual(half, "attention", x))
    return x


@plugins.optimizer
def adafactor(learning_rate):
    return optax.adafactor(learning_rate, min_dim_size_to_factor=2, dtype_momentum=jnp.bfloat16, momentum=0.9)


@plugins.optimizer(matrices_only=True)
def noisy_lamb(learning_rate, weight_decay):
    return optax.chain(optax.add_noise(1e-8, 0.5, key=0), optax.lamb(learning_rate, weight_decay=weight_decay))


@plugins.attention
def looks_ahead(block, x):
    return softmax(block, x + 0.01 * jnp.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0)]))


@plugins.attention
def looks_ahead_once_trained(block, x):
    return softmax(block, x) + block.weight("gate_ahead", ()) * jnp.roll(x, -1, 1)


@plugins.mlp(cached=True)
def wrongly_cached(block, x):
    return swiglu(block, x + jnp.pad(x[:, :-1], [(0, 0), (1, 0), (0, 0)]))


@plugins.mlp(cached=True)
def counts_its_own_positions(block, x):
    return swiglu(block, x) * (1 + 0.01 * jnp.arange(x.shape[1])[:, None])


@plugins.mlp
def depends_on_the_length(block, x):
    return swiglu(block, x) / x.shape[1] ** 0.5


@plugins.mlp
def batch_norm(block, x):
    return swiglu(block, x - x.mean(0))


@plugins.mlp(cached=True)
def unused_weight(block, x):
    block.weight("forgotten", (3,))
    return swiglu(block, x)


@plugins.mlp(cached=True)
def zero_times_zero(block, x):
    return swiglu(block, x) + block.weight("first", ()) * block.weight("second", ()) * x


@plugins.mlp
def wrong_shape(block, x):
    return block.linear("up", x, 7, ("embed", "mlp"))


@plugins.mlp
def crashes(block, x):
    return x @ jnp.ones((5, 5))


@plugins.optimizer
def uphill(learning_rate):
    return optax.chain(optax.scale_by_adam(), optax.scale(learning_rate))


@plugins.optimizer
def fixed_rate():
    return optax.adam(1e-3)


@plugins.loss_term
def not_a_number(logits):
    return jnp.sqrt(jnp.square(logits).sum())


@plugins.loss_term
def unrecorded(entropy):
    return entropy.mean()


@plugins.mlp
def leaks_late(block, x, *, position: int = 0, layer: int = 0):
    is_late = (jnp.arange(x.shape[1])[:, None] >= position) & (block.index >= layer)
    return swiglu(block, x + is_late * jnp.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0)]))


@plugins.attention(cached=True)
def halves_in_upper_layers(block, x):
    """Sound, but not in a model with narrower heads or fewer layers."""
    query, key, value = queries_keys_values(block, x)
    gain = jnp.where(block.index >= 4, block.weight("upper_gain", (), init=1.0), 0)
    return merge_heads(block, gain * block.attend(query[..., 8:], key[..., 8:], value))


@plugins.block
def looped(block, x):
    return jax.lax.fori_loop(0, 2, lambda _, x: x + block.mlp(x), x)
