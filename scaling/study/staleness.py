"""Work that was made from other inputs than today's. It stops the sweep, stays, or is set aside. It is not deleted."""

import functools
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

from scaling.errors import InputError
from scaling.io import storage
from scaling.io.outputs import new_set_aside
from scaling.study.folder import StudyFolder

log = logging.getLogger(__name__)

Stale = Literal["stop", "keep", "redo"]
Digests = Mapping[str, str]


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def choice(redo: str, keep: str) -> str:
    return f"Run again with `--stale redo` to set them aside and {redo}, or with `--stale keep` to {keep}."


def find_stale(folder: StudyFolder, kind: str, work: Mapping[str, tuple[Digests, Digests]], stale: Stale) -> list[str]:
    """`work` has, by id, what each was made from and what it would be made from now. Gives the ids to do again."""
    changes = {
        name: {key for key in before.keys() | now.keys() if before.get(key) != now.get(key)}
        for name, (before, now) in work.items()
        if before != now
    }
    if changes and stale == "stop":
        changed, options = some(sorted(set().union(*changes.values()))), choice("do them again", "use them as they are")
        raise InputError(f"{len(changes)} {kind} in {folder.path} predate a change to {changed}. {options}")
    return list(changes) if stale == "redo" else []


class SetAside:
    """What one command sets aside. Its folder is laid out as a study's, so that `scaling report` opens it."""

    def __init__(self, folder: StudyFolder) -> None:
        self._folder = folder

    @functools.cached_property
    def _place(self) -> StudyFolder:
        place = StudyFolder(new_set_aside(self._folder.path, "This was stale: its inputs or its code had changed."))
        place.write(self._folder.read())
        return place

    def _move(self, what: str, paths: Iterable[str]) -> None:
        for path in (paths := list(paths)):
            storage.move(path, self._place.file(path.removeprefix(f"{self._folder.path}/")))
        if paths:
            log.warning("Set aside %s in %s", what.format(len(paths)), self._place.path)

    def tokens(self, path: str) -> None:
        self._move("the old tokens", [path])

    def units(self, ids: Collection[str]) -> None:
        self._move("{} evaluations and fine-tunes", [self._folder.unit(name).path for name in ids])

    def runs(self, ids: Collection[str]) -> None:
        """Their scores go first, so that none is ever left beside a new run of the same id."""
        if not ids:
            return
        folder, ids = self._folder, set(ids)
        records = {name: folder.unit_record(name) for name in folder.started_units()}
        self.units([name for name, about in records.items() if about and ids & set(about["unit"]["candidates"])])
        evaluated = folder.evaluated().items()
        self._move(
            "{} scores", [path for path, found in evaluated if found["run"] and found["rows"][0]["model"] in ids]
        )
        self._move("{} runs", [folder.run(name).path for name in sorted(ids)])
