"""The model families, their published sizes, and a sensible shape for any parameter count."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from scaling import plugins
from scaling.config import ModelConfig
from scaling.errors import InputError
from scaling.io.settings import validate
from scaling.spec.counts import count_parameters

_GPT2 = {
    "vocab": 50257,
    "context": 1024,
    "mlp": "gelu",
    "norm": "layer",
    "norm_first": True,
    "norm_eps": 1e-5,
    "positions": "learned",
    "qk_norm": False,
    "bias": True,
    "tied": True,
    "init": "gpt2",
}
PRESETS: dict[str, dict[str, Any]] = {
    "gpt1": _GPT2 | {"vocab": 40478, "context": 512, "norm_first": False, "init": "gpt1"},
    "gpt2": _GPT2,
    # The paper does not give the band's width; 256 is GPT-Neo's.
    "gpt3": _GPT2 | {"context": 2048, "window": 256},
    "modern": {
        "vocab": 32768,
        "context": 2048,
        "mlp": "swiglu",
        "norm": "rms",
        "norm_first": True,
        "norm_eps": 1e-6,
        "positions": "rotary",
        "qk_norm": True,
        "bias": False,
        "tied": False,
        "init": "fan_in",
    },
}

# Layers, width and heads. GPT-3's table prints 24 heads for XL and a width of 5140 for 13B,
# but neither fits its heads of 128.
PUBLISHED = {
    "gpt1": (12, 768, 12),
    "gpt2": (12, 768, 12),
    "gpt2-medium": (24, 1024, 16),
    "gpt2-large": (36, 1280, 20),
    "gpt2-xl": (48, 1600, 25),
    "gpt3-small": (12, 768, 12),
    "gpt3-medium": (24, 1024, 16),
    "gpt3-large": (24, 1536, 16),
    "gpt3-xl": (24, 2048, 16),
    "gpt3-2.7b": (32, 2560, 32),
    "gpt3-6.7b": (32, 4096, 32),
    "gpt3-13b": (40, 5120, 40),
    "gpt3-175b": (96, 12288, 96),
}
MAX_WIDTH = 32768


def _head_dim(width: int) -> int:
    for least_width, head_dim in ((1024, 128), (256, 64), (128, 32), (64, 16), (32, width // 2)):
        if width >= least_width:
            return head_dim
    return width


def _usual_depth(width: int) -> float:
    """Runs through the GPT-3 and Chinchilla ladders: 13 layers at width 768, 24 at 2,048 and 59 at 8,192."""
    return max(1.0, 0.17 * width**0.65)


def build_model(preset: str, **settings: Any) -> ModelConfig:
    """A preset at a given `width`. Any other setting may be given; the rest of the shape follows from the width."""
    if preset not in PRESETS:
        raise InputError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    chosen = PRESETS[preset] | {key: value for key, value in settings.items() if value is not None}
    width = chosen["width"]
    chosen.setdefault("layers", round(_usual_depth(width)))
    if "head_dim" not in chosen:
        heads = chosen.setdefault("heads", max(1, width // _head_dim(width)))
        if heads < 1 or width % heads:
            raise InputError(f"a width of {width} does not split into {heads} heads; set `heads` or `head_dim`")
        chosen["head_dim"] = width // heads
    chosen.setdefault("heads", max(1, width // chosen["head_dim"]))
    chosen.setdefault("kv_heads", chosen["heads"])
    # A plug-in's MLP is as wide as the one that it replaces.
    mlp = chosen["mlp"] if chosen["mlp"] in plugins.BUILT_IN["mlp"] else PRESETS[preset]["mlp"]
    chosen.setdefault("mlp_width", (3 if mlp == "swiglu" else 4) * width)
    return validate(ModelConfig, chosen, "model")


def published_shape(name: str) -> dict[str, int]:
    return dict(zip(("layers", "width", "heads"), PUBLISHED[name], strict=True))


def _widths() -> Iterator[int]:
    width = 4
    while width <= MAX_WIDTH:
        yield width
        # Large widths move in large steps, which split evenly over a mesh.
        width += 2 if width < 16 else 4 if width < 64 else max(_head_dim(width), 2 ** (width.bit_length() - 4))


def model_of_size(params: float, preset: str, settings: Mapping[str, Any]) -> ModelConfig:
    """The shape whose total parameter count is nearest `params`, among those of about the usual depth."""
    candidates: list[tuple[float, int, int, ModelConfig]] = []
    for width in [settings["width"]] if settings.get("width") else _widths():
        try:
            model = build_model(preset, **{**settings, "width": width})
            one, two = (count_parameters(model.model_copy(update={"layers": layers})).total for layers in (1, 2))
        except InputError as error:  # this width does not suit the given heads, or a plug-in
            refusal = error
            continue
        if candidates and math.log(one / params) > min(candidates)[0]:
            break  # even one layer is too large, and only grows from here
        exact, usual = max(1, round(1 + (params - one) / (two - one))), round(_usual_depth(width))
        for layers in [settings["layers"]] if settings.get("layers") else {exact, usual, (exact + usual) // 2}:
            miss = abs(math.log((one + (layers - 1) * (two - one)) / params))
            # With the width or the depth given, only the count is left to get right.
            oddness = 0 if settings.get("layers") or settings.get("width") else math.log(layers / _usual_depth(width))
            candidates.append((miss + 2 * oddness**2, width, layers, model))
    if not candidates:
        raise refusal
    *_, layers, model = min(candidates)
    return model.model_copy(update={"layers": layers})
