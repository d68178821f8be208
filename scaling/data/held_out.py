"""Chooses the validation text: either the study's named sets, or a held-out share of the corpus."""

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

from scaling.data.exclusion import BOILERPLATE_WITHIN, Boilerplate, Exclusion
from scaling.data.overlap import BARRIER, PASSAGE_BYTES, Passages, without_spaces
from scaling.data.store import TokenStore
from scaling.data.text_sample import Document, groups_of, head, size_of
from scaling.errors import InputError
from scaling.io import storage

log = logging.getLogger(__name__)

NOTABLE_LEAK = 0.01  # of the validation text. Nearly every corpus shares a little boilerplate with it
HELD_OUT_SHARE = 0.05
MAX_VALIDATION_BYTES = 1e9  # per named set. Decontamination takes about twelve times as much memory
_TEMPLATE_SHARE = 0.05
_SHORTEST_PIECE, _LONGEST_PIECE = 4 * PASSAGE_BYTES, 16_000
_ATTEMPTS = 5
_SEARCHED_SHARDS = 32  # how many training shards of an old store are searched for validation text


def read_named_set(name: str, documents: Iterable[Document]) -> tuple[list[Document], Boilerplate]:
    """Returns the set's documents and any template that they share, which stays in training and is not scored."""
    if size_of(whole := list(head(documents, MAX_VALIDATION_BYTES + 1))) > MAX_VALIDATION_BYTES:
        raise InputError(f"data.validation.{name} holds over {MAX_VALIDATION_BYTES / 1e9:g} GB of text; use a subset")
    start = list(head(dict.fromkeys(whole), BOILERPLATE_WITHIN))
    share = 1 - size_of((template := Boilerplate(start)).cut_from(start)) / size_of(start)
    if not _TEMPLATE_SHARE <= share <= 1 - _TEMPLATE_SHARE:  # if nearly all text repeats, it is not a template
        return whole, Boilerplate()
    log.warning("%.0f%% of the validation set %s is a repeated template, which is not scored.", 100 * share, name)
    return whole, template


def _pieces(document: Document, size: int, highest_key: int) -> Iterator[Document]:
    """Splits at line ends, or else at spaces. Each piece gets a random key within the range of the sample's keys."""
    length = max(2, size * len(document.text) // document.size)
    most = f".{{{length // 2},{length}}}"
    for match in re.finditer(rf".{{1,{length}}}\Z|{most}\n|{most} |{most}", document.text, re.DOTALL):
        piece = Document.of(match[0])
        yield piece._replace(key=piece.key % (highest_key + 1))


def _choose(sample: Sequence[Document], room: float, boilerplate: Boilerplate) -> list[Document]:
    """Chooses up to `room` bytes: whole documents if they are short enough to be representative, or else pieces."""
    size, whole = int(min(_LONGEST_PIECE, max(_SHORTEST_PIECE, room / 16))), {document.key for document in sample}
    chosen, left = set[Document](), room
    for longest in (max(size, room / 4), size):  # the second round fills the remaining room with pieces
        if left <= room / 10:
            break
        rest = [document for document in sample if document not in chosen]
        candidates = sorted(c for d in rest for c in (_pieces(d, size, sample[-1].key) if d.size > longest else [d]))
        for group in groups_of((c for c in candidates if c.size <= left), _LONGEST_PIECE):
            for candidate, scored in zip(group, boilerplate.cut_from_each(group), strict=True):
                # A piece can be removed from training only if it is long enough to be detected there.
                is_found = candidate.key in whole or len(without_spaces(candidate.text)) >= PASSAGE_BYTES
                if scored and is_found and candidate.size <= left and candidate not in chosen:
                    chosen.add(candidate)
                    left -= candidate.size
    return sorted(chosen)


def _take(sample: Sequence[Document], room: float) -> tuple[list[Document], Boilerplate]:
    """Boilerplate is not scored, so that training can keep it, unless the corpus holds little else."""
    if size_of(chosen := _choose(sample, room, boilerplate := Boilerplate(sample))) >= room / 2:
        return chosen, boilerplate
    return _choose(sample, room, none := Boilerplate()) or _choose(sample, 2 * _SHORTEST_PIECE, none), none


def hold_out(
    samples: Sequence[Sequence[Document]], shares: Sequence[float], total: float, most: float
) -> tuple[list[Document], Exclusion]:
    """Holds out `HELD_OUT_SHARE` of `total` bytes, up to `most`, with the same mixture of sources as in training."""
    room = min(most, HELD_OUT_SHARE * total)
    for _ in range(_ATTEMPTS):
        sets = [_take(sample, room * share) for sample, share in zip(samples, shares, strict=True)]
        exclusion = Exclusion(sets, BARRIER)
        # If the corpus repeats passages across documents, each held-out byte removes several bytes from training.
        others = sum(map(size_of, samples)) - exclusion.size
        repeats = 1 - sum(size_of(exclusion.rest_of(sample)) for sample in samples) / max(1, others)
        if (share := room / total + repeats) <= 1.5 * HELD_OUT_SHARE:
            break
        room *= HELD_OUT_SHARE / share
    if share > 0.5 or not exclusion.size:
        raise InputError(
            "the corpus is too short, or repeats the same passages so often, that no text is left to train on once "
            "some is held out; add other text, or name it as data.validation"
        )
    return sorted({text for chosen, boilerplate in sets for text in boilerplate.cut_from(chosen)}), exclusion


def leaked_share(store: TokenStore, name: str) -> float:
    """A lower bound on the share of a validation set that is also in training. Stores up to 0.3.0 may leak."""

    def measure() -> float:
        validation = b"".join(map(store.content, store.validation[name]))
        passages, found = Passages(validation), set[bytes]()
        for content in map(store.content, [shard for pool in store.train for shard in pool][:_SEARCHED_SHARDS]):
            found |= {content[start:end] for start, end in passages.spans_in(content)}
        return sum(end - start for start, end in Passages(BARRIER.join(found)).spans_in(validation)) / len(validation)

    return 0.0 if store.passage_bytes else storage.remembered(["leak", store.digest, name], measure)


def describe_leak(store: TokenStore) -> str | None:
    """Describes the leaks in a store that was built without decontamination, or returns None if they are small."""
    shares = {name: leaked_share(store, name) for name in store.validation}
    leaks = [f"{share:.0%} of the validation set {name!r}" for name, share in shares.items() if share >= NOTABLE_LEAK]
    return f"{' and '.join(leaks)} is in the training text too, so the losses on it are too low" if leaks else None


def describe_leaks(stores: Iterable[TokenStore]) -> Iterator[str]:
    for store in stores:
        with contextlib.suppress(InputError):  # a fit needs no shards, which may have been removed to save room
            if leak := describe_leak(store):
                yield f"In these tokens from an earlier release, {leak}. `--stale redo` trains again without that text."
