"""Which text is held out for validation, and how all validation text is kept out of training."""

import re
from collections.abc import Iterable, Iterator, Sequence

from scaling import storage
from scaling.data.overlap import PASSAGE_BYTES, Passages, without_spaces
from scaling.data.sampling import Document, groups_of, head
from scaling.data.store import TokenStore
from scaling.errors import InputError

HELD_OUT_SHARE = 0.05
MAX_VALIDATION_BYTES = 2e9  # looking for it takes nine times as much memory
_BARRIER = b"\xff"  # no UTF-8 text holds it, so no passage runs across it
_BOILERPLATE_TIMES, _BOILERPLATE_WITHIN = 10, 4e6  # a passage that so many bytes of the corpus hold so many times
_SHORTEST_PIECE, _LONGEST_PIECE = 4 * PASSAGE_BYTES, 16_000
_SCRAP = 24  # bytes. Less than this beside boilerplate is a number or a name, and no text to score
_ATTEMPTS = 5
_SEARCHED_SHARDS = 32  # of a store whose leak is measured


def _piece_of(document: Document, text: str) -> Document:
    return document if text is document.text else Document.of(text)


class Exclusion:
    """Keeps the documents with these `keys`, and every long passage of these `texts`, out of training."""

    def __init__(self, keys: set[int], texts: bytes) -> None:
        self.keys, self._passages = keys, Passages(texts)

    @classmethod
    def of_named_sets(cls, documents: Iterable[Document]) -> "Exclusion":
        keys, texts = set(), bytearray()
        for document in documents:
            keys.add(document.key)
            texts += without_spaces(document.text)  # with no barrier: the corpus may hold these lines as one text
            if len(texts) > MAX_VALIDATION_BYTES:
                raise InputError(f"data.validation holds over {MAX_VALIDATION_BYTES / 1e9:g} GB of text; name a part")
        return cls(keys, bytes(texts))

    def apply(self, documents: Iterable[Document]) -> list[Document]:
        """What is left to train on. The pieces around a passage become documents of their own."""
        others = [document for document in documents if document.key not in self.keys]
        return [
            _piece_of(document, piece)
            for document, pieces in zip(others, self._passages.cut_from([d.text for d in others]), strict=True)
            for piece in pieces
        ]

    def rest_of(self, sample: Sequence[Document]) -> list[Document]:
        return [document for group in groups_of(sample, 2**21) for document in self.apply(group)]


def _pieces(document: Document, size: int, highest_key: int) -> Iterator[Document]:
    """Cut at line ends, or else at spaces. Each piece gets a random place among the sample's documents."""
    length = max(2, size * len(document.text) // document.size)
    most = f".{{{length // 2},{length}}}"
    for match in re.finditer(rf".{{1,{length}}}\Z|{most}\n|{most} |{most}", document.text, re.DOTALL):
        piece = Document.of(match[0])
        yield piece._replace(key=piece.key % (highest_key + 1))


def _boilerplate(sample: Sequence[Document]) -> Passages:
    """Such as a licence or a prompt's template."""
    texts = (document.text[: int(_BOILERPLATE_WITHIN)] for document in head(sample, _BOILERPLATE_WITHIN))
    return Passages(_BARRIER.join(map(without_spaces, texts)), _BOILERPLATE_TIMES)


def _choose(sample: Sequence[Document], room: float, without: Passages) -> dict[Document, list[Document]]:
    """Whole documents where they are short enough to make a fair sample, and pieces of the others.

    Each comes with its text `without` those passages.
    """
    size, whole = int(min(_LONGEST_PIECE, max(_SHORTEST_PIECE, room / 16))), {document.key for document in sample}
    chosen: dict[Document, list[Document]] = {}
    left = room
    for longest in (max(size, room / 4), size):  # the second round fills what whole documents left open
        if left <= room / 10:
            break
        rest = [document for document in sample if document not in chosen]
        candidates = sorted(c for d in rest for c in (_pieces(d, size, sample[-1].key) if d.size > longest else [d]))
        for group in groups_of((c for c in candidates if c.size <= left), _LONGEST_PIECE):
            for candidate, texts in zip(group, without.cut_from([c.text for c in group]), strict=True):
                # A piece leaves training only if it is long enough to be found there.
                least = PASSAGE_BYTES if candidate.key not in whole else 0 if texts == [candidate.text] else _SCRAP
                texts = [text for text in texts if len(without_spaces(text)) >= least]
                if texts and candidate.size <= left and candidate not in chosen:
                    chosen[candidate] = [_piece_of(candidate, text) for text in texts]
                    left -= candidate.size
    return chosen


def _take(sample: Sequence[Document], room: float) -> dict[Document, list[Document]]:
    """Boilerplate is left out, so that training keeps it, unless the corpus holds little else."""
    if _size(chosen := _choose(sample, room, _boilerplate(sample))) < room / 2:
        chosen = _choose(sample, room, Passages(b"")) or _choose(sample, 2 * _SHORTEST_PIECE, Passages(b""))
    return chosen


def _size(documents: Iterable[Document]) -> int:
    return sum(document.size for document in documents)


def hold_out(
    samples: Sequence[Sequence[Document]], shares: Sequence[float], total: float, most: float
) -> tuple[list[Document], Exclusion]:
    """`HELD_OUT_SHARE` of `total` bytes, up to `most`. Each sample gives its share, so they have training's mixture."""
    room = min(most, HELD_OUT_SHARE * total)
    for _ in range(_ATTEMPTS):
        takes = (_take(sample, room * share) for sample, share in zip(samples, shares, strict=True))
        chosen = {source: documents for take in takes for source, documents in take.items()}
        documents = sorted({document for documents in chosen.values() for document in documents})
        texts = _BARRIER.join(without_spaces(document.text) for document in documents)
        exclusion = Exclusion({source.key for source in chosen}, texts)
        # Where the corpus repeats its text in other cuts, each held-out byte takes several out of training.
        others = sum(map(_size, samples)) - _size(chosen)
        repeats = 1 - sum(_size(exclusion.rest_of(sample)) for sample in samples) / max(1, others)
        if (share := room / total + repeats) <= 1.5 * HELD_OUT_SHARE:
            break
        room *= HELD_OUT_SHARE / share
    if share > 0.5 or not documents:
        raise InputError(
            "the corpus is too short, or repeats the same passages so often, that no text is left to train on once "
            "some is held out; add other text, or name it as data.validation"
        )
    return documents, exclusion


def leaked_share(store: TokenStore, name: str) -> float:
    """The least share of a validation set's tokens that are trained on too. Stores up to 0.3.0 can have some."""

    def measure() -> float:
        validation = b"".join(map(store.content, store.validation[name]))
        passages, found = Passages(validation), set[bytes]()
        for content in map(store.content, [shard for pool in store.train for shard in pool][:_SEARCHED_SHARDS]):
            found |= {content[start:end] for start, end in passages.spans_in(content)}
        return sum(end - start for start, end in Passages(_BARRIER.join(found)).spans_in(validation)) / len(validation)

    return 0.0 if store.passage_bytes else storage.remembered(["leak", store.digest, name], measure)
