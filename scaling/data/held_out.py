"""Which text is held out for validation, and how all validation text is kept out of training."""

import re
from collections.abc import Iterable, Iterator, Sequence

from scaling import storage
from scaling.data.overlap import PASSAGE_BYTES, Passages, without_spaces
from scaling.data.sampling import Document, groups_of, head
from scaling.data.store import TokenStore
from scaling.errors import InputError

MAX_VALIDATION_BYTES = 2e9  # looking for it takes nine times as much memory
_BARRIER = b"\xff"  # no UTF-8 text holds it, so no passage runs across it
_BOILERPLATE_TIMES, _BOILERPLATE_WITHIN = 10, 4e6  # a passage that so many bytes of the corpus hold so many times
_SHORTEST_PIECE, _LONGEST_PIECE = 4 * PASSAGE_BYTES, 16_000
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


def _pieces(document: Document, size: int, highest_key: int) -> Iterator[Document]:
    """Cut at line ends, or else at spaces. Each piece gets a random place among the sample's documents."""
    length = max(2, size * len(document.text) // document.size)
    most = f".{{{length // 2},{length}}}"
    for match in re.finditer(rf".{{1,{length}}}\Z|{most}\n|{most} |{most}", document.text, re.DOTALL):
        piece = Document.of(match[0])
        yield piece._replace(key=piece.key % (highest_key + 1))


def _choose(sample: Sequence[Document], room: float) -> tuple[list[Document], set[int]]:
    """Whole documents where they are short enough to make a fair sample, and pieces of the others."""
    size = int(min(_LONGEST_PIECE, max(_SHORTEST_PIECE, room / 16)))
    start = _BARRIER.join(without_spaces(d.text[: int(_BOILERPLATE_WITHIN)]) for d in head(sample, _BOILERPLATE_WITHIN))
    boilerplate, whole = Passages(start, _BOILERPLATE_TIMES), {document.key for document in sample}
    chosen: dict[int, list[Document]] = {}
    left = room
    # The second round fills what whole documents left open.
    for longest in (max(size, room / 4), size):
        if left <= room / 10:
            break
        rest = [document for document in sample if document.key not in chosen]
        candidates = sorted(c for d in rest for c in (_pieces(d, size, sample[-1].key) if d.size > longest else [d]))
        for group in groups_of((c for c in candidates if c.size <= left), _LONGEST_PIECE):
            for candidate, texts in zip(group, boilerplate.cut_from([c.text for c in group]), strict=True):
                # A piece leaves training only if it is long enough to be found there.
                texts = [text for text in texts if candidate.key in whole or len(without_spaces(text)) >= PASSAGE_BYTES]
                if texts and candidate.size <= left and candidate.key not in chosen:
                    chosen[candidate.key] = [_piece_of(candidate, text) for text in texts]
                    left -= sum(document.size for document in chosen[candidate.key])
    if room < 2 * _SHORTEST_PIECE and not chosen:
        shortest = min(sample, key=lambda document: document.size)
        return [shortest], {shortest.key}
    if room >= 2 * _SHORTEST_PIECE and left > room / 2:
        raise InputError(
            "the corpus repeats the same passages so often that too little can be held out for validation; "
            "remove the repeats, or name other text as data.validation"
        )
    return [document for documents in chosen.values() for document in documents], chosen.keys() & whole


def hold_out(samples: Iterable[tuple[Sequence[Document], float]]) -> tuple[list[Document], Exclusion]:
    """Takes so many bytes of each sample of documents.

    Boilerplate, such as a licence or a prompt's template, is left out of them, so that training keeps it.
    """
    chosen = [_choose(sample, room) for sample, room in samples]
    documents = sorted({document for documents, _ in chosen for document in documents})
    texts = _BARRIER.join(without_spaces(document.text) for document in documents)
    return documents, Exclusion(set().union(*(keys for _, keys in chosen)), texts)


def leaked_share(store: TokenStore, name: str) -> float:
    """The least share of a validation set's tokens that are trained on too. Stores up to 0.3.0 can have some."""

    def measure() -> float:
        validation = b"".join(map(store.content, store.validation[name]))
        passages, found = Passages(validation), set[bytes]()
        for content in map(store.content, [shard for pool in store.train for shard in pool][:_SEARCHED_SHARDS]):
            found |= {content[start:end] for start, end in passages.spans_in(content)}
        return sum(end - start for start, end in Passages(_BARRIER.join(found)).spans_in(validation)) / len(validation)

    return 0.0 if store.passage_bytes else storage.remembered(["leak", store.digest, name], measure)
