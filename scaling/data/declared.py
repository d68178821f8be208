"""Reads tokenizer_config.json and related files, and applies them to a tokenizer.json as `transformers` does."""

import json
from collections.abc import Iterator
from typing import Any

from scaling.errors import InputError
from scaling.io import storage

SETTINGS = "tokenizer_config.json"
_TEMPLATES = "additional_chat_templates"
FILES = (SETTINGS, "special_tokens_map.json", "chat_template.jinja", f"{_TEMPLATES}/*.jinja")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_GENERIC = ("PreTrainedTokenizerFast", "TokenizersBackend")  # these classes take tokenizer.json as it is
Json = dict[str, Any]


def optional_json(folder: str, name: str) -> Json:
    path = storage.join(folder, name)
    found = storage.read_json(path) if storage.exists(path) else {}
    if not isinstance(found, dict):
        raise InputError(f"{path} must hold a JSON object")
    return found


def read_settings(folder: str) -> Json:
    """tokenizer_config.json, merged with the special tokens and chat templates of the other files."""
    settings, special = (optional_json(folder, name) for name in FILES[:2])
    settings = special | settings if "added_tokens_decoder" in settings else settings | special
    lacks_class = settings and "tokenizer_class" not in settings
    if lacks_class and optional_json(folder, "config.json").get("model_type") == "llama":
        settings["tokenizer_class"] = _GENERIC[0]  # this model type has no tokenizer class of its own
    paths = {"default": storage.join(folder, FILES[2])}
    paths |= {
        name.removesuffix(".jinja"): storage.join(folder, _TEMPLATES, name)
        for name in storage.names_in(storage.join(folder, _TEMPLATES))
        if name.endswith(".jinja")
    }
    if templates := {name: storage.read_bytes(path).decode() for name, path in paths.items() if storage.exists(path)}:
        named = [{"name": name, "template": text} for name, text in templates.items()]
        settings["chat_template"] = templates["default"] if list(templates) == ["default"] else named
    return {key: value for key, value in settings.items() if key != "auto_map"}  # auto_map names custom code to run


def token_text(token: Any) -> str | None:
    """A token is declared by its text, or by a mapping that holds it."""
    return token.get("content") if isinstance(token, dict) else token if isinstance(token, str) else None


def special_texts(settings: Json) -> list[str]:
    tokens = [value for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or ()
        tokens += listed.values() if isinstance(listed, dict) else listed
    return [text for text in map(token_text, tokens) if text]


def _steps(stage: Json | None, key: str) -> Iterator[Json]:
    """The steps of one stage of a tokenizer, which may be a sequence of them."""
    for step in (stage or {}).get(key, [stage] if stage else []):
        yield from _steps(step, key) if key in step else [step]


def _set_prefix_space(definition: Json, wanted: bool, legacy: bool) -> None:
    scheme = "never" if not wanted else "always" if legacy else "first"
    if any(step.get("content") == "\u2581" for step in _steps(definition.get("normalizer"), "normalizers")):
        # Llama 2's files mark spaces in a normalizer, which `transformers` replaces with this step.
        definition |= {"normalizer": None, "pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581"}}
        definition["pre_tokenizer"]["split"] = False
    for step in _steps(definition.get("pre_tokenizer"), "pretokenizers"):
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = wanted
        elif step["type"] == "Metaspace":
            step.pop("add_prefix_space", None)
            step["prepend_scheme"] = scheme
    for step in _steps(definition.get("decoder"), "decoders"):
        if step["type"] == "Strip":
            step["start"] = int(wanted)


def apply_settings(content: bytes, settings: Json) -> bytes:
    """Returns a self-contained tokenizer.json with these settings applied. Usually that is `content` unchanged."""
    import tokenizers

    if not settings:
        return content
    definition = json.loads(content)
    kind, prefix = settings.get("tokenizer_class") or "", settings.get("add_prefix_space")
    if kind not in _GENERIC and (prefix is not None or kind.startswith("LlamaTokenizer")):
        _set_prefix_space(definition, prefix is not False, bool(settings.get("legacy")))
    added = {token["content"]: token for token in definition.setdefault("added_tokens", [])}
    for number, token in (settings.get("added_tokens_decoder") or {}).items():
        known = added.setdefault(token["content"], {"id": int(number), **dict.fromkeys(_FLAGS, False)})
        known |= {key: token[key] for key in ("content", *_FLAGS) if key in token}
    plain = tokenizers.Tokenizer.from_buffer(content)
    for text in special_texts(settings):
        if text in added or plain.token_to_id(text) is not None:
            new = {"id": plain.token_to_id(text), "content": text, **dict.fromkeys(_FLAGS, False)}
            added.setdefault(text, new)["special"] = True
    definition["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    return content if definition == json.loads(content) else json.dumps(definition, ensure_ascii=False).encode()
