"""What the makers publish about each accelerator."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    flops: float  # dense bfloat16, per second
    memory: float  # bytes
    device_kinds: tuple[str, ...]  # as JAX reports them
    devices: int = 1  # JAX devices a chip


CHIPS = {
    "v4": Chip(275e12, 32e9, ("TPU v4",)),
    "v5e": Chip(197e12, 16e9, ("TPU v5 lite", "TPU v5e")),
    "v5p": Chip(459e12, 95e9, ("TPU v5", "TPU v5p")),
    "v6e": Chip(918e12, 32e9, ("TPU v6 lite", "TPU v6e")),
    "tpu7x": Chip(2307e12, 192e9, ("TPU7x",), devices=2),
    "a100": Chip(312e12, 80e9, ("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe")),
    "a100-40gb": Chip(312e12, 40e9, ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB")),
    "h100": Chip(989e12, 80e9, ("NVIDIA H100 80GB HBM3",)),
    "h200": Chip(989e12, 141e9, ("NVIDIA H200",)),
    "b200": Chip(2250e12, 180e9, ("NVIDIA B200",)),
}


def published_peak(device_kind: str) -> float | None:
    """FLOP/s of one JAX device of this kind, if its chip is listed."""
    return next((chip.flops / chip.devices for chip in CHIPS.values() if device_kind in chip.device_kinds), None)


def loss_rows(vocab: int, platform: str) -> int:
    """Tokens whose logits exist at once: few enough for a CPU's cache, yet enough to be worth reading the head for."""
    return max(256, 2**19 // vocab) if platform == "cpu" else max(4096, 2**29 // vocab)
