"""The mesh of devices, and arrays sharded over it by their logical axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from scaling.config import MeshConfig
from scaling.devices.axes import Axes, Parameter, mesh_axes, shards

AnyMesh = Mesh | AbstractMesh
Abstract = dict[str, jax.ShapeDtypeStruct]
_mapped_axes = ContextVar[tuple[str, ...]]("mapped_axes", default=())  # those that a `vmap` has taken


def device_grid(shape: Sequence[int], devices: Sequence[jax.Device]) -> np.ndarray:
    """The slow links, between TPU slices or GPU nodes, go to the earliest axes: those that talk least."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // parts for size, parts in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


def make_mesh(config: MeshConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    grid = device_grid(list(config.sizes.values()), (devices or jax.devices())[: config.devices])
    return Mesh(grid, tuple(config.sizes), axis_types=abstract_mesh(config).axis_types)


def abstract_mesh(config: MeshConfig) -> AbstractMesh:
    # Automatic axes: the compiler places what the rules leave open, and Flax and Optax work unchanged.
    return AbstractMesh(tuple(config.sizes.values()), tuple(config.sizes), (AxisType.Auto,) * len(config.sizes))


def _free_axes(mesh: AnyMesh | None) -> dict[str, int]:
    sizes = (mesh or jax.sharding.get_abstract_mesh()).shape
    return {name: size for name, size in sizes.items() if name not in _mapped_axes.get()}


def ways(axis: str | None, mesh: AnyMesh | None = None) -> int:
    """Into how many shards a logical axis is split, on this mesh or the current one."""
    return shards(axis, _free_axes(mesh))


def partition(axes: Axes, shape: Sequence[int], mesh: AnyMesh | None = None) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in mesh_axes(axes, shape, _free_axes(mesh))))


def sharding(axes: Axes, shape: Sequence[int], mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, partition(axes, shape, mesh))


def abstract_params(parameters: Mapping[str, Parameter], mesh: AnyMesh) -> Abstract:
    return {
        name: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding(axes, shape, mesh))
        for name, (shape, axes) in parameters.items()
    }


def constrain(array: jax.Array, *axes: str | None) -> jax.Array:
    if jax.sharding.get_abstract_mesh().size <= 1:
        return array
    return jax.lax.with_sharding_constraint(array, partition(axes, array.shape))


def per_shard(function: Callable[..., jax.Array], axes: Axes, *arrays: jax.Array) -> jax.Array:
    """Runs a kernel that the compiler cannot split on each device's own part. The result is split like the first."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return function(*arrays)
    # An axis is split only if it splits evenly in all the arrays.
    spec = partition(axes, np.gcd.reduce([array.shape for array in arrays]).tolist())
    return jax.shard_map(function, in_specs=spec, out_specs=spec, check_vma=False)(*arrays)


def summed_over_replicas[T](function: Callable[[Any], T], batch: Any) -> T:
    """Each replica along `data` applies `function` to its own rows, the batch's second axis, and they add up once.

    Left to itself, the compiler would have them meet at every micro-batch.
    """
    if (replicas := jax.sharding.get_abstract_mesh().shape.get("data", 1)) == 1:
        return function(batch)
    batch = jax.tree.map(lambda x: x.reshape(len(x), replicas, -1, *x.shape[2:]), batch)
    # Not a `shard_map` over `data` alone, inside which XLA's partitioner aborts on a gather.
    before = _mapped_axes.set(("data",))
    try:
        return jax.tree.map(lambda x: x.sum(0), jax.vmap(function, 1, spmd_axis_name="data")(batch))
    finally:
        _mapped_axes.reset(before)


def per_matrix(function: Callable[[jax.Array], jax.Array], axes: Axes, stack: jax.Array) -> jax.Array:
    """Deals a stack's matrices out whole, so that each device applies `function` to a few and talks only twice."""
    if (mesh := jax.sharding.get_abstract_mesh()).size <= 1:
        return function(stack)
    sizes, spec = mesh.shape, partition(axes, stack.shape)
    sides = {name: side for side, names in enumerate(spec) for name in jax.tree.leaves(names) if sizes[name] > 1}
    parts = math.prod(sizes[name] for name in sides)
    # Replicas share the work too, in teams that it divides among evenly.
    team = math.gcd(sizes["data"], -(-len(stack) // parts))
    teams = np.arange(sizes["data"]).reshape(-1, team).tolist()

    def on_device(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, -len(x) % parts), (0, 0), (0, 0)])
        x = x.reshape(team, -1, *x.shape[1:])[jax.lax.axis_index("data") % team]
        for name, side in sides.items():
            # Without the barrier, jax 0.10's compiler gives the parts different layouts, and then refuses them.
            x = jax.lax.all_to_all(jax.lax.optimization_barrier(x), name, 0, side, tiled=True)
        x = function(x)
        for name, side in reversed(sides.items()):
            x = jax.lax.all_to_all(x, name, side, 0, tiled=True)
        return jax.lax.all_gather(x, "data", axis_index_groups=teams, tiled=True)[: len(stack)]

    return jax.shard_map(on_device, in_specs=spec, out_specs=spec, check_vma=False)(stack)
