"""Tokenizers: SentencePiece models, trained by us or supplied by the user, and `tokenizer.json` files."""

import abc
import functools
import hashlib
import io
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from scaling.data import declared
from scaling.errors import Damaged, InputError
from scaling.io import storage

_SPACE_MARK = "\u2581"  # the character that stands for a space in SentencePiece's pieces
_RESERVED = 256 + 2  # a piece for each byte, the unknown piece and the separator
MIN_VOCAB = _RESERVED + 8
_BY_WORD_FROM = 2**18  # texts with more characters than this are encoded word by word
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer(abc.ABC):
    file_name: str
    vocab: int
    separator: int  # the token before each document; no text encodes to it
    boundaries: list[int]  # the tokens that start, end or pad a document
    unknown: int | None  # the token for text that the vocabulary cannot represent, if there can be such text
    special_as_text = True  # a literal "<|endoftext|>" is text, as it must be in a corpus

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.digest = hashlib.sha256(content).hexdigest()

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encodes the texts on all cores, and adds no special tokens."""

    @abc.abstractmethod
    def decode(self, tokens: Sequence[int], special: bool = True) -> str:
        """If `special` is false, the special tokens are left out."""

    def save(self, folder: str) -> None:
        storage.write_bytes(storage.join(folder, self.file_name), self.content)


class SentencePiece(Tokenizer):
    file_name = "tokenizer.model"

    def __init__(self, content: bytes, settings: declared.Json | None = None) -> None:
        import sentencepiece

        super().__init__(content)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=content)
        self.vocab, self.separator = self._processor.vocab_size(), self._processor.eos_id()
        settings = settings or {}
        ids = {text: self._processor.piece_to_id(text) for text in declared.special_texts(settings)}
        self._special = {text: token for text, token in ids.items() if self.name(token) == text}
        roles = (declared.token_text(settings.get(role)) or "" for role in ("bos_token", "pad_token"))
        self.boundaries = [self.separator, self._processor.bos_id(), self._processor.pad_id()]
        self.boundaries += [self._special[text] for text in roles if text in self._special]
        mark = [self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in _SPACE_MARK.encode()]
        self.unknown = None if all(map(self._processor.is_byte, mark)) else self._processor.unk_id()
        # A model that puts a space before each text would put one after each mark too.
        can_escape = all(map(self._processor.is_byte, mark)) and self._processor.normalize("a") == "a"
        self._mark_as_bytes = mark if can_escape else []

    @functools.cached_property
    def proto(self) -> Any:
        from sentencepiece import sentencepiece_model_pb2

        return sentencepiece_model_pb2.ModelProto.FromString(self.content)  # type: ignore[attr-defined]

    @functools.cached_property
    def extras(self) -> list[str]:
        """The model's features beyond plain byte-pair encoding. The tokenizers that we train have none."""
        proto = self.proto
        trainer, normalizer, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
        present = {
            "a model_type other than bpe": trainer.model_type != trainer.BPE,
            "normalization": bool(normalizer.precompiled_charsmap) or normalizer.remove_extra_whitespaces,
            "add_dummy_prefix": normalizer.add_dummy_prefix,
            "no byte_fallback": not trainer.byte_fallback,
            "user-defined or unused pieces": any(p.type in (kinds.USER_DEFINED, kinds.UNUSED) for p in proto.pieces),
        }
        return [name for name in present if present[name]]

    @functools.cached_property
    def _pieces_stay_within_words(self) -> bool:
        crosses = re.compile(f"[^{_SPACE_MARK} ][{_SPACE_MARK} ]")
        return not self.extras and not any(crosses.search(piece.piece) for piece in self.proto.pieces)

    def _encode_whole(self, texts: Sequence[str]) -> list[list[int]]:
        # SentencePiece would read a literal mark as a space, so split there and encode the mark as bytes.
        split = [text.split(_SPACE_MARK) if self._mark_as_bytes else [text] for text in texts]
        parts = [part for text in split for part in text]
        encoded = iter(self._processor.encode(parts, out_type=int, num_threads=os.cpu_count()))
        documents = []
        for text in split:
            documents.append(next(encoded))
            for _ in text[1:]:
                documents[-1] += self._mark_as_bytes + next(encoded)
        return documents

    def _encode_by_word(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Most words of a long text are repeats, so each distinct one, with the spaces before it, is encoded once."""
        import pyarrow as pa

        raw = [text.encode() for text in texts]
        ends, content = np.cumsum([len(each) for each in raw]), b"".join(raw)
        is_space, cuts = np.frombuffer(content, np.uint8) == ord(" "), np.ones(len(content) + 1, bool)
        cuts[1:-1] = is_space[1:] & ~is_space[:-1]
        cuts[ends] = True
        starts = np.flatnonzero(cuts)
        words = pa.LargeStringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(content))
        words = words.dictionary_encode()
        encoded = pa.array(self._encode_whole(words.dictionary.to_pylist()), pa.large_list(pa.int32()))
        tokens = encoded.take(words.indices)
        return np.split(tokens.values.to_numpy().copy(), tokens.offsets.to_numpy()[starts.searchsorted(ends[:-1])])

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if sum(map(len, texts)) > _BY_WORD_FROM and self._pieces_stay_within_words:
            return self._encode_by_word(texts)
        return [np.array(tokens, np.int32) for tokens in self._encode_whole(texts)]

    def decode(self, tokens: Sequence[int], special: bool = True) -> str:
        left_out = () if special else self._special.values()
        known = [int(t) for t in tokens if t < self.vocab and t not in left_out]  # a fine-tune adds tokens with no text
        return self._processor.decode(known) if known else ""

    def name(self, token: int) -> str:
        return self._processor.id_to_piece(token)


class JsonTokenizer(Tokenizer):
    """`settings` are those of its tokenizer_config.json, whose `eos_token` is the separator."""

    file_name = "tokenizer.json"

    def __init__(self, content: bytes, special_as_text: bool = True, settings: declared.Json | None = None) -> None:
        import tokenizers

        super().__init__(content)
        self._tokenizer, self.settings = tokenizers.Tokenizer.from_buffer(content), settings or {}
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = self.special_as_text = special_as_text
        self.vocab = max(self._tokenizer.get_vocab().values()) + 1

    @property
    def separator(self) -> int:  # type: ignore[override]
        return -1 if (token := self.declared("eos_token")) is None else token

    @property
    def boundaries(self) -> list[int]:  # type: ignore[override]
        found = (self.declared(role) for role in ("eos_token", "bos_token", "pad_token"))
        return [*self.opening, *(token for token in found if token is not None)]

    @functools.cached_property
    def unknown(self) -> int | None:  # type: ignore[override]
        model = json.loads(self.content)["model"]
        return model.get("unk_id", self.token(model.get("unk_token") or ""))

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        encoded = [np.array(encoding.ids, np.int32) for encoding in encodings]
        separator = self.separator if self.special_as_text else -1
        for number, tokens in enumerate(encoded):
            # A unigram model finds the separator among its ordinary pieces, unless its text is encoded in two parts.
            if separator in tokens and len(name := self.name(separator) or "") > 1 and name in texts[number]:
                parts = re.split(f"(?<={re.escape(name[0])})(?={re.escape(name[1:])})", texts[number])
                encoded[number] = np.concatenate(self.encode(parts))
        return encoded

    def decode(self, tokens: Sequence[int], special: bool = True) -> str:
        return self._tokenizer.decode([int(token) for token in tokens], skip_special_tokens=not special)

    def token(self, name: str) -> int | None:
        return self._tokenizer.token_to_id(name)

    def name(self, token: int) -> str | None:
        return self._tokenizer.id_to_token(token)

    def declared(self, role: str) -> int | None:
        return self.token(declared.token_text(self.settings.get(role)) or "")

    @property
    def usual_ends(self) -> list[str]:
        """Its special tokens that have the usual name of an end-of-text token."""
        special = {token.content for token in self._tokenizer.get_added_tokens_decoder().values() if token.special}
        return [name for name in _END_TOKENS if name in special]

    @property
    def opening(self) -> list[int]:
        """The special tokens that the file asks for before every text, as Llama's does."""
        encoding = self._tokenizer.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    def save(self, folder: str) -> None:
        storage.write_json(storage.join(folder, declared.SETTINGS), self.settings)
        super().save(folder)


def find_tokenizer(path: str) -> str:
    """Returns the tokenizer's file, given it or its folder. Like `transformers`, it prefers tokenizer.json."""
    inside = (storage.join(path, kind.file_name) for kind in (JsonTokenizer, SentencePiece))
    found = next(filter(storage.exists, inside), None) if storage.is_folder(path) else path
    if found is None or not storage.exists(found):
        raise InputError(f"no tokenizer at {path}: name a SentencePiece model, a tokenizer.json, or a folder with one")
    return found


def read_tokenizer(path: str, settings: declared.Json, special_as_text: bool = True) -> SentencePiece | JsonTokenizer:
    content = storage.read_bytes(path)
    try:
        if path.lower().endswith(".json"):
            return JsonTokenizer(declared.apply_settings(content, settings), special_as_text, settings)
        return SentencePiece(content, settings)
    except Exception as error:  # `tokenizers` raises the base class
        raise Damaged(
            f"{path} is damaged, or neither a SentencePiece model nor a tokenizer.json ({error!s:.200}). "
            "Restore it from a copy; a study keeps one under tokens/."
        ) from error


def _end_token(tokenizer: JsonTokenizer, path: str) -> str:
    """If the settings name no end token, uses the model's, or else the only special token with a usual end name."""
    end = declared.optional_json(storage.parent(path), "config.json").get("eos_token_id")
    end = end[0] if isinstance(end, list) and end else end
    names = [tokenizer.name(end) or ""] if isinstance(end, int) and 0 <= end < tokenizer.vocab else tokenizer.usual_ends
    if len(names) != 1:
        found = f"it could be {' or '.join(names)}" if names else f"it has no special token such as {_END_TOKENS[0]}"
        raise InputError(
            f"{path} does not say which token ends a document: {found}. "
            f'Write {{"eos_token": "TOKEN"}} in a {declared.SETTINGS} beside it'
        )
    return names[0]


def load_tokenizer(path: str) -> Tokenizer:
    """Loads a tokenizer that the user supplied for a corpus."""
    path = find_tokenizer(path)
    settings = declared.read_settings(storage.parent(path))
    tokenizer, end = read_tokenizer(path, settings), declared.token_text(settings.get("eos_token"))
    if isinstance(tokenizer, JsonTokenizer) and not end:
        end = _end_token(tokenizer, path)
        tokenizer = read_tokenizer(path, settings | {"eos_token": end})
    if tokenizer.separator < 0 or end not in (None, tokenizer.name(tokenizer.separator)):
        named = f"{end!r}, which the {declared.SETTINGS} beside it names" if end else "to put between documents"
        raise InputError(f"{path} has no end-of-text token {named}")
    return tokenizer


def saved_tokenizer(folder: str, special_as_text: bool = True) -> Tokenizer:
    """Loads the tokenizer that `Tokenizer.save` wrote into a store, a run or a fine-tune."""
    tokenizer = read_tokenizer(find_tokenizer(folder), {}, special_as_text)
    if isinstance(tokenizer, JsonTokenizer):
        # Up to 0.3.0 no settings were saved, and the separator was the first of these names in the vocabulary.
        first = next((name for name in _END_TOKENS if tokenizer.token(name) is not None), None)
        is_saved = storage.exists(storage.join(folder, declared.SETTINGS))
        tokenizer.settings = declared.read_settings(folder) if is_saved else {"eos_token": first}
    return tokenizer


def train_tokenizer(texts: Sequence[str], vocab: int) -> SentencePiece:
    """Byte-pair encoding that normalizes nothing and falls back to bytes, so that decoding is lossless."""
    import sentencepiece

    if vocab < MIN_VOCAB:
        raise InputError(f"data.tokenizer.vocab must be at least {MIN_VOCAB}, to hold a token for each byte")
    text = "".join(texts)
    counts = np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32))
    # Chinese has more characters than fit in a small vocabulary, so the rarer ones fall back to bytes.
    common = np.argsort(-counts, kind="stable")[: (vocab - _RESERVED) * 3 // 4]
    alphabet = {chr(code) for code in common if counts[code] > len(text) / 1e6} - {_SPACE_MARK, "\0"}
    stretches = re.compile(f"[ {re.escape(''.join(sorted(alphabet)))}]{{1,2000}}")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(stretch for text in texts for stretch in stretches.findall(text)),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            max_sentence_length=8000,
            bos_id=-1,
            eos_id=1,
            num_threads=1,  # the count is written into the model, whose digest must not depend on the machine
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        most = re.search(r"<= (\d+)", str(error))
        cause = f"the corpus has enough text for {most[1]} at most" if most else error
        raise InputError(f"cannot train a tokenizer of {vocab} tokens (data.tokenizer.vocab): {cause}") from error
    return SentencePiece(model.getvalue())
