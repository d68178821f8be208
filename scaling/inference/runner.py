"""A model's weights on a mesh, and the one cached forward pass that scoring and decoding share."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from scaling import plugins
from scaling.config import MeshConfig, ModelConfig
from scaling.devices.backend import Backend, device_memory
from scaling.devices.mesh import Abstract, abstract_params, constrain, make_mesh, sharding, ways
from scaling.errors import InputError
from scaling.model import Model, Params, cached
from scaling.model.cached import Cache, Past
from scaling.spec.counts import count_parameters

Ints = Int[np.ndarray | Array, "rows time"]
_CACHE_AXES = ("batch", "heads", None, None)
NOWHERE = 2**30  # a slot past the end of any cache: what is stored there is dropped


def bucket(size: int, least: int = 1) -> int:
    """Sizes are rounded up to powers of two, so that few shapes are compiled."""
    return max(least, 1 << (int(size) - 1).bit_length()) if size else least


def choose_mesh(config: ModelConfig, given: MeshConfig | None) -> Mesh:
    """By default each device has all the weights, or the largest part of them that leaves room to work."""
    devices = jax.device_count()
    if given is None:
        # While they load, the weights exist in float32 and in the working precision.
        least = min(devices, 8 * count_parameters(config).total / (0.7 * device_memory()))
        parts = next(n for n in range(1, devices + 1) if devices % n == 0 and n >= least)
        tensor = math.gcd(8, parts, config.kv_heads, config.mlp_width)
        given = MeshConfig(fsdp=parts // tensor, tensor=tensor)
    given = given.filling(devices)
    if given.devices > devices or (jax.process_count() > 1 and given.devices < devices):
        raise InputError(f"a mesh of {given} does not fit the {devices} devices here")
    return make_mesh(given)


@plugins.cache(4096)
def compile_on(function: Callable[..., Any], model: Model, mesh: Mesh, to_host: bool, **options: Any) -> Any:
    """Models of one shape share their programs, so the steps of a run compile once."""
    of_model: Any = functools.partial(function, model)
    of_model.__name__ = function.__name__
    if to_host:
        options["out_shardings"] = sharding([], [], mesh)
    return model.backend.jit(of_model, mesh, **options)


def _embed(model: Model, params: Params, tokens: Ints, positions: Ints, visible: Array) -> tuple[Array, Array, Array]:
    # The other two pass through, so that they reach the devices once and not with every layer.
    positions = constrain(jnp.asarray(positions), "batch", None)
    return (
        cached.embed(model, params, jnp.asarray(tokens), positions),
        positions,
        constrain(visible, "batch", None, None),
    )


def _store(model: Model, cache: list[Cache], new: list[Cache], slots: Ints) -> list[Cache]:
    rows = jnp.arange(len(slots))[:, None]

    def store(old: Array, added: Array) -> Array:
        return constrain(old.at[rows, :, slots].set(added.swapaxes(1, 2), mode="drop"), *_CACHE_AXES)

    return jax.tree.map(store, cache, new)


def _resize(model: Model, cache: Cache, rows: Array, *, slots: int) -> Cache:
    padding = [(0, 0), (0, 0), (0, max(0, slots - cache[0].shape[2])), (0, 0)]
    return jax.tree.map(lambda x: constrain(jnp.pad(x[rows, :, :slots], padding), *_CACHE_AXES), cache)


class Runner:
    def __init__(self, config: ModelConfig, backend: Backend, mesh: Mesh, read: Callable[[Abstract], Params]) -> None:
        self.config, self.mesh, self.model = config, mesh, Model(config, backend)
        self.params = params = read(abstract_params(parameters := self.model.parameters, mesh))
        self._cache_shapes: list[jax.ShapeDtypeStruct] = []
        if self.model.is_cached:
            self._indices = [jax.device_put(np.int32(i), sharding([], [], mesh)) for i in range(config.layers)]
            self._layers = [self.compiled(cached.layer_params)(params, index) for index in self._indices]
            self._cache_shapes = cached.cache_shapes(self.model, self._layers[0])
            self.params = self._layers[-1] | {  # `cached.logits` ends that block
                name: x if parameters[name].group == "vector" else x.astype(backend.dtype)
                for name, x in params.items()
                if not parameters[name].is_stacked
            }
        self.shards = ways("batch", mesh)
        self.on_cpu = backend.platform == "cpu"
        self.is_tiny = count_parameters(config).total < 1e7  # padding costs it less than compiling another shape

    def compiled(self, function: Callable[..., Any], to_host: bool = False, **options: Any) -> Any:
        """Jits `function(model, ...)` for this mesh. With `to_host`, every process can read its results."""
        return compile_on(function, self.model, self.mesh, to_host, **options)

    def most_rows(self, slots: int, limit: int) -> int:
        """How many rows of cache to hold at once: a power of two for each shard, and at most `limit`."""
        row = max(1, self.config.layers * slots * sum(x.size * x.dtype.itemsize for x in self._cache_shapes))
        fitting = min(device_memory() / 10, 2e9 if self.on_cpu else 8e9) * ways("heads", self.mesh) // row
        return self.shards * min(limit, max(1, bucket(int(fitting) + 1) // 2))

    def padded_rows(self, rows: int) -> int:
        return self.shards * bucket(-(-rows // self.shards))

    def empty_cache(self, rows: int, slots: int) -> list[Cache]:
        def zeros(like: jax.ShapeDtypeStruct) -> Array:
            shape = (rows, like.shape[1], slots, like.shape[3])
            return jnp.zeros(shape, like.dtype, device=sharding(_CACHE_AXES, shape, self.mesh))

        return [list(map(zeros, self._cache_shapes)) for _ in self._layers]

    def forward(
        self, cache: list[Cache], tokens: Ints, positions: Ints, visible: Bool[np.ndarray | Array, "rows time keys"]
    ) -> tuple[Float[Array, "rows time width"], list[Cache]]:
        """The last block's output, and each layer's new entries of the cache. `visible` is as in `Past`."""
        x, positions, visible = self.compiled(_embed)(self.params, tokens, positions, visible)
        block, added = self.compiled(cached.run_block, static_argnames="is_last"), []
        for layer, index, own in zip(self._layers, self._indices, cache, strict=True):
            x, new = block(layer, index, x, positions, Past(own, visible), is_last=layer is self._layers[-1])
            added.append(new)
        return x, added

    def store(self, cache: list[Cache], new: list[Cache], slots: Ints) -> list[Cache]:
        """Writes each new token to its slot, in place."""
        return self.compiled(_store, donate_argnums=0)(cache, new, slots)

    def resize(self, cache: list[Cache], rows: np.ndarray, slots: int) -> list[Cache]:
        """The given rows, cut or padded to this many slots."""
        if (len(rows), slots) == cache[0][0].shape[::2]:
            return cache
        return [self.compiled(_resize, static_argnames="slots")(layer, rows, slots=slots) for layer in cache]
