"""Reads a corpus that is already tokenized, from flat .bin or .npy files."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from scaling.data.tokenizer import Tokenizer
from scaling.errors import InputError
from scaling.io import storage

TOKEN_FILE = re.compile(r"\.(bin|npy)$", re.IGNORECASE)
_LONGEST = 2**17  # tokens. A longer document is split, so that part of it can be held out for validation
_LLMC_MARKS, _LLMC_HEADER = (20240520, 20240801), 1024


class Tokenized(str):
    """A document's text, for counting bytes and finding duplicates, with the tokens that are stored for it."""

    tokens: np.ndarray


def _read_header(file: IO[bytes], path: str, dtype: str | None) -> tuple[np.dtype, int | None]:
    """The type of the tokens, and their count where the file states it."""
    if path.lower().endswith(".bin"):
        if dtype is None:
            raise InputError(f"{path} does not record its integer type: give the source a `dtype`, such as uint16")
        mark, _, count = np.frombuffer(file.read(12).ljust(12), "<u4").tolist()
        file.seek(_LLMC_HEADER if mark in _LLMC_MARKS else 0)
        return np.dtype(dtype).newbyteorder("<"), count if mark in _LLMC_MARKS else None
    formats = np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, by_columns, found = read_header(file)
    if found.kind not in "iu" or (by_columns and len(shape) > 1):
        raise ValueError(f"it holds {found} in the shape {shape}")
    return found, math.prod(shape)


def read_token_file(path: str, dtype: str | None, tokenizer: Tokenizer | None) -> Iterator[Tokenized]:
    """Splits documents at the tokenizer's start, end and padding tokens. Special tokens do not count as text."""
    if tokenizer is None:
        raise InputError(f"{path} holds tokens, so data.tokenizer.path must name the tokenizer that made them")
    with storage.open_file(path) as file:
        try:
            (kind, count), rest = _read_header(file, path, dtype), np.zeros(0, np.int32)
            if count not in (None, held := (storage.size(path) - file.tell()) // kind.itemsize):
                raise ValueError(f"its header states {count:,} tokens, but it holds {held:,} of the type {kind.name}")
            while True:
                block = np.frombuffer(file.read(_LONGEST * kind.itemsize), kind)
                is_halved = len(block) > 64 and block.any() and not block[1::2].any()  # 32-bit ids read as 16-bit
                if len(block) and (block.min() < 0 or block.max() >= tokenizer.vocab or is_halved):
                    raise ValueError(f"read as {kind.name}, they are not tokens of a vocabulary of {tokenizer.vocab}")
                tokens = np.concatenate([rest, block.astype(np.int32)])
                edges = np.r_[-1, np.flatnonzero(np.isin(tokens, tokenizer.boundaries)), len(tokens)]
                stretches = [tokens[start + 1 : end] for start, end in itertools.pairwise(edges.tolist())]
                rest = stretches.pop() if len(block) and len(stretches[-1]) < _LONGEST else tokens[:0]
                for stretch in filter(len, stretches):
                    document = Tokenized(tokenizer.decode(stretch.tolist(), special=False))
                    document.tokens = stretch
                    yield document
                if not len(block):
                    return
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{path} is cut short, or not a flat array of tokens: {error}") from error
