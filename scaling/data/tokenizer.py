"""Tokenizers: SentencePiece models, ours or given, and `tokenizer.json` files."""

import abc
import functools
import hashlib
import io
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from scaling import storage
from scaling.errors import InputError

_SPACE_MARK = "\u2581"  # SentencePiece's own sign for a space
_RESERVED = 256 + 2  # a piece for each byte, the unknown piece and the separator
MIN_VOCAB = _RESERVED + 8
_BY_WORD_FROM = 2**18  # characters
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer(abc.ABC):
    file_name: str
    vocab: int
    separator: int  # stands before each document; no text encodes to it
    special_as_text = True  # a literal "<|endoftext|>" is text, as it must be in a corpus

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.digest = hashlib.sha256(content).hexdigest()

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Uses every core, and adds no special token."""

    @abc.abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    def save(self, folder: str) -> None:
        storage.write_bytes(storage.join(folder, self.file_name), self.content)


class SentencePiece(Tokenizer):
    file_name = "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        import sentencepiece

        super().__init__(content)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=content)
        self.vocab, self.separator = self._processor.vocab_size(), self._processor.eos_id()
        mark = [self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in _SPACE_MARK.encode()]
        # A model that puts a space before each text would put one after each mark too.
        can_escape = all(map(self._processor.is_byte, mark)) and self._processor.normalize("a") == "a"
        self._spelt_mark = mark if can_escape else []

    @functools.cached_property
    def proto(self) -> Any:
        from sentencepiece import sentencepiece_model_pb2

        return sentencepiece_model_pb2.ModelProto.FromString(self.content)  # type: ignore[attr-defined]

    @functools.cached_property
    def extras(self) -> list[str]:
        """What the model does beyond plain byte-pair encoding. Ours do nothing."""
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
    def _words_stand_alone(self) -> bool:
        crosses = re.compile(f"[^{_SPACE_MARK} ][{_SPACE_MARK} ]")
        return not self.extras and not any(crosses.search(piece.piece) for piece in self.proto.pieces)

    def _encode_whole(self, texts: Sequence[str]) -> list[list[int]]:
        # SentencePiece would read a literal mark as a space, so the mark is spelt in bytes between the parts.
        split = [text.split(_SPACE_MARK) if self._spelt_mark else [text] for text in texts]
        parts = [part for text in split for part in text]
        encoded = iter(self._processor.encode(parts, out_type=int, num_threads=os.cpu_count()))
        documents = []
        for text in split:
            documents.append(next(encoded))
            for _ in text[1:]:
                documents[-1] += self._spelt_mark + next(encoded)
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
        if sum(map(len, texts)) > _BY_WORD_FROM and self._words_stand_alone:
            return self._encode_by_word(texts)
        return [np.array(tokens, np.int32) for tokens in self._encode_whole(texts)]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._processor.decode([int(token) for token in tokens]) if len(tokens) else ""


class JsonTokenizer(Tokenizer):
    file_name = "tokenizer.json"

    def __init__(self, content: bytes, special_as_text: bool = True) -> None:
        import tokenizers

        super().__init__(content)
        self._tokenizer = tokenizers.Tokenizer.from_buffer(content)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = self.special_as_text = special_as_text
        ids = self._tokenizer.get_vocab()
        self.vocab = max(ids.values()) + 1
        self.separator = next((ids[name] for name in _END_TOKENS if name in ids), -1)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([int(token) for token in tokens], skip_special_tokens=False)

    def token(self, name: str) -> int | None:
        return self._tokenizer.token_to_id(name)

    def name(self, token: int) -> str | None:
        return self._tokenizer.id_to_token(token)

    @property
    def opening(self) -> list[int]:
        """The special tokens that the file asks for before every text, as Llama's does."""
        encoding = self._tokenizer.encode("a")
        return encoding.ids[: encoding.special_tokens_mask.index(0)]


def find_tokenizer(path: str) -> str:
    """The tokenizer's file, given that or its folder."""
    inside = (storage.join(path, kind.file_name) for kind in (SentencePiece, JsonTokenizer))
    found = next(filter(storage.exists, inside), None) if storage.is_folder(path) else path
    if found is None or not storage.exists(found):
        raise InputError(f"no tokenizer at {path}: name a SentencePiece model, a tokenizer.json, or a folder with one")
    return found


def load_tokenizer(path: str) -> Tokenizer:
    path = find_tokenizer(path)
    content = storage.read_bytes(path)
    try:
        tokenizer = JsonTokenizer(content) if path.lower().endswith(".json") else SentencePiece(content)
    except Exception as error:  # `tokenizers` raises the base class
        raise InputError(f"{path} is neither a SentencePiece model nor a tokenizer.json: {error}") from error
    if tokenizer.separator < 0:
        raise InputError(f"{path} has no end-of-text token to put between documents, such as {_END_TOKENS[0]}")
    return tokenizer


def train_tokenizer(texts: Sequence[str], vocab: int) -> SentencePiece:
    """Byte-pair encoding that normalizes nothing and falls back to bytes, so that decoding gives the text back."""
    import sentencepiece

    if vocab < MIN_VOCAB:
        raise InputError(f"data.tokenizer.vocab must be at least {MIN_VOCAB}, to hold a token for each byte")
    text = "".join(texts)
    counts = np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32))
    # Chinese has more characters than a small vocabulary has room. The rarer ones are left to the bytes.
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
        cause = f"the corpus has text for {most[1]} at most" if most else error
        raise InputError(f"cannot train a tokenizer of {vocab} tokens (data.tokenizer.vocab): {cause}") from error
    return SentencePiece(model.getvalue())
