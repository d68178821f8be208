"""The devices, their mesh, and the one table that says how arrays are split over it."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

AXES = ("data", "fsdp", "tensor")
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),  # a parameter's side that faces the residual stream
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}
Axes = Sequence[str | None]
AnyMesh = Mesh | AbstractMesh


def device_grid(shape: tuple[int, int, int], devices: Sequence[jax.Device]) -> np.ndarray:
    """The slow links, between TPU slices or GPU nodes, go to the earliest axes: those that talk least."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // parts for size, parts in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


def make_mesh(shape: tuple[int, int, int]) -> Mesh:
    grid = device_grid(shape, jax.devices()[: math.prod(shape)])
    # Automatic axes: the compiler places what the table leaves open, and Flax and Optax work unchanged.
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def ways(axis: str | None, mesh: AnyMesh | None = None) -> int:
    """Into how many parts a logical axis is split, on this mesh or the current one."""
    sizes = (mesh or jax.sharding.get_abstract_mesh()).shape
    return math.prod(sizes.get(name, 1) for name in RULES.get(axis or "", ()))


def partition(axes: Axes, shape: Sequence[int], mesh: AnyMesh | None = None) -> PartitionSpec:
    """An axis that does not split evenly, as GPT-2's vocabulary of 50,257, stays whole."""
    parts = [ways(axis, mesh) for axis in axes]
    return PartitionSpec(
        *(
            RULES[axis] if axis in RULES and size % n == 0 else None
            for axis, n, size in zip(axes, parts, shape, strict=True)
        )
    )


def sharding(axes: Axes, shape: Sequence[int], mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, partition(axes, shape, mesh))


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
