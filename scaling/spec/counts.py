"""Parameter, FLOP and memory counts. A plug-in's come from tracing it.

Those of the built-in parts are formulas, so that planning needs no JAX. `check_counts` compares the two.
"""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

from scaling import plugins
from scaling.config import MeshConfig, ModelConfig, Part
from scaling.devices.axes import Parameter, mesh_axes, shards
from scaling.errors import InputError


class ParameterCounts(NamedTuple):
    total: int
    nonembed: int  # the blocks and the final norm, as Kaplan et al. count
    with_head: int  # those and the output head, tied or not, as Porian et al. count


def _traced() -> ModuleType:
    from scaling.spec import traced

    return traced


def _block_matrices(model: ModelConfig) -> int:
    attention = 2 * model.width * (model.heads + model.kv_heads) * model.head_dim
    return attention + (3 if model.mlp.name == "swiglu" else 2) * model.width * model.mlp_width


def _projected_width(model: ModelConfig) -> int:
    """The summed output widths of a block's matrices."""
    attention = (model.heads + 2 * model.kv_heads) * model.head_dim + model.width
    return attention + (2 if model.mlp.name == "swiglu" else 1) * model.mlp_width + model.width


def count_parameters(model: ModelConfig) -> ParameterCounts:
    per_normed_feature = 2 if model.norm == "layer" else 1
    normed = 2 * model.width + 2 * model.head_dim * model.qk_norm
    block = _block_matrices(model) + per_normed_feature * normed + _projected_width(model) * model.bias
    if plugins.used(model.parts):
        block = sum(parameter.size for parameter in _traced().block_parameters(model).values())
    nonembed = model.layers * block + per_normed_feature * model.width * model.norm_first
    table = model.vocab * model.width
    positions = model.context * model.width if model.positions == "learned" else 0
    return ParameterCounts(nonembed + table * (1 if model.tied else 2) + positions, nonembed, nonembed + table)


def flops_per_token(model: ModelConfig, by_tracing: bool = False) -> float:
    """Every matrix product of the forward and the backward pass, at 2 FLOPs per multiply-add.

    Products between tokens count only the pairs that the causal mask keeps, which is about half.
    """

    def mean_keys(window: int) -> float:
        return window - window * (window - 1) / (2 * model.context)

    per_token, per_pair = 2 * _block_matrices(model), 4 * model.heads * model.head_dim
    if by_tracing or plugins.used(model.parts):
        per_token, per_pair = _traced().block_flops(model)
    banded = model.layers // 2 if model.window else 0
    window = min(model.window or model.context, model.context)
    keys = (model.layers - banded) * mean_keys(model.context) + banded * mean_keys(window)
    return 3 * (model.layers * per_token + 2 * model.vocab * model.width) + 3 * per_pair * keys


def check_counts(model: ModelConfig, real: Mapping[str, Parameter]) -> None:
    for quantity, planned, found in (
        ("parameters", count_parameters(model).total, sum(parameter.size for parameter in real.values())),
        ("FLOPs per token", flops_per_token(model), flops_per_token(model, by_tracing=True)),
    ):
        if not math.isclose(planned, found, rel_tol=1e-12):
            raise InputError(
                f"the plan counts {planned:,.0f} {quantity}, but the model has {found:,.0f}. If you changed a built-in "
                "part, change its formula in scaling/spec/counts.py too, or make the change a plug-in"
            )


def activation_bytes(model: ModelConfig, remat: str, itemsize: int, tensor: int) -> int:
    """An estimate of what a device keeps of one sequence for the backward pass, with fused attention."""
    products = (_projected_width(model) - 2 * model.width) // tensor + 2 * model.width
    whole_block = products + model.mlp_width // tensor + 4 * model.width
    if plugins.used(model.parts):  # how much of it the compiler fuses or shards is not known, so none is assumed
        products = whole_block = _traced().block_activations(model)
    kept = {"none": whole_block, "matmuls": products, "full": model.width}[remat]
    # One block is always live in full, along with its gradients.
    return model.context * itemsize * (model.layers * kept + 2 * whole_block)


def state_bytes(model: ModelConfig, optimizer: Part, mesh: MeshConfig) -> tuple[int, ...]:
    """What one device holds of the parameters, and of the optimizer's state. Both are exact."""

    def held(array: Parameter) -> int:
        split = mesh_axes(array.axes, array.shape, mesh.sizes)
        return array.size // math.prod(mesh.sizes[name] for names in split for name in names)

    if plugins.used([*model.parts, ("optimizer", optimizer)]):
        return tuple(sum(held(x) * size for x, size in part) for part in _traced().state_arrays(model, optimizer))
    table, tables = Parameter((model.vocab, model.width), ("vocab", "embed")), 1 if model.tied else 2
    counts, matrices = count_parameters(model), model.layers * _block_matrices(model)
    positions = counts.total - counts.nonembed - tables * table.size
    others = counts.nonembed - matrices + positions // shards("embed", mesh.sizes) + tables * held(table)
    matrices //= shards("embed", mesh.sizes) * shards("mlp", mesh.sizes)
    # Adam keeps two moments, and Muon one moment and three coefficients. Each group of parameters counts its steps.
    moments = 2 * others + (matrices + 3 if optimizer.name == "muon" else 2 * matrices) + 2 + tables
    return 4 * (matrices + others), 4 * moments
