"""Work that was made from other inputs than today's. It stops the sweep, stays, or is set aside. It is not deleted."""

import functools
import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from scaling.errors import InputError
from scaling.io import storage
from scaling.io.outputs import new_set_aside
from scaling.io.settings import digest_of
from scaling.runs.comparability import some
from scaling.runs.pretrained import STALE_RECORD
from scaling.runs.provenance import Digests, Fingerprint
from scaling.runs.records import VERSION, Record
from scaling.study.folder import StudyFolder

log = logging.getLogger(__name__)

Stale = Literal["stop", "keep", "redo"]


def choice(redo: str, keep: str) -> str:
    return f"Run again with `--stale redo` to set them aside and {redo}, or with `--stale keep` to {keep}."


class Staleness:
    """Applies the user's choice. One to keep stale work holds until something that it was made from changes again."""

    def __init__(self, folder: StudyFolder, stale: Stale) -> None:
        self._folder, self._stale = folder, stale

    @functools.cached_property
    def _notes(self) -> dict[str, Record]:
        """Read only when needed: a dry run must not touch the output folder."""
        return self._folder.stale_notes()

    def _was_kept(self, name: str, before: Digests, now: Fingerprint) -> bool:
        note = self._notes.get(name, {})
        return note.get("kept", False) and note["made"] == digest_of(before) and not now.changes_since(note["now"])

    def objects_to(self, name: str, before: Digests, now: Fingerprint, cause: str | None) -> bool:
        """Notes how the work `name` stands, and says whether it is stale, for this `cause`, and not to be kept."""
        is_kept = bool(cause) and (
            self._stale == "keep" or (self._stale == "stop" and self._was_kept(name, before, now))
        )
        self._notes.pop(name, None)
        if cause or not before.items() >= now.digests.items():
            today = now.record() if is_kept else now.digests
            self._notes[name] = {"made": digest_of(before), "now": today, "cause": cause, "kept": is_kept}
        return bool(cause) and not is_kept

    def find(self, kind: str, work: Mapping[str, tuple[Digests, Fingerprint]]) -> list[str]:
        """`work` has, by id, what each was made from and what it would be made from now. Gives the ids to do again."""
        stale = {}
        for name, (before, now) in work.items():
            changes = now.changes_since(before)
            cause = f"these {kind} predate a change to {some(sorted(changes))}" if changes else None
            if self.objects_to(name, before, now, cause):
                stale[name] = changes
        if stale and self._stale == "stop":
            changed = some(sorted(set().union(*stale.values())))
            raise InputError(
                f"{len(stale)} of the {kind} in {self._folder.path} predate a change to {changed}. "
                f"Their ids are {some(list(stale))}. {choice('do them again', 'use them as they are')}"
            )
        return list(stale)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._notes.pop(name, None)

    def save(self, planned: Collection[str]) -> None:
        """Drops the notes on runs and scores that the study no longer has."""
        self.forget([name for name in self._notes if name.isalnum() and name not in planned])
        if self._notes != self._folder.stale_notes():
            storage.write_json(self._folder.file(STALE_RECORD), {"version": VERSION, "notes": self._notes})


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
