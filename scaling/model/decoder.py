"""One decoder for GPT-1, GPT-2, GPT-3 and the modern block. `ModelConfig` selects the variant."""

import functools
import math
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from scaling.config import ModelConfig
from scaling.devices.backend import Backend
from scaling.devices.mesh import Axes, constrain, ways
from scaling.model.attention import Cache, Past, cached_attention, causal_attention, rotate
from scaling.model.packing import Dropout, Packing, drop

Params = dict[str, Array]
Stream = Float[Array, "batch time width"]
Positions = Int[Array, "#batch time"]

_REMAT_POLICIES = {
    "matmuls": jax.checkpoint_policies.save_only_these_names("matmul"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def _normalize(x: Array, gain: Array, bias: Array | None, eps: float) -> Array:
    """LayerNorm with a bias, and RMSNorm without. Both moments come from one pass over `x`."""
    y = x.astype(jnp.float32)
    variance = jnp.square(y).mean(-1, keepdims=True)
    if bias is not None:
        mean = y.mean(-1, keepdims=True)
        y, variance = y - mean, jnp.maximum(0, variance - mean**2)
    y = y * jax.lax.rsqrt(variance + eps) * gain
    return (y if bias is None else y + bias).astype(x.dtype)


@jax.checkpoint  # computing it again is cheaper than keeping its intermediates, the widest arrays of a block
def _activate(up: Array, gate: Array | None) -> Array:
    return jax.nn.gelu(up, approximate=True) if gate is None else up * jax.nn.silu(gate)


def _times_transposed(x: Float[Array, "rows inputs"], weight: Array, dtype: jnp.dtype, backend: Backend) -> Array:
    if backend.platform == "cpu" and len(x) == 1:
        # For a single row XLA takes a kernel that is four times slower than that for two.
        return _times_transposed(jnp.tile(x, (2, 1)), weight, dtype, backend)[:1]
    if backend.platform == "cpu" and len(x) <= 32:
        # XLA repacks a product's right side. With few rows it is up to twice as fast to stream the weights on the left.
        return jax.lax.optimization_barrier(jnp.einsum("oi,ri->or", weight, x, preferred_element_type=dtype)).T
    return jnp.einsum("ri,oi->ro", x, weight, preferred_element_type=dtype)


class _Layer(nn.Module):
    config: ModelConfig
    backend: Backend

    def weight(self, name: str, shape: tuple[int, ...], axes: Axes, std: float = 0, mean: float = 0) -> Array:
        """Declares a float32 parameter. Its logical axes decide how it is sharded and which optimizer it gets."""
        if not self.is_initializing():
            # `self.param` would trace the initializer again at every call.
            return self.get_variable("params", name)
        draw = nn.initializers.normal(std) if std else nn.initializers.constant(mean)
        return self.param(name, nn.with_logical_partitioning(draw, tuple(axes)), shape)  # type: ignore[return-value]

    def norm(self, name: str, x: Float[Array, "... features"]) -> Float[Array, "... features"]:
        gain = self.weight(f"{name}_gain", x.shape[-1:], [None], mean=1)
        bias = self.weight(f"{name}_bias", x.shape[-1:], [None]) if self.config.norm == "layer" else None
        return _normalize(x, gain, bias, self.config.norm_eps)


class Block(_Layer):
    transposed: bool = False  # the matrices are [outputs, inputs], as `Model.layer` gives them

    def fan_out(self, x: Stream) -> Float[Array, "*parts batch time width"]:
        """A copy for each part of the `tensor` axis, which then adds up its gradients of `x` before the parts meet."""
        if self.transposed or (parts := ways("heads")) == 1:
            return x
        return constrain(jnp.broadcast_to(x, (parts, *x.shape)), "heads", "batch", None, None)

    def linear(self, name: str, x: Float[Array, "*parts batch time inputs"], outputs: int, axes: Axes) -> Array:
        config, (*parts, batch, time, inputs) = self.config, x.shape
        writes_to_stream = axes[1] == "embed"
        std = {
            "gpt1": 0.02,
            "gpt2": 0.02 / math.sqrt(2 * config.layers) if writes_to_stream else 0.02,
            "fan_in": 0 if writes_to_stream else inputs**-0.5,
        }[config.init]
        # Two-dimensional products are the ones that every back end does fastest.
        rows, weight = x.reshape(*parts, -1, inputs), self.weight(name, (inputs, outputs), axes, std).astype(x.dtype)
        if parts:
            y = jnp.einsum("pri,ipo->rpo", rows, weight.reshape(inputs, *parts, -1)).reshape(-1, outputs)
        else:
            y = _times_transposed(rows, weight, x.dtype, self.backend) if self.transposed else rows @ weight
        if config.bias:
            y = y + self.weight(f"{name}_bias", (outputs,), [None]).astype(x.dtype)
        y = constrain(y.reshape(batch, time, outputs), "batch", None, None if writes_to_stream else axes[1])
        return checkpoint_name(y, "matmul")

    def attention(
        self, x: Stream, positions: Positions, layer: Int[Array, ""], packing: Packing | None, past: Past | None
    ) -> tuple[Stream, Cache | None]:
        config, (batch, time, _), new, x = self.config, x.shape, None, self.fan_out(x)

        def project(name: str, heads: int) -> Float[Array, "batch time heads head_dim"]:
            return self.linear(name, x, heads * config.head_dim, ["embed", "heads"]).reshape(batch, time, heads, -1)

        query, key = project("query", config.heads), project("key", config.kv_heads)
        value = project("value", config.kv_heads)
        if config.qk_norm:
            query, key = self.norm("query_norm", query), self.norm("key_norm", key)
        if config.positions == "rotary":
            query, key = rotate(query, positions, config.rope_base), rotate(key, positions, config.rope_base)
        attend = functools.partial(causal_attention, query, key, value, self.backend, packing=packing)
        if past:
            new = key.swapaxes(1, 2), value.swapaxes(1, 2)
            window = jnp.where(layer % 2 == 1, config.window, config.context) if config.window else None
            mixed = cached_attention(query, new, past, window)
        elif config.window and config.window < time:
            mixed = jax.lax.cond(layer % 2 == 1, lambda: attend(config.window), lambda: attend(None))
        else:
            mixed = attend(None)
        return self.linear("attention_out", mixed.reshape(batch, time, -1), config.width, ["heads", "embed"]), new

    def mlp(self, x: Stream) -> Stream:
        config, x = self.config, self.fan_out(x)
        up = self.linear("up", x, config.mlp_width, ["embed", "mlp"])
        gate = self.linear("gate", x, config.mlp_width, ["embed", "mlp"]) if config.mlp == "swiglu" else None
        hidden = _activate(up, gate)
        return self.linear("down", hidden, config.width, ["mlp", "embed"])

    def first_half(
        self, x: Stream, positions: Positions, layer: Int[Array, ""], packing: Packing | None, past: Past | None
    ) -> tuple[Stream, Cache | None]:
        first, dropout = self.config.norm_first, packing.dropout if packing else None
        attended, new = self.attention(self.norm("attention_norm", x) if first else x, positions, layer, packing, past)
        x = x + drop(attended, dropout, 0)
        return x if first else self.norm("attention_norm", x), new

    def second_half(self, x: Stream, dropout: Dropout | None = None) -> Stream:
        first = self.config.norm_first
        x = x + drop(self.mlp(self.norm("mlp_norm", x) if first else x), dropout, 1)
        return x if first else self.norm("mlp_norm", x)

    @nn.compact
    def __call__(
        self, x: Stream, positions: Positions, layer: Int[Array, ""], packing: Packing | None, past: Past | None = None
    ) -> tuple[Stream, Cache | None]:
        dropout = packing.dropout.at(layer + 1) if packing and packing.dropout else None
        x, new = self.first_half(x, positions, layer, packing and packing._replace(dropout=dropout), past)
        return self.second_half(x, dropout), new


class Decoder(_Layer):
    remat: str
    unroll: bool

    def embed(self, tokens: Int[Array, "batch time"], positions: Positions) -> Stream:
        config = self.config
        table, fan_in = (config.vocab, config.width), config.init == "fan_in"
        # A tied table is the head too, where unit entries would give huge logits.
        std = (1 / config.width if config.tied else 1) if fan_in else 0.02
        # Whole rows: from a table split over `fsdp`, the compiler would copy the whole batch's states to every device.
        x = constrain(self.weight("embedding", table, ["vocab", "embed"], std), "vocab", None)[tokens]
        if config.positions == "learned":
            std = 0.01 if config.init == "gpt2" else std
            places = self.weight("positions", (config.context, config.width), [None, "embed"], std)
            x = x + constrain(places, None, None)[positions]
        if not config.tied:
            self.weight("head", table, ["vocab", "embed"], 0 if fan_in else 0.02)
        return constrain(x.astype(self.backend.dtype), "batch", None, None)

    def finish(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return self.norm("final_norm", x) if self.config.norm_first else x

    @nn.compact
    def __call__(self, tokens: Int[Array, "batch time"], packing: Packing | None = None) -> Stream:
        config, positions = self.config, packing.positions if packing else jnp.arange(tokens.shape[1])[None]
        x = drop(self.embed(tokens, positions), packing.dropout if packing else None, 0)
        block = Block
        if self.remat != "none":
            block = nn.remat(Block, policy=_REMAT_POLICIES[self.remat], prevent_cse=self.unroll)
        blocks = nn.scan(
            block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(nn.broadcast, 0, nn.broadcast),
            unroll=config.layers if self.unroll and not self.is_initializing() else 1,
            metadata_params={nn.PARTITION_NAME: "layer"},
            check_constancy_invariants=False,
        )(config, self.backend, name="blocks")
        x, _ = blocks(x, positions, jnp.arange(config.layers), packing)
        return self.finish(x)


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    backend: Backend
    remat: str = "none"
    unroll: bool = False  # a copy of the block for each layer: slower to compile, faster to run

    @property
    def _decoder(self) -> Decoder:
        return Decoder(self.config, self.backend, self.remat, self.unroll)

    def _init_with_axes(self, key: Array) -> dict[str, nn.LogicallyPartitioned]:
        return flatten_dict(self._decoder.init(key, jnp.zeros((1, 1), jnp.int32))["params"], sep=".")

    def init(self, key: Array) -> Params:
        return {name: box.value for name, box in self._init_with_axes(key).items()}

    @functools.cached_property
    def layout(self) -> dict[str, tuple[tuple[int, ...], Axes]]:
        """Each parameter's shape and logical axes, without making any."""
        boxes = jax.eval_shape(lambda: self._init_with_axes(jax.random.key(0)))
        return {name: (box.value.shape, box.names) for name, box in boxes.items()}

    def hidden(self, params: Params, tokens: Int[Array, "batch time"], packing: Packing | None = None) -> Stream:
        """The states that the output head reads. Without `packing`, a row is one sequence."""
        return self._decoder.apply({"params": unflatten_dict(params, sep=".")}, tokens, packing)  # type: ignore[return-value]

    def for_compute(self, params: Params) -> Params:
        """With the blocks' matrices rounded to the working precision, which need happen only once a step."""
        return {name: x.astype(self.backend.dtype) if x.ndim == 3 else x for name, x in params.items()}

    def head(self, params: Params) -> Float[Array, "vocab width"]:
        return params["embedding" if self.config.tied else "head"]

    # Inference takes the same decoder in three steps, `embed`, `block` and `logits`, so that one block is compiled
    # for all layers and no weight is sliced out of its stack at each token. No other token needs the last block's
    # MLP, so it is left to `logits`, which runs only where a token is scored.

    def layer(self, params: Params, index: Int[Array, ""]) -> Params:
        """One block's parameters, as `block` takes them."""
        stacked = {name: x for name, x in self.for_compute(params).items() if name.startswith("blocks.")}
        return {name.removeprefix("blocks."): x[index].T for name, x in stacked.items()}

    def embed(self, params: Params, tokens: Int[Array, "batch time"], positions: Positions) -> Stream:
        return self._decoder.apply({"params": params}, tokens, positions, method="embed")  # type: ignore[return-value]

    def block(
        self, layer: Params, index: Int[Array, ""], x: Stream, positions: Positions, past: Past, *, is_last: bool
    ) -> tuple[Stream, Cache]:
        """Also gives the new tokens' keys and values. Which of them to keep, and where, is up to the caller."""
        block, method = Block(self.config, self.backend, transposed=True), "first_half" if is_last else None
        return block.apply({"params": layer}, x, positions, index, None, past, method=method)  # type: ignore[return-value]

    def logits(self, params: Params, x: Float[Array, "rows width"]) -> Float[Array, "rows vocab"]:
        """In float32, from the last block's output. `params` holds that block's parameters too."""
        block = Block(self.config, self.backend, transposed=True)
        whole: Array = block.apply({"params": params}, x[:, None], method="second_half")  # type: ignore[assignment]
        hidden: Array = self._decoder.apply({"params": params}, whole[:, 0], method="finish")  # type: ignore[assignment]
        logits = _times_transposed(hidden, self.head(params).astype(x.dtype), jnp.dtype("float32"), self.backend)
        return constrain(logits, "batch", "vocab")
