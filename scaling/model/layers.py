"""What the decoder's parts are built from: weights, norms, linear maps, and attention over earlier tokens."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from scaling import plugins
from scaling.config import ModelConfig
from scaling.devices.axes import Axes, Parameter
from scaling.devices.backend import Backend
from scaling.devices.mesh import constrain, ways
from scaling.model.kernels import causal_attention
from scaling.model.packing import Packing, drop

Params = dict[str, Array]
Stream = Float[Array, "batch time width"]
Heads = Float[Array, "batch time heads head_dim"]
Positions = Int[Array, "#batch time"]
Declare = Callable[[str, Parameter, Any], Array]  # from a name, a shape with axes, and an initializer to the values


def normal(std: float) -> Any:
    return jax.nn.initializers.normal(std) if std else 0.0


class Layer:
    def __init__(self, config: ModelConfig, backend: Backend, declare: Declare) -> None:
        self.config, self.backend, self._declare, self._prefix = config, backend, declare, ""

    def within(self, name: str) -> Self:
        """The same layer with other weights, as in `block.within("second").mlp(x)`."""
        inner = copy.copy(self)
        inner._prefix += f"{name}_"
        return inner

    def weight(self, name: str, shape: tuple[int, ...], axes: Axes | None = None, init: Any = 0.0) -> Array:
        """Declares a parameter. `init` is a number, an array, or a JAX initializer such as `normal(0.02)`."""
        parameter = Parameter(tuple(shape), tuple(axes or [None] * len(shape)))
        if not name.isidentifier() or len(parameter.axes) != len(shape):
            raise ValueError(f"the weight {name!r} needs a name without dots or spaces, and an axis for each dimension")
        values = self._declare(
            self._prefix + name, parameter, init if callable(init) else jax.nn.initializers.constant(init)
        )
        return values.astype(self.backend.dtype) if parameter.group == "matrix" else values

    def look_up(self, name: str, rows: Int[Array, "*shape"], shape: tuple[int, int], axis: str, std: float) -> Array:
        # Whole rows: from a table sharded over `fsdp`, the compiler would copy the whole batch to every device.
        return constrain(self.weight(name, shape, (axis, "embed"), normal(std)), axis, None)[rows]

    def norm(self, name: str, x: Float[Array, "... features"]) -> Float[Array, "... features"]:
        """RMSNorm or LayerNorm, in float32. Both moments come from one pass over `x`."""
        gain, y = self.weight(f"{name}_gain", x.shape[-1:], init=1.0), x.astype(jnp.float32)
        variance = jnp.square(y).mean(-1, keepdims=True)
        if self.config.norm == "rms":
            return (y * jax.lax.rsqrt(variance + self.config.norm_eps) * gain).astype(x.dtype)
        mean = y.mean(-1, keepdims=True)
        y = (y - mean) * jax.lax.rsqrt(jnp.maximum(0, variance - mean**2) + self.config.norm_eps)
        return (y * gain + self.weight(f"{name}_bias", x.shape[-1:])).astype(x.dtype)


class Block(Layer):
    """One layer of the decoder, as its parts see it. `index` is traced, since one program runs all layers."""

    def __init__(
        self,
        config: ModelConfig,
        backend: Backend,
        declare: Declare,
        index: Int[Array, ""],
        positions: Positions,
        packing: Packing | None = None,
    ) -> None:
        super().__init__(config, backend, declare)
        self.index, self.positions, self.recorded = index, positions, dict[str, Array]()
        self._packing = packing and packing._replace(dropout=packing.dropout and packing.dropout.at(index + 1))

    def _call(self, kind: str, x: Stream) -> Stream:
        part = getattr(self.config, kind)
        y = plugins.call(kind, part, self, x)
        with plugins.find(kind, part.name).blamed():
            if (shape := getattr(y, "shape", type(y).__name__)) != x.shape:
                raise TypeError(f"it must return an array of its input's shape, {x.shape}, and returned {shape}")
        return y.astype(x.dtype)

    def __call__(self, x: Stream) -> Stream:
        return self.record("residual", self._call("block", x))

    def attention(self, x: Stream) -> Stream:
        """The model's attention, with dropout in fine-tuning."""
        return drop(self._call("attention", x), self._packing and self._packing.dropout, 0)

    def mlp(self, x: Stream) -> Stream:
        return drop(self._call("mlp", x), self._packing and self._packing.dropout, 1)

    def record(self, name: str, x: Float[Array, "batch ..."]) -> Array:
        """Offers `x` to the loss terms that have an argument of this name, and returns it."""
        self.recorded[self._prefix + name] = x
        return x

    def linear(self, name: str, x: Float[Array, "batch ... inputs"], outputs: int, axes: Axes) -> Array:
        """`x @ weight + bias`, with the model's initialization. `axes` names the input and the output."""
        return self.linears(x, axes, **{name: outputs})[0]

    def linears(self, x: Float[Array, "batch ... inputs"], axes: Axes, /, **outputs: int) -> list[Array]:
        """Several `linear` maps of one input, by name."""
        config, inputs, writes_to_stream = self.config, x.shape[-1], axes[1] == "embed"
        std = {
            "gpt1": 0.02,
            "gpt2": 0.02 / math.sqrt(2 * config.layers) if writes_to_stream else 0.02,
            "fan_in": 0 if writes_to_stream else inputs**-0.5,
        }[config.init]
        # Two-dimensional products are the ones that every back end does fastest.
        rows, found = x.reshape(-1, inputs).astype(self.backend.dtype), []
        times = self._multiplier(rows, None if writes_to_stream else axes[1], math.gcd(*outputs.values()))
        for name, size in outputs.items():
            y = times(
                self.weight(name, (inputs, size), [axis or "features" for axis in axes], normal(std)).astype(rows.dtype)
            )
            if config.bias:
                y = y + self.weight(f"{name}_bias", (size,)).astype(y.dtype)
            y = constrain(
                y.reshape(*x.shape[:-1], size), "batch", *[None] * (x.ndim - 2), None if writes_to_stream else axes[1]
            )
            found.append(checkpoint_name(y, "matmul"))
        return found

    def _multiplier(self, rows: Array, axis: str | None, outputs: int) -> Callable[[Array], Array]:
        """Each shard of the outputs gets a copy of `rows`, so it sums its gradients before shards communicate."""
        if (parts := ways(axis)) == 1 or outputs % parts:
            return rows.__matmul__
        copies = constrain(jnp.broadcast_to(rows, (parts, *rows.shape)), axis, "batch", None)
        return lambda w: jnp.einsum("pri,ipo->rpo", copies, w.reshape(len(w), parts, -1)).reshape(len(rows), -1)

    def rotate(self, x: Heads) -> Heads:
        """Rotary positions (Su et al., 2021). Feature i turns with feature i + head_dim / 2, as in `transformers`."""
        half = x.shape[-1] // 2
        angles = self.positions[:, :, None, None] * (self.config.rope_base ** -(np.arange(half) / half)).astype(
            np.float32
        )
        # Without the barrier, XLA computes the sines again for each sequence and head.
        cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
        first, second = x[..., :half], x[..., half:]
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)

    @property
    def _window(self) -> Int[Array, ""] | None:
        return jnp.where(self.index % 2 == 1, self.config.window, self.config.context) if self.config.window else None

    def attend(self, query: Heads, key: Heads, value: Heads) -> Heads:
        """Causal `softmax(query @ key.T / sqrt(head_dim)) @ value`. Several query heads may share a key head."""
        query, key, value = (x.astype(self.backend.dtype) for x in (query, key, value))
        attend = functools.partial(causal_attention, query, key, value, self.backend, packing=self._packing)
        if (window := self.config.window) and window < query.shape[1]:
            return jax.lax.cond(self.index % 2 == 1, lambda: attend(window), lambda: attend(None))
        return attend(None)

    def history(self, *arrays: Float[Array, "batch time ..."]) -> tuple[list[Array], Int[Array, "#batch time keys"]]:
        """The arrays as [batch, keys, ...], and how many tokens back each key lies: negative if it may not be seen."""
        distance = jnp.arange(arrays[0].shape[1])[:, None] - jnp.arange(arrays[0].shape[1])
        reach = self.positions if self._window is None else jnp.minimum(self.positions, self._window - 1)
        return list(arrays), jnp.where(distance <= reach[..., None], distance, -1)
