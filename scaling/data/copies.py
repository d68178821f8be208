"""Finds duplicate files in a corpus: links, files that two sources share, and copies in any format."""

import collections
import hashlib
import logging
from collections.abc import Sequence

from scaling.data.overlap import without_spaces
from scaling.data.sources import Stream
from scaling.io.threads import map_ahead

log = logging.getLogger(__name__)

_OPENING = 2000  # bytes. Only files that start with the same text are read in full


def _digest(stream: Stream, most: int | None = None) -> bytes | None:
    """Hashes up to `most` bytes of text, ignoring whitespace and document boundaries. None if there is no text."""
    digest, length = hashlib.sha256(), 0
    for text in map(without_spaces, stream.read()):
        digest.update(text[: most and most - length])
        if (length := length + len(text)) and most and length >= most:
            break
    return digest.digest() if length else None


def find_copies(streams: Sequence[Stream]) -> set[Stream]:
    """The streams that hold the same text as an earlier stream."""
    alike = collections.defaultdict(list)
    if len(streams) > 1:
        for stream, opening in zip(streams, map_ahead(lambda s: _digest(s, _OPENING), streams, 64, 8), strict=True):
            alike[opening].append(stream)
    originals: dict[Stream, Stream] = {}
    for group in (group for opening, group in alike.items() if opening and len(group) > 1):
        first: dict[bytes | None, Stream] = {}
        originals |= {s: original for s in group if (original := first.setdefault(_digest(s), s)) is not s}
    if originals:
        copy, original = next(iter(originals.items()))
        reason = "is listed twice" if copy.name == original.name else f"has the same text as {original.name}"
        log.info("Skipping %d duplicate files. For example, %s %s.", len(originals), copy.name, reason)
    return set(originals)
