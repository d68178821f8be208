"""A task that the smallest models can do: which of two pieces of held-out text really follows a passage."""

import itertools
import json
import random
from collections.abc import Iterator

import numpy as np

from scaling.data.store import TokenStore
from scaling.errors import InputError

_MOST_ITEMS, _MOST_TOKENS, _FEWEST_TOKENS = 10_000, 64, 8
_VALIDATION_SHARE = 0.2


def item_tokens(context: int, shots: int) -> int:
    """The length at which an item and its shots, each followed by a newline, fit the context with a spare token."""
    tokens = min(_MOST_TOKENS, context // (shots + 1) - 2)
    if tokens < _FEWEST_TOKENS:
        raise InputError(
            f"a context of {context} tokens has no room for {shots} shots of the task `continuation`; "
            f"it needs {(shots + 1) * (_FEWEST_TOKENS + 2)}"
        )
    return tokens


def _pieces(store: TokenStore, held_out: str, tokens: int) -> Iterator[tuple[str, str]]:
    """Non-overlapping (passage, continuation) pairs. The continuation is the last third of each pair's tokens."""
    split = tokens - tokens // 3
    for shard in store.validation[held_out]:
        text = store.read([(shard, 0)], min(shard.tokens, 2 * _MOST_ITEMS * tokens))[0]
        for piece in text[: len(text) // tokens * tokens].reshape(-1, tokens):
            if store.separator not in piece:
                passage, ending = (store.tokenizer.decode(part.tolist()) for part in np.split(piece, [split]))
                if passage.strip() and ending.strip() and "\ufffd" not in passage + ending:  # part of a character
                    yield passage, ending


def continuation_files(store: TokenStore, held_out: str, tokens: int) -> dict[str, bytes]:
    """The content of each split's file, by its name."""
    pieces = list(itertools.islice(_pieces(store, held_out, tokens - 1), _MOST_ITEMS))
    if len(pieces) < 50:
        raise InputError(f"the held-out text gives only {len(pieces)} items of the task `continuation`, which needs 50")
    rng, edge, files = random.Random(0), round(len(pieces) * _VALIDATION_SHARE), {}
    for split, part in (("validation", pieces[:edge]), ("train", pieces[edge:])):
        rng.shuffle(part)
        rows = []
        # Each ending is correct once and wrong once, so its unconditional probability does not help.
        for (passage, right), (_, wrong) in itertools.pairwise([*part, part[0]]):
            if right.strip() != wrong.strip():
                label = rng.randrange(2)
                first, second = (wrong, right) if label else (right, wrong)
                rows.append(json.dumps({"passage": passage, "first": first, "second": second, "label": label}) + "\n")
        files[f"{split}.jsonl"] = "".join(rows).encode()
    return files
