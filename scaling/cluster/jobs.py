"""The record of each launch, in the output folder: its jobs, their runs, and all that a worker needs to know."""

import secrets

from scaling.cluster.profile import Profile
from scaling.config import Execution
from scaling.errors import InputError
from scaling.io import storage
from scaling.io.settings import Settings, validate
from scaling.study.folder import StudyFolder

VERSION = 1


def _record_path(folder: StudyFolder, name: str) -> str:
    """By the launch's number alone, so that of two launches at once only one gets it."""
    return folder.file("jobs", f"{name.rpartition('-')[2]}.json")


class Launch(Settings):
    name: str
    profile: Profile
    execution: Execution
    code: str  # a digest of the package's source
    jobs: tuple[tuple[str, ...], ...]  # each job's runs, in order; a job that prepares data has none
    study: dict | None = None  # for those jobs: the study's settings, and the folder that its paths start from
    base: str | None = None

    def job_name(self, index: int | str) -> str:
        return f"{self.name}-{index}"

    def record(self, folder: StudyFolder) -> None:
        record = {"version": VERSION, **self.model_dump(mode="json")}
        if not storage.create(_record_path(folder, self.name), storage.json_bytes(record)):
            raise InputError(f"another launch into {folder.path} is under way; see `scaling status`")


def read_launch(folder: StudyFolder, name: str) -> Launch:
    path = _record_path(folder, name)
    record = storage.read_versioned(path, VERSION)
    del record["version"]
    return validate(Launch, record, path)


def launches(folder: StudyFolder) -> list[Launch]:
    """Oldest first."""
    names = [name.removesuffix(".json") for name in storage.names_in(folder.file("jobs")) if name.endswith(".json")]
    return [read_launch(folder, name) for name in sorted(names, key=int)]


def launch_name(number: int) -> str:
    """Holds no text of the user's, so it suits every engine. Kubernetes adds to it, and allows 63 characters."""
    return f"scaling-{secrets.token_hex(4)}-{number}"
