"""The whole decoder as pure functions of a flat dictionary of parameters. Flax draws them, and scans the layers."""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int

from scaling import plugins
from scaling.config import ModelConfig
from scaling.devices.axes import Parameter
from scaling.devices.backend import Backend
from scaling.devices.mesh import constrain
from scaling.errors import InputError
from scaling.model.decoder import embed, final_norm
from scaling.model.layers import Block, Layer, Params, Positions, Stream
from scaling.model.packing import Packing, drop

Tokens = Int[Array, "batch time"]
Statistics = dict[str, Float[Array, "layers batch ..."]]

_BUILT_IN_WEIGHT = re.compile(
    "(embedding|positions|head|query|key|value|attention_out|up|gate|down|"
    "(query|key|attention|mlp|final)_norm)(_gain|_bias)?"
)
_REMAT_POLICIES = {
    "matmuls": jax.checkpoint_policies.save_only_these_names("matmul"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class _OwnKey(nn.Module):
    def __call__(self) -> Array:
        return self.make_rng("params")


class _Module(nn.Module):
    model: "Model"  # noqa: UP037 (Flax evaluates it at once)
    wanted: tuple[str, ...]  # of the statistics that the blocks record

    def declare(self, name: str, parameter: Parameter, init: Any) -> Array:
        if not self.is_initializing():  # `self.param` would trace the initializer again at every call
            return self.get_variable("params", name)
        if self.has_variable("params", name):
            raise ValueError(f"two weights are named {name!r}; rename one, or use `block.within`")
        # Flax counts the keys that it gives out. A plug-in's own weights draw apart from that count, so that with one
        # seed, the weights that a variant shares with its baseline start out equal.
        key = self.make_rng("params") if _BUILT_IN_WEIGHT.fullmatch(name) else _OwnKey(name=f"{name} key")()
        draw = nn.with_logical_partitioning(lambda: init(key, parameter.shape).astype("float32"), tuple(parameter.axes))
        return nn.unbox(self.variable("params", name, draw).value)


class _ScannedBlock(_Module):
    @nn.compact
    def __call__(self, x: Stream, positions: Positions, index: Array, packing: Packing | None) -> tuple[Stream, Params]:
        block = Block(self.model.config, self.model.backend, self.declare, index, positions, packing)
        x = block(x)
        if missing := [name for name in self.wanted if name not in block.recorded]:
            raise InputError(
                f"a loss term takes {missing[0]!r}, but the blocks record only {', '.join(block.recorded)}"
            )
        return x, {name: block.recorded[name] for name in self.wanted}


class _Decoder(_Module):
    @nn.compact
    def __call__(self, tokens: Tokens, packing: Packing | None = None) -> tuple[Stream, Statistics]:
        model, positions = self.model, packing.positions if packing else jnp.arange(tokens.shape[1])[None]
        layer, block = Layer(model.config, model.backend, self.declare), _ScannedBlock
        x = constrain(embed(layer, tokens, positions).astype(model.backend.dtype), "batch", None, None)
        if model.remat != "none":
            block = nn.remat(block, policy=_REMAT_POLICIES[model.remat], prevent_cse=model.unroll)
        blocks = nn.scan(
            block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(nn.broadcast, 0, nn.broadcast),
            unroll=model.config.layers if model.unroll and not self.is_initializing() else 1,
            metadata_params={nn.PARTITION_NAME: "layer"},
            check_constancy_invariants=False,
        )(model, self.wanted, name="blocks")
        x, statistics = blocks(
            drop(x, packing and packing.dropout, 0), positions, jnp.arange(model.config.layers), packing
        )
        return final_norm(layer, x), statistics


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    backend: Backend
    remat: str = "none"
    unroll: bool = False  # a copy of the block for each layer: slower to compile, faster to run

    def _init_with_axes(self, key: Array) -> dict[str, nn.LogicallyPartitioned]:
        boxes = flatten_dict(_Decoder(self, ()).init(key, jnp.zeros((1, 1), jnp.int32))["params"], sep=".")
        if plain := [name for name, box in boxes.items() if not isinstance(box, nn.LogicallyPartitioned)]:
            raise InputError(f"{plain[0]} belongs to a Flax module; a part declares its parameters with `block.weight`")
        return boxes

    def init(self, key: Array) -> Params:
        return {name: box.value for name, box in self._init_with_axes(key).items()}

    @functools.cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Each one's shape and logical axes, without making any. Those of the blocks are named `blocks.NAME`."""
        boxes = jax.eval_shape(lambda: self._init_with_axes(jax.random.key(0)))
        return {name: Parameter(box.value.shape, box.names) for name, box in boxes.items()}

    @property
    def is_cached(self) -> bool:
        """Whether tokens meet only where a mask applies, as a cache and rows of several sequences both need."""
        return all(part.options["cached"] for part in plugins.used(self.config.parts))

    def forward(
        self, params: Params, tokens: Tokens, packing: Packing | None = None, wanted: Collection[str] = ()
    ) -> tuple[Stream, Statistics]:
        """The states that the output head reads, and what the blocks record. Unless packed, a row is one sequence."""
        return _Decoder(self, tuple(wanted)).apply({"params": unflatten_dict(params, sep=".")}, tokens, packing)  # type: ignore[return-value]

    def hidden(self, params: Params, tokens: Tokens, packing: Packing | None = None) -> Stream:
        return self.forward(params, tokens, packing)[0]

    def for_compute(self, params: Params) -> Params:
        """With the matrices rounded to the working precision, which need happen only once per step."""
        matrices = [name for name, parameter in self.parameters.items() if parameter.group == "matrix"]
        return params | {name: params[name].astype(self.backend.dtype) for name in matrices}

    def head(self, params: Params) -> Float[Array, "vocab width"]:
        return params["embedding" if self.config.tied else "head"]
