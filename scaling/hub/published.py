"""Loads a Hugging Face model, by its Hub name or from a folder. Pickled weights and custom code are never read."""

import contextlib
import functools
import os
import re
import sys
from typing import Any

import jax
import numpy as np
import safetensors

from scaling.config import ModelConfig
from scaling.data.declared import FILES, optional_json, read_settings
from scaling.data.tokenizer import JsonTokenizer, read_tokenizer
from scaling.devices.mesh import Abstract
from scaling.errors import InputError
from scaling.hub.formats import Family, from_transformers, places
from scaling.inference.stored import StoredModel
from scaling.inference.text import Vocabulary
from scaling.io import storage
from scaling.io.settings import digest_of
from scaling.model import Params

_INDEX, _WEIGHTS = "model.safetensors.index.json", "model.safetensors"
_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", *FILES[1:])
_BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$|(^|\.)position_ids$")  # constants that older files store


def _download(name: str, files: list[str], is_large: bool) -> str:
    import huggingface_hub
    from huggingface_hub.utils import disable_progress_bars

    try:
        with contextlib.nullcontext() if is_large and sys.stderr.isatty() else disable_progress_bars():
            return huggingface_hub.snapshot_download(name, allow_patterns=files)
    except Exception as error:  # the hub's own errors, and those of the HTTP library under it
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"{name} is not a folder, and cannot be downloaded from the Hugging Face Hub: {cause}"
        ) from error


def _vocabulary(folder: str, theirs: dict[str, Any], config: ModelConfig) -> Vocabulary:
    settings, path = read_settings(folder), storage.join(folder, "tokenizer.json")
    tokenizer = read_tokenizer(path, settings, special_as_text=bool(settings.get("split_special_tokens")))
    assert isinstance(tokenizer, JsonTokenizer)
    if tokenizer.vocab > config.vocab:
        raise InputError(f"{path} has {tokenizer.vocab} tokens, but the model has only {config.vocab}")
    bos, eos = tokenizer.declared("bos_token"), tokenizer.declared("eos_token")
    ends = optional_json(folder, "generation_config.json").get("eos_token_id", theirs.get("eos_token_id"))
    ends = [token for token in (*(ends if isinstance(ends, list) else [ends]), eos) if token in range(config.vocab)]
    # GPT-1 has no special token; a newline separates the paragraphs of its corpus.
    starts = [
        token
        for token in (bos, eos, *ends, *map(tokenizer.token, [*tokenizer.usual_ends, "\n</w>"]))
        if token is not None
    ]
    if not starts:
        raise InputError(f"{folder} names no bos_token or eos_token, and one is needed to score a text's first token")
    return Vocabulary(tokenizer, starts[0], tuple(dict.fromkeys(ends)), tuple(tokenizer.opening))


def _weight_files(folder: str) -> list[str]:
    if storage.exists(storage.join(folder, "adapter_config.json")):
        raise InputError(f"{folder} holds an adapter, which would be ignored: merge it into the weights first")
    if storage.exists(storage.join(folder, _WEIGHTS)):
        return [storage.join(folder, _WEIGHTS)]
    if not (shards := set(optional_json(folder, _INDEX).get("weight_map", {}).values())):
        raise InputError(f"{folder} has no {_WEIGHTS}. Pickled weights (.bin, .pt) are never read: convert them first")
    if missing := sorted(shards - set(storage.names_in(folder))):
        raise InputError(f"{folder} lacks {missing[0]}, which {_INDEX} lists")
    return [storage.join(folder, name) for name in sorted(shards)]


def _open_weights(path: str) -> Any:
    if not storage.is_local(path):
        local = storage.join(storage.cache_folder(), "staged", digest_of([path, storage.stamp(path)]))
        if not storage.exists(local):
            storage.write_bytes(local, storage.read_bytes(path))
        path = local
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error


def _read_weights(paths: list[str], family: Family, config: ModelConfig, like: Abstract) -> Params:
    origin = storage.parent(paths[0])
    files = [_open_weights(path) for path in paths]
    stored = {name.removeprefix(family.prefix): (file, name) for file in files for name in file.keys()}  # noqa: SIM118
    if len(stored) < sum(len(file.keys()) for file in files):
        raise InputError(f"{origin}: the weights hold two versions of a tensor; save the model again in a new folder")

    def read(name: str) -> np.ndarray:
        if (found := stored.get(name.removeprefix(family.prefix))) is None:
            raise InputError(f"{origin}: the weights lack {name}")
        if (kind := found[0].get_slice(found[1]).get_dtype()) not in ("F32", "F16", "BF16"):
            raise InputError(f"{origin}: {name} is stored as {kind}, which is not implemented")
        return found[0].get_tensor(found[1])

    wanted = dict(places(family, config, like))
    used = {name.removeprefix(family.prefix) for place in wanted.values() for name in place.tensors}
    for name in sorted(set(stored) - used):
        is_tied_copy = name == "lm_head.weight" and np.array_equal(read(name), read(wanted["embedding"].tensors[0]))
        if not (_BUFFERS.search(name) or is_tied_copy):
            raise InputError(f"{origin}: the weights hold {name}, which is not a parameter of the model in config.json")
    params: Params = {}
    for name, place in wanted.items():
        whole = np.empty(like[name].shape, np.float32)
        for layer, tensor in zip(whole if name.startswith("blocks.") else [whole], place.tensors, strict=True):
            values = read(tensor).T if place.transposed else read(tensor)
            if values.shape != (*layer.shape[:-1], layer.shape[-1] * place.parts):
                raise InputError(f"{origin}: the shape of {tensor} does not agree with config.json")
            layer[...] = np.split(values, place.parts, -1)[place.part]
        params[name] = jax.make_array_from_callback(whole.shape, like[name].sharding, whole.__getitem__)
    return params


def open_published(name: str) -> StoredModel:
    from_hub = not storage.exists(name)
    folder = _download(name, list(_SETTINGS), is_large=False) if from_hub else storage.absolute(name)
    theirs = storage.read_json(storage.join(folder, "config.json"))
    # Check the config first, so that an unsupported model's weights are not downloaded.
    family, config = from_transformers(theirs, storage.join(name, "config.json"))
    vocabulary = _vocabulary(folder, theirs, config)
    if from_hub and _download(name, [_INDEX, "model*.safetensors"], is_large=True) != folder:
        raise InputError(f"{name} changed on the Hub during the download; try again")
    paths = _weight_files(folder)
    settings = [path for file in _SETTINGS if storage.exists(path := storage.join(folder, file))]
    # A snapshot is named after its commit, which is the same on every machine that fetches it.
    weights = [os.path.basename(folder)] if from_hub else [(path, storage.stamp(path)) for path in paths]
    digest = digest_of([*map(storage.sha256, settings), *weights])
    tokens = {key: theirs[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in theirs}
    declared = {
        "config.json": tokens,
        "generation_config.json": optional_json(folder, "generation_config.json") or tokens,
    }
    read = functools.partial(_read_weights, paths, family, config)
    return StoredModel(name, config, vocabulary, digest, read, declared=declared)
