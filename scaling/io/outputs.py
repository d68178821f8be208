"""Writes tables, figures and reports into folders that may also hold the user's own files.

We record the hash of each file that we write, and replace or remove a file only if it still has that hash.
"""

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Collection, Iterable, Mapping

from scaling.errors import Damaged, InputError
from scaling.io import storage

log = logging.getLogger(__name__)

VERSION = 1
RECORD, SET_ASIDE = ".scaling-outputs.json", "set-aside"


def new_set_aside(folder: str, reason: str) -> str:
    """Creates the next numbered folder under set-aside/, with the reason in its why.txt."""
    places = (storage.join(folder, SET_ASIDE, str(number)) for number in itertools.count(1))
    return next(place for place in places if storage.create(storage.join(place, "why.txt"), f"{reason}\n".encode()))


class Outputs:
    """`unrecorded` names files that may be ours without being in the record: releases up to 0.3.0 kept none."""

    def __init__(self, folder: str, unrecorded: Collection[str] = ()) -> None:
        if storage.exists(folder) and not storage.is_folder(folder):
            raise InputError(f"{folder} is a file; the output needs a folder")
        self.folder, self._unrecorded = folder, unrecorded

    def recorded(self) -> dict[str, list[str]]:
        """The hashes that each file may have. They are read again each time, because two jobs may finish at once."""
        with contextlib.suppress(Damaged):
            if storage.exists(self._path(RECORD)):
                return storage.read_versioned(self._path(RECORD), VERSION, ["files"])["files"]
        return {}

    def _path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def check(self, names: Iterable[str]) -> None:
        """Raises an error if one of the user's files has one of these names."""
        ours = {*self.recorded(), *self._unrecorded}
        for name in names:
            if storage.is_folder(path := self._path(name)) or (name not in ours and storage.exists(path)):
                raise InputError(
                    f"this would replace {path}, which scaling did not write; move it, or choose another folder"
                )

    def write(self, files: Mapping[str, bytes], remove: Iterable[str] = ()) -> None:
        """Writes `files`, and deletes those in `remove` that are ours. Edited files of ours are set aside first."""
        self.check(files)
        recorded = self.recorded()
        new = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        gone = [name for name in remove if name not in files and (name in recorded or name in self._unrecorded)]
        old = {name: storage.sha256(self._path(name)) for name in (*files, *gone) if storage.exists(self._path(name))}
        if edited := [name for name in old if old[name] not in (new.get(name), *recorded.get(name, ()))]:
            place = new_set_aside(self.folder, "These files were replaced by new versions, and may hold your edits.")
            for name in edited:
                storage.move(self._path(name), storage.join(place, name))
                del old[name]
            others = " and other files" if len(edited) > 1 else ""
            log.warning("Moved %s%s to %s, to keep any edits of yours.", edited[0], others, place)
        # Record both the old and the new hash first, so that after a crash either version is recognized as ours.
        self._record(recorded | {name: [digest, old.get(name, digest)] for name, digest in new.items()})
        for name in files:
            if new[name] != old.get(name):
                storage.write_bytes(self._path(name), files[name])
        for name in gone:
            storage.remove(self._path(name))
            recorded.pop(name, None)
        self._record(recorded | {name: [digest] for name, digest in new.items()})

    def _record(self, digests: Mapping[str, list[str]]) -> None:
        storage.write_json(self._path(RECORD), {"version": VERSION, "files": digests})


def _cache_key(path: str) -> list[str]:
    return ["written", storage.absolute(path), storage.sha256(path)]


def check_replaceable(path: str) -> None:
    def refuse() -> None:
        raise InputError(
            f"this would overwrite {path}, which scaling did not write, or which has been edited since; "
            "move it, or choose another name"
        )

    if storage.is_folder(path):
        refuse()
    if storage.exists(path):
        storage.remembered(_cache_key(path), refuse)


def write_alone(path: str, content: bytes) -> None:
    """Writes one file into a folder of the user's. Its hash is recorded in the cache, not beside it."""
    check_replaceable(path)
    storage.write_bytes(path, content)
    storage.remembered(_cache_key(path), lambda: True)
