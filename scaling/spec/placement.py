"""How a run is laid out on a machine: its mesh, micro-batch and rematerialization, where the study doesn't say."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from scaling import plugins
from scaling.config import Execution, MeshConfig, ModelConfig, Part
from scaling.devices.axes import shards
from scaling.devices.chips import loss_rows
from scaling.errors import InputError
from scaling.io.numbers import number
from scaling.spec.counts import activation_bytes, state_bytes

_USABLE = 0.9  # of a device's memory; the estimate is no closer than this


@dataclass(frozen=True)
class Machine:
    platform: str  # cpu, gpu or tpu
    devices: int
    memory: float = math.inf  # bytes per device
    itemsize: int = 2  # of activations


@dataclass(frozen=True)
class Placement:
    mesh: MeshConfig
    micro_batch: int  # sequences at once in each shard of the batch
    micro_batches: int
    remat: str
    unroll: bool
    state_bytes: int  # per device, exact: parameters and optimizer state
    working_bytes: int  # per device, an estimate: gradients, activations and logits

    @property
    def micro_rows(self) -> int:
        return self.micro_batch * shards("batch", self.mesh.sizes)

    @property
    def rows(self) -> int:
        """The batch, or more if that does not split evenly: the extra rows are not scored."""
        return self.micro_rows * self.micro_batches

    def record(self) -> dict[str, Any]:
        return vars(self) | {"mesh": list(self.mesh.sizes.values())}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Placement:
        mesh = MeshConfig(**dict(zip(MeshConfig.model_fields, record["mesh"], strict=False)))
        return replace(cls(**record), mesh=mesh)


def _divisors(whole: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(whole) + 1) if whole % n == 0]
    return sorted({*small, *(whole // n for n in small)})


def _misfit(model: ModelConfig, mesh: MeshConfig) -> str | None:
    for axis, name in (("fsdp", "width"), ("tensor", "kv_heads"), ("tensor", "mlp_width")):
        if getattr(model, name) % mesh.sizes[axis]:
            return f"{axis} {mesh.sizes[axis]} does not divide the model's {name} of {getattr(model, name)}"
    return None


def _given_mesh(mesh: MeshConfig, model: ModelConfig, batch: int, devices: int) -> MeshConfig:
    mesh = mesh.filling(devices)
    if mesh.devices != devices:
        raise InputError(f"execution.mesh: {mesh} needs {mesh.devices} devices, but there are {devices}")
    if batch % shards("batch", mesh.sizes):
        raise InputError(
            f"execution.mesh: data {mesh.data} × fsdp {mesh.fsdp} does not divide the batch of {batch} sequences"
        )
    if problem := _misfit(model, mesh):
        raise InputError(f"execution.mesh: {problem}")
    return mesh


def _placements(
    model: ModelConfig, optimizer: Part, batch: int, execution: Execution, machine: Machine
) -> Iterator[Placement]:
    if execution.mesh:
        meshes = [_given_mesh(execution.mesh, model, batch, machine.devices)]
    else:
        # Tensor parallelism talks at every layer, so it stays within the eight chips of a node.
        meshes = [
            mesh
            for tensor in _divisors(math.gcd(8, machine.devices))
            for fsdp in _divisors(machine.devices // tensor)
            if not _misfit(model, mesh := MeshConfig(fsdp=fsdp, tensor=tensor).filling(machine.devices))
        ]
    # A CPU is fastest on what stays in its cache; an accelerator gains little beyond 64K tokens.
    # Halving a batch of 1,024 tokens gains it less than adding up the halves' gradients costs.
    cached = max(1024 if batch * model.context <= 1024 else 512, 2 * model.width)
    most = max(1, (cached if machine.platform == "cpu" else 2**16) // model.context)
    for mesh in meshes:
        share, tensor = -(-batch // shards("batch", mesh.sizes)), mesh.tensor
        params, moments = state_bytes(model, optimizer, mesh)
        sizes = (
            [min(share, execution.micro_batch)] if execution.micro_batch else [n for n in _divisors(share) if n <= most]
        )
        for remat in [execution.remat] if execution.remat else ["none", "matmuls", "full"]:
            for size in sizes:
                logits = min(size * model.context, loss_rows(model.vocab, machine.platform))
                loss = model.vocab * (2 * machine.itemsize * logits + 10 * model.width) // tensor
                activations = size * activation_bytes(model, remat, machine.itemsize, tensor)
                # The summed gradients, one micro-batch's, and the weights in the working precision.
                working = 5 * params // 2 + activations + loss
                # Unrolled layers would all gather their weights at once under FSDP.
                unroll = machine.platform != "tpu" and mesh.fsdp == 1
                yield Placement(mesh, size, -(-share // size), remat, unroll, params + moments, working)


@plugins.cache(1024)
def choose_placement(
    model: ModelConfig, optimizer: Part, batch: int, execution: Execution, machine: Machine
) -> Placement:
    def slowness(placement: Placement) -> tuple[float, int]:
        """A rough ranking: idle rows, recomputed products, traffic, and micro-batches too small to fill a chip."""
        fsdp, tensor = placement.mesh.fsdp, placement.mesh.tensor
        recomputed = {"none": 1, "matmuls": 1.08, "full": 1.33}[placement.remat]
        overhead = 1 + (512 if fsdp == 1 else 1024) / (placement.micro_batch * model.context)
        return placement.rows / batch * recomputed * overhead * (1 + (tensor - 1) * 500 / model.width), fsdp

    placements = list(_placements(model, optimizer, batch, execution, machine))
    fitting = [
        placement
        for placement in placements
        if placement.state_bytes + placement.working_bytes <= _USABLE * machine.memory
    ]
    if not fitting:
        least = min(placement.state_bytes + placement.working_bytes for placement in placements) / _USABLE
        fixed = [f"execution.{key}" for key in ("mesh", "micro_batch", "remat") if getattr(execution, key)]
        raise InputError(
            f"a model of {model.layers} layers and width {model.width} needs about {number(least / 1e9, 3)} GB per "
            f"device on {machine.devices} of {number(machine.memory / 1e9, 3)} GB: use more devices, or larger ones"
            + (f", or leave out {' and '.join(fixed)}" if fixed else "")
        )
    return min(fitting, key=slowness)
