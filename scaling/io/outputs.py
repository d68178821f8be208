"""Tables, figures and pages that we write among the user's own files, and the folder for work that is set aside.

A record of digests says which files are as we left them. Only those are ever replaced or removed.
"""

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Collection, Iterable, Mapping

from scaling.errors import Damaged, InputError
from scaling.io import storage
from scaling.io.settings import digest_of

log = logging.getLogger(__name__)

VERSION = 1
RECORD, SET_ASIDE = ".scaling-outputs.json", "set-aside"


def new_set_aside(folder: str, reason: str) -> str:
    """A new numbered folder, with a note of why its content lies there."""
    places = (storage.join(folder, SET_ASIDE, str(number)) for number in itertools.count(1))
    return next(place for place in places if storage.create(storage.join(place, "why.txt"), f"{reason}\n".encode()))


class Outputs:
    """`unrecorded` are files that may be ours though the record lacks them: releases up to 0.3.0 kept none."""

    def __init__(self, folder: str, unrecorded: Collection[str] = ()) -> None:
        if storage.exists(folder) and not storage.is_folder(folder):
            raise InputError(f"{folder} is a file; the output needs a folder")
        self.folder, self._unrecorded = folder, unrecorded

    def recorded(self) -> dict[str, list[str]]:
        """The digests that each file may have. Read anew each time, since two jobs may end at once."""
        with contextlib.suppress(Damaged):
            if storage.exists(self._path(RECORD)):
                return storage.read_versioned(self._path(RECORD), VERSION, ["files"])["files"]
        return {}

    def _path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def check(self, names: Iterable[str]) -> None:
        """Refuses if one of these names is taken by a file of the user's."""
        ours = {*self.recorded(), *self._unrecorded}
        for name in names:
            if storage.is_folder(path := self._path(name)) or (name not in ours and storage.exists(path)):
                raise InputError(
                    f"this would replace {path}, which scaling did not write; move it, or choose another folder"
                )

    def write(self, files: Mapping[str, bytes], remove: Iterable[str] = ()) -> None:
        """Of `remove`, only our own files go. Any of ours that has been edited is set aside first."""
        self.check(files)
        recorded = self.recorded()
        new = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        gone = [name for name in remove if name not in files and (name in recorded or name in self._unrecorded)]
        old = {name: storage.sha256(self._path(name)) for name in (*files, *gone) if storage.exists(self._path(name))}
        if edited := [name for name in old if old[name] not in (new.get(name), *recorded.get(name, ()))]:
            place = new_set_aside(self.folder, "These files were written anew, and may have held edits of yours.")
            for name in edited:
                storage.move(self._path(name), storage.join(place, name))
                del old[name]
            log.warning(
                "Kept in %s, since you may have edited it: %s%s", place, edited[0], " and others" * (len(edited) > 1)
            )
        # Both contents count as ours, so that a kill between these writes leaves no file disowned.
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


def _note_of(path: str) -> str:
    return storage.join(storage.cache_folder(), "written", digest_of([storage.absolute(path), storage.sha256(path)]))


def check_replaceable(path: str) -> None:
    if storage.exists(path) and (storage.is_folder(path) or not storage.exists(_note_of(path))):
        raise InputError(
            f"this would overwrite {path}, which is not as scaling wrote it; move it, or choose another name"
        )


def write_alone(path: str, content: bytes) -> None:
    """For one file in a folder that is not ours, so its digest is noted in the user's cache."""
    check_replaceable(path)
    storage.write_bytes(path, content)
    with contextlib.suppress(OSError, InputError):
        storage.write_bytes(_note_of(path), b"")
