"""Unfolds a study's `variants`, `axes` and `tune` into plain studies, each with the labels of its runs."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from scaling.errors import InputError
from scaling.io.numbers import parse_number
from scaling.io.settings import validate, with_value
from scaling.runs.planned import Labels
from scaling.study.definition import Study

MAX_RUNS = 10_000
_FIXED = ("title", "execution", "variants", "axes", "tune", "compare", "confirm", "law")
# One law spans these, so their values are no rivals.
_WITHIN_A_VARIANT = ("data.unique_tokens", "sizes", "tokens", "budgets")


class Variant(NamedTuple):
    study: Study
    labels: Labels


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A nested mapping changes the keys that it names, and keeps the rest of its section."""
    for key, value in settings.items():
        key = prefix + key.lower()
        if isinstance(value, Mapping) and "name" not in value:  # a mapping with a name chooses another part
            yield from _dotted(value, f"{key}.")
        elif key.partition(".")[0] in _FIXED:
            raise InputError(f"{key} is the same for the whole study, and cannot vary")
        else:
            yield "model.preset" if key == "model" else key, value


def _label(value: Any) -> str | float:
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False).replace('"', "")
    with contextlib.suppress(ValueError):
        number = parse_number(str(value))
        return int(number) if float(number).is_integer() else number
    return "default" if value is None else str(value)


def unfold(study: Study) -> list[Variant]:
    """In the file's order, so the first is the baseline."""
    axes = dict(_dotted(study.axes)) | {f"train.{key}": values for key, values in study.tune.items()}
    for key, values in axes.items():
        if not isinstance(values, list | tuple) or not values or len(set(map(_label, values))) < len(values):
            raise InputError(f"the axis {key} needs a list of different values")
    named = {name: dict(_dotted(changes or {})) for name, changes in study.variants.items()} or {"": {}}
    if twice := axes.keys() & {key for changes in named.values() for key in changes}:
        raise InputError(f"{min(twice)} is both an axis and a setting of a variant")
    document = study.model_dump(mode="json", exclude_unset=True, exclude={"variants", "axes", "tune"})
    if "train.seed" in axes:
        if study.seeds:
            raise InputError("give either `seeds` or the axis train.seed")
        document["seeds"] = axes.pop("train.seed")
    picked = study.budgets and (not study.sizes or study.picks_sizes)
    sizes = study.sizes_per_budget if picked else len(study.sizes) or 1
    each = len(study.budgets or study.tokens) * sizes * max(1, len(document.get("seeds", ())))
    if (count := each * len(named) * math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"the study has {count:,} runs, past the limit of {MAX_RUNS:,}")

    variants = []
    for (name, changes), *values in itertools.product(named.items(), *axes.values()):
        point, changed = dict(zip(axes, values, strict=True)), document
        for key, value in (changes | point).items():
            changed = with_value(changed, key, value)
        labels: Labels = {key: _label(value) for key, value in point.items() if key not in _WITHIN_A_VARIANT}
        title = ", ".join(filter(None, [name, *(f"{key}={value}" for key, value in labels.items())]))
        if title and not study.tune:
            labels = {"variant": title} | labels
        variants.append(Variant(validate(Study, changed, title or study.title), labels))
    return variants
