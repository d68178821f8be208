"""Parameter, FLOP and memory counts, from the settings alone."""

from typing import NamedTuple

from scaling.config import ModelConfig


class Parameters(NamedTuple):
    total: int
    nonembed: int  # the blocks and the final norm, as Kaplan et al. count
    with_head: int  # those and the output head, tied or not, as Porian et al. count


def _block_matrices(model: ModelConfig) -> int:
    attention = 2 * model.width * (model.heads + model.kv_heads) * model.head_dim
    return attention + (3 if model.mlp == "swiglu" else 2) * model.width * model.mlp_width


def _projected_width(model: ModelConfig) -> int:
    """The summed output widths of a block's matrices."""
    attention = (model.heads + 2 * model.kv_heads) * model.head_dim + model.width
    return attention + (2 if model.mlp == "swiglu" else 1) * model.mlp_width + model.width


def count_parameters(model: ModelConfig) -> Parameters:
    per_normed_feature = 2 if model.norm == "layer" else 1
    normed = 2 * model.width + 2 * model.head_dim * model.qk_norm
    block = _block_matrices(model) + per_normed_feature * normed + _projected_width(model) * model.bias
    nonembed = model.layers * block + per_normed_feature * model.width * model.norm_first
    table = model.vocab * model.width
    positions = model.context * model.width if model.positions == "learned" else 0
    return Parameters(nonembed + table * (1 if model.tied else 2) + positions, nonembed, nonembed + table)


def flops_per_token(model: ModelConfig) -> float:
    """Every matrix product of the forward and backward pass, at 2 FLOPs a multiply-add.

    Attention counts only the pairs that its mask keeps, so causal attention is about halved.
    """

    def mean_keys(window: int) -> float:
        return window - window * (window - 1) / (2 * model.context)

    banded = model.layers // 2 if model.window else 0
    window = min(model.window or model.context, model.context)
    keys = (model.layers - banded) * mean_keys(model.context) + banded * mean_keys(window)
    matrices = model.layers * _block_matrices(model) + model.vocab * model.width
    return 6 * matrices + 12 * keys * model.heads * model.head_dim


def activation_bytes(model: ModelConfig, remat: str, itemsize: int, tensor: int) -> int:
    """An estimate of what a device keeps of one sequence for the backward pass, with fused attention."""
    products = (_projected_width(model) - 2 * model.width) // tensor + 2 * model.width
    whole_block = products + model.mlp_width // tensor + 4 * model.width
    kept = {"none": whole_block, "matmuls": products, "full": model.width}[remat]
    # One block is always live in full, along with its gradients.
    return model.context * itemsize * (model.layers * kept + 2 * whole_block)


def state_bytes(model: ModelConfig, optimizer: str, fsdp: int, tensor: int) -> tuple[int, int]:
    """What one device holds of the parameters, and of the optimizer's state. Both are exact."""
    matrices = model.layers * _block_matrices(model)
    tables = model.vocab * model.width * (1 if model.tied else 2)
    counts = count_parameters(model)
    vectors, positions = counts.nonembed - matrices, counts.total - counts.nonembed - tables
    matrices //= fsdp * tensor
    others = vectors + positions // fsdp + tables // (fsdp * (1 if model.vocab % tensor else tensor))
    # Muon keeps one moment, a step count and three coefficients; Adam two moments and a step count.
    moments = 2 * others + 1 + (matrices + 4 if optimizer == "muon" else 2 * matrices)
    return 4 * (matrices + others), 4 * moments
