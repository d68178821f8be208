"""Checks datasets that are sharded into numbered files, such as train-00002-of-00008.parquet."""

import collections
import re
from collections.abc import Iterable

from scaling.errors import InputError

_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)[^/.]*(\.[^/]*)?")


def missing_parts(folder: str, names: Iterable[str]) -> list[str]:
    """Describes the missing shards of each dataset. A folder with two versions of one dataset is refused."""
    sets = collections.defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        sets[match[1], match[4]].append(match)
    missing = []
    for first, *others in sets.values():
        count, numbers = int(first[3]), {int(first[2]): first}
        for other in others:
            rival = first if other[3] != first[3] else numbers.setdefault(int(other[2]), other)
            if rival is not other:
                raise InputError(f"{folder} holds two versions of one dataset ({rival[0]} and {other[0]}); keep one")
        # Shards are numbered from 0 or from 1.
        if absent := count - max(sum(start <= number < start + count for number in numbers) for start in (0, 1)):
            missing.append(f"{absent} of the {count} parts that {first[0]} belongs to")
    return missing
