"""Logical axes. They decide how an array is sharded over the mesh, and which learning rate a parameter gets."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

Axes = Sequence[str | None]
Group = Literal["matrix", "embedding", "head", "vector"]

# The mesh axes that each logical axis is sharded over. Any other name, such as "layer", is not sharded.
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),  # a parameter's side that faces the residual stream
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "logits": ("tensor",),  # the vocabulary, as the output of an untied head
}


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    axes: Axes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_stacked(self) -> bool:
        """Whether it belongs to the blocks, and so has the layers as its first axis."""
        return "layer" in self.axes

    @property
    def group(self) -> Group:
        """A matrix maps one named axis to another. Any axes before those two make a batch of matrices."""
        if {"logits", "classes"} & set(self.axes):
            return "head"
        if {"vocab", "position"} & set(self.axes):
            return "embedding"
        own = self.axes[self.is_stacked :]
        return "matrix" if len(own) >= 2 and all(own[-2:]) else "vector"


def shards(axis: str | None, mesh: Mapping[str, int]) -> int:
    return math.prod(mesh.get(name, 1) for name in RULES.get(axis or "", ()))


def mesh_axes(axes: Axes, shape: Sequence[int], mesh: Mapping[str, int]) -> list[tuple[str, ...]]:
    """For each axis of an array. One that does not split evenly, as GPT-2's vocabulary of 50,257, stays whole."""
    found: list[tuple[str, ...]] = []
    for axis, size in zip(axes, shape, strict=True):
        names = tuple(name for name in RULES.get(axis or "", ()) if name in mesh)
        is_taken = any(name in earlier for name in names for earlier in found)
        found.append(() if is_taken or size % shards(axis, mesh) else names)
    return found
