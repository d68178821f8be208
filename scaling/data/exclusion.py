"""Decontamination: keeps validation text out of the training data, and boilerplate out of the validation data."""

from collections.abc import Iterable, Sequence

from scaling.data.overlap import BARRIER, PASSAGE_BYTES, Passages, without_spaces
from scaling.data.text_sample import Document, groups_of, head, size_of

BOILERPLATE_WITHIN = 4e6  # bytes
_BOILERPLATE_TIMES = 10
_MIN_PIECE_BYTES = 24  # Shorter text is only a number, a name or a stock phrase


def _piece_of(document: Document, text: str) -> Document:
    return document if text is document.text else Document.of(text)


class Boilerplate:
    """The passages that recur often in the first documents of a corpus, such as a licence or a prompt's template."""

    def __init__(self, documents: Iterable[Document] = ()) -> None:
        texts = (document.text[: int(BOILERPLATE_WITHIN)] for document in head(documents, BOILERPLATE_WITHIN))
        self.passages = Passages(BARRIER.join(map(without_spaces, texts)), _BOILERPLATE_TIMES)

    def cut_from_each(self, documents: Sequence[Document]) -> list[list[Document]]:
        def kept(document: Document, pieces: list[str]) -> list[Document]:
            long = (text for text in pieces if text is document.text or len(without_spaces(text)) >= _MIN_PIECE_BYTES)
            return [_piece_of(document, text) for text in long]

        return list(
            map(kept, documents, self.passages.cut_from([document.text for document in documents]), strict=True)
        )

    def cut_from(self, documents: Sequence[Document]) -> list[Document]:
        return [piece for pieces in self.cut_from_each(documents) for piece in pieces]


class Exclusion:
    """Removes these validation sets' text from training data. A set's boilerplate is not scored, so it may stay.

    `joint` is put between a set's documents. If it is empty, a passage may span two of them.
    """

    def __init__(self, sets: Sequence[tuple[Sequence[Document], Boilerplate]], joint: bytes) -> None:
        documents = [document for own, _ in sets for document in own]
        self.keys, self.size = {document.key for document in documents}, size_of(documents)
        texts = (common.passages.masked_in(joint.join(without_spaces(d.text) for d in own)) for own, common in sets)
        self._passages = Passages(BARRIER.join(texts))
        # A sentence shorter than a passage is found if it is a whole document in one text, and a line in the other.
        lines = (without_spaces(line) for document in documents for line in document.text.split("\n"))
        self._lines = {line for line in lines if len(line) < PASSAGE_BYTES}
        short = (without_spaces(document.text) for document in documents if document.size < 2 * PASSAGE_BYTES)
        self._sentences = {text for text in short if _MIN_PIECE_BYTES <= len(text) < PASSAGE_BYTES}

    def _without_sentences(self, text: str) -> list[str]:
        if len(text) < 2 * PASSAGE_BYTES and without_spaces(text) in self._lines:
            return []
        if not self._sentences or self._sentences.isdisjoint(lines := without_spaces(text, but=b"\n").split(b"\n")):
            return [text]
        kept = (line for line, own in zip(text.split("\n"), lines, strict=True) if own not in self._sentences)
        return ["\n".join(kept)]

    def apply(self, documents: Iterable[Document]) -> list[Document]:
        """Returns the text that is left to train on. The pieces around a removed passage become separate documents."""
        others = [document for document in documents if document.key not in self.keys]
        return [
            _piece_of(document, text)
            for document, pieces in zip(others, self._passages.cut_from([d.text for d in others]), strict=True)
            for piece in pieces
            for text in self._without_sentences(piece)
            if text.strip()
        ]

    def rest_of(self, sample: Sequence[Document]) -> list[Document]:
        return [document for group in groups_of(sample, 2**21) for document in self.apply(group)]
