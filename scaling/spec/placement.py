"""How a run is laid out on a machine: its mesh, micro-batch and rematerialization, where the study doesn't say."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from scaling.config import Execution, MeshConfig, ModelConfig
from scaling.devices.chips import loss_rows
from scaling.errors import InputError
from scaling.io.numbers import number
from scaling.spec.counts import activation_bytes, state_bytes

_USABLE = 0.9  # of a device's memory; the estimate is no closer than this


@dataclass(frozen=True)
class Machine:
    platform: str  # cpu, gpu or tpu
    devices: int
    memory: float = math.inf  # bytes a device
    itemsize: int = 2  # of activations


@dataclass(frozen=True)
class Layout:
    mesh: tuple[int, int, int]  # data, fsdp, tensor
    micro_batch: int  # sequences at once in each part of the batch axis
    micro_batches: int
    remat: str
    unroll: bool
    state_bytes: int  # a device, exact: parameters and optimizer state
    working_bytes: int  # a device, an estimate: gradients, activations and logits

    @property
    def micro_rows(self) -> int:
        return self.micro_batch * self.mesh[0] * self.mesh[1]

    @property
    def rows(self) -> int:
        """The batch, or more if that does not split evenly: the extra rows are not scored."""
        return self.micro_rows * self.micro_batches


def _divisors(whole: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(whole) + 1) if whole % n == 0]
    return sorted({*small, *(whole // n for n in small)})


def _misfit(model: ModelConfig, fsdp: int, tensor: int) -> str | None:
    for axis, parts, name in (("fsdp", fsdp, "width"), ("tensor", tensor, "kv_heads"), ("tensor", tensor, "mlp_width")):
        if getattr(model, name) % parts:
            return f"{axis} {parts} does not divide the model's {name} of {getattr(model, name)}"
    return None


def _given_mesh(mesh: MeshConfig, model: ModelConfig, batch: int, devices: int) -> tuple[int, int, int]:
    data = mesh.data or max(1, devices // (mesh.fsdp * mesh.tensor))
    if (needed := data * mesh.fsdp * mesh.tensor) != devices:
        problem = (
            f"data {data} × fsdp {mesh.fsdp} × tensor {mesh.tensor} needs {needed} devices, but there are {devices}"
        )
    elif batch % (data * mesh.fsdp):
        problem = f"data {data} × fsdp {mesh.fsdp} does not divide the batch of {batch} sequences"
    else:
        problem = _misfit(model, mesh.fsdp, mesh.tensor) or ""
    if problem:
        raise InputError(f"execution.mesh: {problem}")
    return data, mesh.fsdp, mesh.tensor


def _layouts(
    model: ModelConfig, optimizer: str, batch: int, execution: Execution, machine: Machine
) -> Iterator[Layout]:
    if execution.mesh:
        meshes = [_given_mesh(execution.mesh, model, batch, machine.devices)]
    else:
        # Tensor parallelism talks at every layer, so it stays within the eight chips of a node.
        meshes = [
            (machine.devices // tensor // fsdp, fsdp, tensor)
            for tensor in _divisors(math.gcd(8, machine.devices))
            for fsdp in _divisors(machine.devices // tensor)
            if not _misfit(model, fsdp, tensor)
        ]
    # A CPU is fastest on what stays in its cache; an accelerator gains little beyond 64K tokens.
    # Halving a batch of 1,024 tokens gains it less than adding up the halves' gradients costs.
    cached = max(1024 if batch * model.context <= 1024 else 512, 2 * model.width)
    most = max(1, (cached if machine.platform == "cpu" else 2**16) // model.context)
    for data, fsdp, tensor in meshes:
        share = -(-batch // (data * fsdp))
        params, moments = state_bytes(model, optimizer, fsdp, tensor)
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
                unroll = machine.platform != "tpu" and fsdp == 1
                yield Layout((data, fsdp, tensor), size, -(-share // size), remat, unroll, params + moments, working)


def choose_layout(model: ModelConfig, optimizer: str, batch: int, execution: Execution, machine: Machine) -> Layout:
    def slowness(layout: Layout) -> tuple[float, int]:
        """A rough ranking: idle rows, recomputed products, traffic, and micro-batches too small to fill a chip."""
        _, fsdp, tensor = layout.mesh
        recomputed = {"none": 1, "matmuls": 1.08, "full": 1.33}[layout.remat]
        overhead = 1 + (512 if fsdp == 1 else 1024) / (layout.micro_batch * model.context)
        return layout.rows / batch * recomputed * overhead * (1 + (tensor - 1) * 500 / model.width), fsdp

    layouts = list(_layouts(model, optimizer, batch, execution, machine))
    fitting = [layout for layout in layouts if layout.state_bytes + layout.working_bytes <= _USABLE * machine.memory]
    if not fitting:
        least = min(layout.state_bytes + layout.working_bytes for layout in layouts) / _USABLE
        fixed = [f"execution.{key}" for key in ("mesh", "micro_batch", "remat") if getattr(execution, key)]
        raise InputError(
            f"a model of {model.layers} layers and width {model.width} needs about {number(least / 1e9, 3)} GB a "
            f"device on {machine.devices} of {number(machine.memory / 1e9, 3)} GB: use more devices, or larger ones"
            + (f", or leave out {' and '.join(fixed)}" if fixed else "")
        )
    return min(fitting, key=slowness)
