"""Tokens that a user already has, as flat .bin or .npy files."""

import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from scaling import storage
from scaling.data.tokenizer import Tokenizer
from scaling.errors import InputError

TOKEN_FILE = re.compile(r"\.(bin|npy)$", re.IGNORECASE)
_LONGEST = 2**17  # a longer stretch without a separator is cut, so that validation can be held out
_LLMC_MARKS, _LLMC_HEADER = (20240520, 20240801), 1024


class Tokenized(str):
    """A document's text, for counting bytes and finding duplicates, with the tokens that are stored for it."""

    tokens: np.ndarray


def _skip_header(file: IO[bytes], path: str, dtype: str | None) -> np.dtype:
    if path.lower().endswith(".bin"):
        if dtype is None:
            raise InputError(f"{path} does not say how wide its tokens are: give the source a `dtype`, such as uint16")
        file.seek(_LLMC_HEADER if int.from_bytes(file.read(4), "little") in _LLMC_MARKS else 0)
        return np.dtype(dtype).newbyteorder("<")
    formats = np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, by_columns, found = read_header(file)
    if found.kind not in "iu" or (by_columns and len(shape) > 1):
        raise ValueError(f"it holds {found} in the shape {shape}")
    return found


def read_token_file(path: str, dtype: str | None, tokenizer: Tokenizer | None) -> Iterator[Tokenized]:
    if tokenizer is None:
        raise InputError(f"{path} holds tokens, so data.tokenizer.path must name the tokenizer that made them")
    with storage.open_file(path) as file:
        try:
            kind, rest = _skip_header(file, path, dtype), np.zeros(0, np.int64)
            while True:
                block = np.frombuffer(file.read(_LONGEST * kind.itemsize), kind)
                if len(block) and (
                    block.min() < 0 or block.max() >= tokenizer.vocab or (len(block) > 64 and not block[1::2].any())
                ):
                    raise ValueError(f"read as {kind.name}, they are not tokens of a vocabulary of {tokenizer.vocab}")
                tokens = np.concatenate([rest, block.astype(np.int64)])
                stretches = np.split(tokens, np.flatnonzero(tokens == tokenizer.separator))
                rest = stretches.pop() if len(block) and len(stretches[-1]) < _LONGEST else tokens[:0]
                for stretch in stretches:
                    own = stretch[stretch != tokenizer.separator].astype(np.int32)
                    document = Tokenized(tokenizer.decode(own.tolist()))
                    document.tokens = own
                    yield document
                if not len(block):
                    return
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{path} is not a flat array of tokens: {error}") from error
