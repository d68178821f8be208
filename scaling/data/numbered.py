"""Datasets that are cut into numbered files, such as train-00002-of-00008.parquet."""

import collections
import re
from collections.abc import Iterable

from scaling.errors import InputError

_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)[^/]*")


def missing_parts(folder: str, names: Iterable[str]) -> list[str]:
    """What each set of files lacks, in words. A folder with two versions of one set is refused."""
    sets: dict[str, dict[int, dict[int, str]]] = collections.defaultdict(lambda: collections.defaultdict(dict))
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        sets[match[1]][int(match[3])][int(match[2])] = match[0]
    missing = []
    for versions in sets.values():
        examples = [min(parts.values()) for parts in versions.values()]
        if len(versions) > 1:
            raise InputError(
                f"{folder} holds two versions of one dataset, as in {' and '.join(examples[:2])}; keep one"
            )
        ((count, parts),) = versions.items()
        if len(parts) < count:
            missing.append(f"{count - len(parts)} of the {count} parts that {examples[0]} belongs to")
    return missing
