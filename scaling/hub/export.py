"""Writes a model in the Hugging Face format, as one of the architectures built into `transformers`."""

import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from scaling.data.tokenizer import JsonTokenizer, SentencePiece
from scaling.devices.backend import Backend
from scaling.devices.mesh import sharding
from scaling.errors import InputError
from scaling.hub.formats import Family, places, to_transformers
from scaling.hub.loading import open_model
from scaling.inference.stored import StoredModel
from scaling.io import storage
from scaling.model import Model
from scaling.spec.counts import count_parameters

VERSION = 1
_SHARD_BYTES = 4e9
_STARTED = "scaling_export.json"
_APPLIED = ("add_prefix_space", "add_bos_token", "add_eos_token", "legacy", "tokenizer_file")


def _tokenizer_json(tokenizer: SentencePiece) -> dict[str, Any]:
    """Converts the BPE model. Its pieces hold real spaces, so a literal U+2581 is encoded as bytes, as we encode it."""
    import tokenizers

    if tokenizer.extras:
        raise InputError(f"a SentencePiece model with {' and '.join(tokenizer.extras)} cannot be exported exactly")
    proto, kinds = tokenizer.proto, tokenizer.proto.SentencePiece
    names = [piece.piece.replace("\u2581", " ") for piece in proto.pieces]
    scores = {name: piece.score for name, piece in zip(names, proto.pieces, strict=True) if piece.type == kinds.NORMAL}
    # SentencePiece merges any two adjacent pieces that form another piece, in order of that piece's score.
    merges = [
        (name[:cut], name[cut:])
        for name in sorted(scores, key=lambda name: -scores[name])
        for cut in range(len(name) - 1, 0, -1)
        if name[:cut] in scores and name[cut:] in scores
    ]
    ids = {name: number for number, name in enumerate(names)}
    converted = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    converted.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    converted.add_special_tokens([names[tokenizer.separator]])
    return json.loads(converted.to_str())


def _tokenizer_files(stored: StoredModel) -> dict[str, Any]:
    vocabulary, tokenizer = stored.vocabulary, stored.vocabulary.tokenizer
    definition = _tokenizer_json(tokenizer) if isinstance(tokenizer, SentencePiece) else json.loads(tokenizer.content)
    if not (vocabulary.opening or stored.declared):
        definition["post_processor"] = None  # or `transformers` would add a token that the model never had
    names = JsonTokenizer(json.dumps(definition).encode()).name
    settings = tokenizer.settings if isinstance(tokenizer, JsonTokenizer) else {}
    # tokenizer.json already reflects the `_APPLIED` settings, so `transformers` must not apply them again.
    settings = {key: value for key, value in settings.items() if key not in _APPLIED} | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": stored.config.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": tokenizer.special_as_text,
    }
    if vocabulary.ends and not stored.declared:
        # A run starts each document with its separator, and reads a chat template's markers as text.
        settings = {key: x for key, x in settings.items() if key != "chat_template"} | {
            "bos_token": names(vocabulary.start)
        }
    if vocabulary.ends and not settings.get("eos_token"):
        settings = {"bos_token": names(vocabulary.start)} | settings | {"eos_token": names(vocabulary.ends[0])}
    return {"tokenizer.json": definition | {"truncation": None, "padding": None}, "tokenizer_config.json": settings}


def _shards(stored: StoredModel, family: Family) -> Iterator[dict[str, np.ndarray]]:
    # Through the host's memory, which holds models that one accelerator does not.
    host = sharding([], [], jax.sharding.Mesh(jax.local_devices(backend="cpu")[:1], "host"))
    parameters = Model(stored.config, Backend("cpu", "float32")).parameters
    params = stored.read(
        {name: jax.ShapeDtypeStruct(shape, np.float32, sharding=host) for name, (shape, _) in parameters.items()}
    )
    parts: dict[str, dict[int, np.ndarray]] = {}
    for name, place in places(family, stored.config, params):
        values = np.asarray(params[name])
        for tensor, layer in zip(place.tensors, values if name.startswith("blocks.") else [values], strict=True):
            parts.setdefault(tensor, {})[place.part] = layer.T if place.transposed else layer
    shard: dict[str, np.ndarray] = {}
    for tensor, found in parts.items():
        if sum(values.nbytes for values in shard.values()) > _SHARD_BYTES:
            yield shard
            shard = {}
        shard[tensor] = np.ascontiguousarray(np.concatenate([found[part] for part in sorted(found)], -1))
    yield shard


def write_model(stored: StoredModel, out: storage.PathLike) -> str:
    """config.json is written last, so that an interrupted export cannot be loaded."""
    family, config = to_transformers(stored.config)
    files, marker = _tokenizer_files(stored), storage.join(out, _STARTED)
    about = {"version": VERSION, "model": stored.name, "step": stored.step, "digest": stored.digest}
    is_taken = storage.names_in(out) if storage.is_folder(out) else storage.exists(out)
    if is_taken and not (storage.exists(marker) and storage.read_json(marker) == about):
        raise InputError(f"{out} holds something else; choose a new or empty folder")
    if storage.exists(storage.join(out, "config.json")):  # already complete, and the user may have edited it since
        return family.architecture
    storage.write_json(marker, about)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(_shards(stored, family), 1):
        is_whole = number == 1 and 4 * count_parameters(stored.config).total == sum(x.nbytes for x in shard.values())
        name = "model.safetensors" if is_whole else f"model-{number:05}.safetensors"
        storage.write_bytes(storage.join(out, name), safetensors.numpy.save(shard, {"format": "pt"}))
        weight_map |= dict.fromkeys(shard, name)
    if not is_whole:
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": weight_map}
    vocabulary = stored.vocabulary
    special = {"bos_token_id": vocabulary.start, "eos_token_id": list(vocabulary.ends) or None}
    # Our models have no dropout, and GPT's default would switch it on for anyone who trains further.
    dropout = {} if family.transposed else dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    generation = special | stored.declared.get("generation_config.json", {})
    if vocabulary.ends and not generation["eos_token_id"]:  # fine-tuning has taught the model an end token
        generation["eos_token_id"] = special["eos_token_id"]
    tokens = special | {"eos_token_id": next(iter(vocabulary.ends), None)} | stored.declared.get("config.json", {})
    files |= {"generation_config.json": generation, "config.json": config | dropout | tokens | {"dtype": "float32"}}
    for name, content in files.items():
        storage.write_json(storage.join(out, name), content)
    return family.architecture


def export_model(model: storage.PathLike, out: storage.PathLike, *, step: int | None = None) -> str:
    """Exports any model that `load` opens to a new folder, and returns the name of its architecture."""
    return write_model(open_model(model, step), out)
