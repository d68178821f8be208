"""The decoder of GPT-1, GPT-2, GPT-3 and Qwen3, as its equations. `ModelConfig` selects the variant.

    x = embed(tokens)
    for each layer:  x = x + attention(norm(x));  x = x + mlp(norm(x))
    logits = norm(x) @ head.T

Each decorated function is a part that a plug-in can replace. `Block` has what they are built from.
"""

import jax
from jaxtyping import Array, Float, Int

from scaling import plugins
from scaling.model.layers import Block, Heads, Layer, Positions, Stream, normal


def embed(layer: Layer, tokens: Int[Array, "batch time"], positions: Positions) -> Stream:
    config = layer.config
    table, fan_in = (config.vocab, config.width), config.init == "fan_in"
    # A tied table is the output head too, where entries of unit size would give huge logits.
    std = (1 / config.width if config.tied else 1) if fan_in else 0.02
    x = layer.look_up("embedding", tokens, table, "vocab", std)
    if config.positions == "learned":
        std = 0.01 if config.init == "gpt2" else std
        x = x + layer.look_up("positions", positions, (config.context, config.width), "position", std)
    if not config.tied:
        layer.weight("head", table, ("logits", "embed"), normal(0 if fan_in else 0.02))
    return x


@plugins.block(cached=True)
def transformer(block: Block, x: Stream) -> Stream:
    x = residual(block, "attention", x)
    return residual(block, "mlp", x)


def residual(block: Block, kind: str, x: Stream) -> Stream:
    """Adds the output of the model's "attention" or "mlp" to the residual stream."""
    part = {"attention": block.attention, "mlp": block.mlp}[kind]
    if block.config.norm_first:
        return x + part(block.norm(f"{kind}_norm", x))
    return block.norm(f"{kind}_norm", x + part(x))


@plugins.attention(cached=True)
def softmax(block: Block, x: Stream) -> Stream:
    query, key, value = queries_keys_values(block, x)
    return merge_heads(block, block.attend(query, key, value))


def queries_keys_values(block: Block, x: Stream) -> tuple[Heads, Heads, Heads]:
    config = block.config
    own, shared = config.heads * config.head_dim, config.kv_heads * config.head_dim
    projections = block.linears(x, ("embed", "heads"), query=own, key=shared, value=shared)
    query, key, value = (y.reshape(*x.shape[:2], -1, config.head_dim) for y in projections)
    if config.qk_norm:
        query, key = block.norm("query_norm", query), block.norm("key_norm", key)
    if config.positions == "rotary":
        query, key = block.rotate(query), block.rotate(key)
    return block.record("query", query), block.record("key", key), value


def merge_heads(block: Block, heads: Heads) -> Stream:
    return block.linear("attention_out", heads.reshape(*heads.shape[:2], -1), block.config.width, ("heads", "embed"))


# `jax.checkpoint` computes an activation again in the backward pass, which costs less than keeping its intermediates.
_gelu = jax.checkpoint(lambda up: jax.nn.gelu(up, approximate=True))
_swiglu = jax.checkpoint(lambda up, gate: up * jax.nn.silu(gate))


@plugins.mlp(cached=True)
def gelu(block: Block, x: Stream) -> Stream:
    up = block.linear("up", x, block.config.mlp_width, ("embed", "mlp"))
    return block.linear("down", _gelu(up), block.config.width, ("mlp", "embed"))


@plugins.mlp(cached=True)
def swiglu(block: Block, x: Stream) -> Stream:
    up, gate = block.linears(x, ("embed", "mlp"), up=block.config.mlp_width, gate=block.config.mlp_width)
    return block.linear("down", _swiglu(up, gate), block.config.width, ("mlp", "embed"))


def final_norm(layer: Layer, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return layer.norm("final_norm", x) if layer.config.norm_first else x
