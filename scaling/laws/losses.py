"""Which of a table's columns holds the validation loss, when an experiment tracker chose the headers."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.io.numbers import fold
from scaling.io.tables import Table

_MEASURES = {"loss": "loss", "nll": "loss", "perplexity": "perplexity", "ppl": "perplexity", "bpb": "bits_per_byte"}
_HELD_OUT = {"val", "valid", "validation", "eval", "test", "dev", "heldout"}
_OF_SOMETHING_ELSE = set("train std sd var stderr se step time delta initial init aux z".split())  # noqa: SIM905


def _words(header: str) -> list[str]:
    text = re.sub(r"cross.?entropy(.?loss)?", "loss", re.sub("bits.?per.?byte", "bpb", fold(header)))
    return re.findall("[a-z0-9]+|/", text)


def held_out_measure(header: str) -> str | None:
    """The quantity of a header such as `eval/loss/c4` or `c4_val_ppl`."""
    words = _words(header)
    if _HELD_OUT & set(words) and not _OF_SOMETHING_ELSE & set(words):
        return next((_MEASURES[word] for word in words if word in _MEASURES), None)
    return None


def _is_plain(header: str) -> bool:
    """Whether no word qualifies the measure, as `router` and `log` do in `eval/router_loss` and `val_log_ppl`."""
    words = ["/", *_words(header), "/"]
    place = next(number for number, word in enumerate(words) if word in _MEASURES)
    return words[place - 1] in {"/", *_HELD_OUT} and "log" not in words


def _agree(table: Table, loss: str, other: str) -> bool:
    first, second = (pd.to_numeric(table.cells[name], errors="coerce").astype(float) for name in (loss, other))
    second = np.log(second.where(second > 0)) if held_out_measure(other) == "perplexity" else second
    return first.notna().any() and np.allclose(first, second, rtol=0.01, equal_nan=True)


def name_the_loss(table: Table, known: Mapping[str, str]) -> dict[str, str]:
    """What to add to the user's mapping. `known` has the columns that go by a usual name, by their quantity."""
    rivals = [header for header in table.cells if held_out_measure(header) and header != known.get("loss")]
    if (loss := known.get("loss")) is not None:
        # A plain `loss` is the training loss in many logs. In our own tables it repeats that of one named set.
        is_named = held_out_measure(loss) or any(_agree(table, loss, h) for h in table.cells if h != loss)
        rivals = [header for header in rivals if _is_plain(header) and held_out_measure(header) != "bits_per_byte"]
        rivals = [] if is_named or not rivals else [*rivals, loss]
    elif known:
        return {}
    if len(rivals) == 1 and _is_plain(rivals[0]):
        return {held_out_measure(rivals[0]) or "": rivals[0]}
    if rivals:
        raise InputError(
            f"{table.name}: {' or '.join(map(repr, rivals[:6]))} could be the loss; choose as in "
            f"--column '{held_out_measure(rivals[0])}={rivals[0]}'"
        )
    return {}
