"""Converts our decoder's config and parameter names to and from those of `transformers`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from scaling.config import ModelConfig
from scaling.errors import InputError
from scaling.io.settings import validate
from scaling.spec.shapes import PRESETS


class Family(NamedTuple):
    architecture: str
    ours: dict[str, Any]  # our settings that all models of the family share
    settings: dict[str, tuple[str, Any]]  # for each other setting of ours, its config.json key and that key's default
    fixed: dict[str, tuple]  # for a config.json key, the values that we support, which include its default
    prefix: str  # starts every tensor's name except the output head's. Older files leave it out
    layer: str
    modules: dict[str, str]  # their name for each module of ours. Modules with the same name are concatenated
    transposed: bool  # a block's matrices are [outputs, inputs]


_GPT_SETTINGS = {
    "layers": ("n_layer", 12),
    "width": ("n_embd", 768),
    "heads": ("n_head", 12),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "tied": ("tie_word_embeddings", True),
}
_GPT_BLOCK = dict.fromkeys(("query", "key", "value"), "attn.c_attn") | {
    "attention_out": "attn.c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "attention_norm": "ln_1",
    "mlp_norm": "ln_2",
}
_LLAMA = Family(
    "LlamaForCausalLM",
    PRESETS["modern"] | {"qk_norm": False},
    {
        "vocab": ("vocab_size", 32000),
        "context": ("max_position_embeddings", 2048),
        "layers": ("num_hidden_layers", 32),
        "width": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", None),
        "head_dim": ("head_dim", None),
        "mlp_width": ("intermediate_size", 11008),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "tied": ("tie_word_embeddings", False),
        "rope_base": ("rope_theta", 10_000.0),
    },
    {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "rope_type": ("default",),
        "rope_interleaved": (False,),
        "partial_rotary_factor": (1.0,),
    },
    "model.",
    "layers",
    {name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")}
    | {name: f"mlp.{name}_proj" for name in ("up", "gate", "down")}
    | {
        "attention_out": "self_attn.o_proj",
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "embedding": "embed_tokens",
        "final_norm": "norm",
    },
    transposed=True,
)
FAMILIES = {
    "openai-gpt": Family(
        "OpenAIGPTLMHeadModel",
        PRESETS["gpt1"],
        _GPT_SETTINGS | {"vocab": ("vocab_size", 40478), "context": ("n_positions", 512)},
        {"afn": ("gelu",)},  # which, for this family alone, means the tanh approximation
        "transformer.",
        "h",
        _GPT_BLOCK | {"embedding": "tokens_embed", "positions": "positions_embed"},
        transposed=False,
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        PRESETS["gpt2"],
        _GPT_SETTINGS
        | {"vocab": ("vocab_size", 50257), "context": ("n_positions", 1024), "mlp_width": ("n_inner", None)},
        {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
        "transformer.",
        "h",
        _GPT_BLOCK | {"embedding": "wte", "positions": "wpe", "final_norm": "ln_f"},
        transposed=False,
    ),
    "llama": _LLAMA,
    "qwen3": _LLAMA._replace(
        architecture="Qwen3ForCausalLM",
        ours=PRESETS["modern"],
        settings=_LLAMA.settings
        | {
            "vocab": ("vocab_size", 151936),
            "context": ("max_position_embeddings", 32768),
            "kv_heads": ("num_key_value_heads", 32),
            "head_dim": ("head_dim", 128),
            "mlp_width": ("intermediate_size", 22016),
        },
        fixed=_LLAMA.fixed | {"use_sliding_window": (False,)},
    ),
}
_NEVER: dict[str, tuple] = {"auto_map": (), "quantization_config": (), "pruned_heads": ({},), "is_causal": (True,)}


def from_transformers(theirs: Any, origin: str) -> tuple[Family, ModelConfig]:
    """Reads a config.json, and refuses any setting that our decoder would not reproduce exactly."""
    kind = theirs.get("model_type") if isinstance(theirs, dict) else None
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(f"{origin}: the model_type {kind!r} is not implemented; these are: {', '.join(FAMILIES)}")
    family = FAMILIES[kind]
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise InputError(f"{origin}: rope_scaling and rope_parameters must be mappings")
    theirs = theirs | {"rope_type": rope.get("type", "default")} | rope
    for key, allowed in (family.fixed | _NEVER).items():
        if theirs.get(key) is not None and theirs[key] not in allowed:
            key, value = (f"rope_scaling's {key}" if key == "rope_type" else key), theirs[key]
            raise InputError(f"{origin}: {key} = {value!r:.80} is not implemented")
    if unknown := sorted(rope.keys() - {"type", "rope_type", "rope_theta", "partial_rotary_factor"}):
        raise InputError(f"{origin}: rope_parameters with {unknown[0]!r} is not implemented")
    if others := [layer for layer in theirs.get("layer_types") or [] if layer != "full_attention"]:
        raise InputError(f"{origin}: layer_types with {others[0]!r} is not implemented")
    ours = family.ours | {name: theirs.get(key, default) for name, (key, default) in family.settings.items()}
    width, heads = ours["width"], ours["heads"]
    if not (isinstance(width, int) and isinstance(heads, int) and heads > 0):
        raise InputError(f"{origin}: the width and the number of heads must be positive whole numbers")
    usual = {"kv_heads": heads, "head_dim": width // heads, "mlp_width": 4 * width}
    return family, validate(ModelConfig, ours | {name: ours.get(name) or usual[name] for name in usual}, origin)


def to_transformers(config: ModelConfig) -> tuple[Family, dict[str, Any]]:
    """The config.json for which `from_transformers` returns this same model."""
    ours, nearest = config.model_dump(), []
    # These settings may differ without changing what the model computes.
    idle = {"init"} | ({"rope_base"} if config.positions != "rotary" else set())
    idle |= {"window"} if config.layers == 1 or (config.window or 0) >= config.context else set()
    for kind, family in FAMILIES.items():
        theirs = {"model_type": kind, "architectures": [family.architecture]}
        theirs |= {key: ours[name] for name, (key, _) in family.settings.items()}
        read_back = from_transformers(theirs, kind)[1].model_dump()
        different = [f"{name} = {ours[name]}" for name in ours if name not in idle and ours[name] != read_back[name]]
        if kind != "qwen3" and config.width % config.heads:
            different.append(f"heads = {config.heads} at width = {config.width}")
        if not different:
            return family, theirs
        nearest.append((len(different), kind, different))
    _, kind, different = min(nearest)
    lacking = ", ".join(different)
    raise InputError(f"`transformers` has no architecture for this model: the nearest, {kind}, lacks {lacking}")


class Place(NamedTuple):
    """Where one of our parameters is stored among the tensors of `transformers`."""

    tensors: list[str]  # one per layer, or a single one for a parameter outside the blocks
    part: int  # the parameter is this slice of the tensor,
    parts: int  # out of this many equal slices along the last axis
    transposed: bool


def places(family: Family, config: ModelConfig, names: Iterable[str]) -> Iterator[tuple[str, Place]]:
    for name in names:
        module = name.removeprefix("blocks.").removesuffix("_gain").removesuffix("_bias")
        ending = "bias" if name.endswith("_bias") else "weight"
        if name == "head":
            yield name, Place(["lm_head.weight"], 0, 1, False)
        elif not name.startswith("blocks."):
            yield name, Place([f"{family.prefix}{family.modules[module]}.{ending}"], 0, 1, False)
        else:
            theirs = family.modules[module]
            together = [ours for ours, other in family.modules.items() if other == theirs]
            tensors = [f"{family.prefix}{family.layer}.{i}.{theirs}.{ending}" for i in range(config.layers)]
            yield name, Place(tensors, together.index(module), len(together), family.transposed)
