"""Random samples of documents, chosen by a hash of their text, so that order and duplicates do not matter."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Document(NamedTuple):
    key: int  # a hash of the text
    size: int  # UTF-8 bytes
    text: str

    @classmethod
    def of(cls, text: str) -> Document:
        raw = text.encode()
        return cls(int.from_bytes(hashlib.sha256(raw).digest()[:16]), len(raw), text)


def head(documents: Iterable[Document], size: float) -> Iterator[Document]:
    """The first documents, until they reach `size` bytes."""
    for document in documents:
        yield document
        size -= document.size
        if size <= 0:
            return


def size_of(documents: Iterable[Document]) -> int:
    return sum(document.size for document in documents)


def groups_of(documents: Iterable[Document], size: float) -> Iterator[list[Document]]:
    rest = iter(documents)
    return iter(lambda: list(head(rest, size)), [])


def survey(documents: Iterable[Document], sample_bytes: float) -> tuple[int, list[Document], dict[int, int]]:
    """Returns the total size, the distinct documents with the lowest keys, and the bytes of each one's duplicates."""
    total, sampled, copies = 0, 0, dict[int, int]()
    heap: list[tuple[int, Document]] = []
    for document in documents:
        total += document.size
        if document.key in copies:
            copies[document.key] += document.size
        else:
            copies[document.key] = 0
            heapq.heappush(heap, (-document.key, document))
            sampled += document.size
            while len(heap) > 2 and sampled - heap[0][1].size >= sample_bytes:
                dropped = heapq.heappop(heap)[1]
                del copies[dropped.key]
                sampled -= dropped.size
    return total, sorted(document for _, document in heap), copies


def fill(candidates: Sequence[Document], room: float) -> list[Document]:
    """The first documents that fit, or else the smallest one."""
    chosen = []
    for document in candidates:
        if document.size <= room:
            chosen.append(document)
            room -= document.size
    return chosen or sorted(candidates, key=lambda document: document.size)[:1]
