"""A file that is reached twice counts once: through a link, two sources, or a copy in any format."""

import collections
import hashlib
import logging
from collections.abc import Sequence

from scaling.data.overlap import without_spaces
from scaling.data.sources import Stream
from scaling.io.threads import map_ahead

log = logging.getLogger(__name__)

_OPENING = 2000  # bytes. Only files that open alike are read to their ends


def _digest(stream: Stream, most: int | None = None) -> bytes | None:
    """Of the text, however it is spaced and cut into documents. None if there is none."""
    digest, length = hashlib.sha256(), 0
    for text in map(without_spaces, stream.read()):
        digest.update(text[: most and most - length])
        if (length := length + len(text)) and most and length >= most:
            break
    return digest.digest() if length else None


def find_copies(streams: Sequence[Stream]) -> set[Stream]:
    """Those that hold the same text as an earlier one."""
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
        example = (
            f"{copy.name} is named twice" if copy.name == original.name else f"{copy.name} is {original.name} again"
        )
        log.info("Leaving out %d files whose text the corpus has already: %s", len(originals), example)
    return set(originals)
