"""A fine-tune's folder. docs/finetuning.md describes its files."""

from dataclasses import dataclass

from scaling.errors import InputError
from scaling.io import storage
from scaling.runs.comparability import some
from scaling.runs.provenance import Fingerprint
from scaling.runs.records import Record, RunFolder

_PARTS = {
    "base": "base model",
    "task": "task file",
    "settings": "choice of settings",
    "training": "set of training examples",
    "items": "set of reported items",
}
_OF_ANY_WORKER = {"claims", "failure.json", "progress.json"}


@dataclass(frozen=True)
class FinetuneFolder(RunFolder):
    described_in: str = "finetune.json"

    def description(self) -> Record | None:
        return self.read(self.described_in, ("digests",), self.start_again)

    def begin(self, description: Record, code: Fingerprint) -> None:
        """Takes a new or empty folder, or one that was begun with the same inputs."""
        if storage.exists(self.path) and not storage.is_folder(self.path):
            raise InputError(f"{self.path} is a file; choose a new or empty folder")
        if (names := set(storage.names_in(self.path)) - _OF_ANY_WORKER) and self.described_in not in names:
            raise InputError(f"{self.path} holds something else; choose a new or empty folder")
        if not names:
            self.describe(description, self.described_in)
        old, new = self.description() or {}, description["digests"]
        changed = [words for part, words in _PARTS.items() if old["digests"].get(part) != new[part]]
        if not changed and (files := code.changes_since(old.get("code", {}))):
            changed = [f"version of {some(sorted(files))}"]
        if changed:
            raise InputError(
                f"{self.path} holds a fine-tune with another {' and another '.join(changed)}; "
                "choose a new folder, or remove this one to fine-tune again"
            )


@dataclass(frozen=True)
class Trial(RunFolder):
    """The training at one learning rate. Its claims and its progress are the whole fine-tune's."""

    whole: RunFolder
    steps_before: int
    steps_in_all: int

    def claims(self) -> int:
        return self.whole.claims()

    def report_progress(self, progress: Record) -> None:
        self.whole.report_progress(
            progress | {"step": self.steps_before + progress["step"], "steps": self.steps_in_all}
        )
