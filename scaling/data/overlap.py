"""Finds the passages that two texts share, regardless of their file, document and line boundaries.

A passage has at least `PASSAGE_BYTES`, not counting whitespace. One text is indexed by the sorted hashes of all its
sliding windows. The other is looked up in non-overlapping windows, and then at every byte offset around each hit.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

PASSAGE_BYTES = 100  # about 22 words of English
BARRIER = b"\xff"  # this byte never occurs in UTF-8, so no passage can span it
_WINDOW = 48  # bytes. Under half a passage, so that every passage contains one of the non-overlapping windows
_SPACES = b" \t\n\r\v\f"
_CHUNK = 2**16  # windows that are hashed at once


def without_spaces(text: str, but: bytes = b"") -> bytes:
    return text.encode().translate(None, _SPACES.replace(but, b"") if but else _SPACES)


def _hashes(content: bytes, starts: np.ndarray | slice) -> np.ndarray:
    words = np.ndarray((len(content) - 7,), "<u8", content, strides=(1,))  # the 64-bit word at each byte offset
    hashes = np.zeros_like(words[: len(content) - _WINDOW + 1][starts])
    for offset in range(0, _WINDOW, 8):
        hashes ^= words[offset : len(content) - _WINDOW + 1 + offset][starts]
        hashes *= 0x9E3779B97F4A7C15
        hashes ^= hashes >> 32
    return hashes


def _runs(numbers: np.ndarray, gap: int) -> Iterable[tuple[int, int]]:
    """The first and the last of each run of sorted numbers that lie at most `gap` apart."""
    breaks = np.flatnonzero(np.diff(numbers) > gap)
    firsts, lasts = np.r_[numbers[:1], numbers[breaks + 1]], np.r_[numbers[breaks], numbers[-1:]]
    return zip(firsts.tolist(), lasts.tolist(), strict=True)


class Passages:
    """An index of the passages that occur in `content` at least `times` times."""

    def __init__(self, content: bytes, times: int = 1) -> None:
        table = np.empty(max(0, len(content) - _WINDOW + 1), np.uint64)
        for start in range(0, len(table), _CHUNK):
            table[start : start + _CHUNK] = _hashes(content, slice(start, start + _CHUNK))
        table.sort()
        self._table: np.ndarray = table if times == 1 else table[times - 1 :][table[times - 1 :] == table[: 1 - times]]

    def _known(self, content: bytes, starts: np.ndarray) -> np.ndarray:
        """Returns the `starts` whose windows are in the index."""
        found: list[np.ndarray] = [starts[:0]]
        for first in range(0, len(starts) if len(self._table) else 0, _CHUNK):
            hashes = _hashes(content, part := starts[first : first + _CHUNK])
            order = hashes.argsort()  # sorted queries stay in the processor's cache
            places = np.empty_like(order)
            places[order] = self._table.searchsorted(hashes[order])
            is_known: np.ndarray = self._table.take(places, mode="clip") == hashes
            found.append(part[is_known])
        return np.concatenate(found)

    def spans_in(self, content: bytes) -> list[tuple[int, int]]:
        """The start and end of each stretch of `content` that consists of these passages."""
        count = len(content) - _WINDOW + 1
        hits = self._known(content, np.arange(0, count, _WINDOW))
        near = [np.arange(max(0, a - _WINDOW + 1), min(count, b + _WINDOW)) for a, b in _runs(hits, _WINDOW)]
        spans: list[tuple[int, int]] = []
        for first, last in _runs(self._known(content, np.concatenate([hits[:0], *near])), 1):
            if last + _WINDOW - first >= PASSAGE_BYTES:
                spans.append((spans.pop()[0] if spans and first <= spans[-1][1] else first, last + _WINDOW))
        return spans

    def masked_in(self, content: bytes) -> bytes:
        """Replaces the interior of each passage in `content` by a barrier. Windows that cross its edges stay intact."""
        interiors = (edge for a, b in self.spans_in(content) for edge in (a + _WINDOW - 1, b - _WINDOW + 1))
        edges = [0, *interiors, len(content)]
        return BARRIER.join(content[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))

    def cut_from(self, texts: Sequence[str]) -> list[list[str]]:
        """For each text, the pieces that lie outside these passages. A passage may span consecutive texts."""
        compact = [without_spaces(text) for text in texts]
        edges = [0, *itertools.accumulate(map(len, compact))]
        cuts: dict[int, list[int]] = {}
        for start, end in self.spans_in(b"".join(compact)):
            for number in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, end)):
                low, high = edges[number : number + 2]
                if low < high:
                    cuts.setdefault(number, []).extend([max(start, low) - low, min(end, high) - low - 1])
        return [_outside(text, cuts[number]) if number in cuts else [text] for number, text in enumerate(texts)]


def _outside(text: str, cuts: list[int]) -> list[str]:
    """`cuts` are the first and the last byte of each passage, counted without whitespace."""
    raw = text.encode()
    places = np.flatnonzero(~np.isin(np.frombuffer(raw, np.uint8), list(_SPACES)))[cuts].tolist()
    bounds = zip([-1, *places[1::2]], [*places[::2], len(raw)], strict=True)
    pieces = (raw[last + 1 : first].decode(errors="ignore") for last, first in bounds)  # a cut may split a character
    return [piece for piece in pieces if piece.strip()]
