"""A snapshot of this package and of the plug-ins as they stand, edits included, for jobs to run."""

import functools
import hashlib
import importlib.metadata
import io
import zipfile

from packaging.requirements import Requirement

from scaling import plugins
from scaling.errors import InputError
from scaling.io import storage
from scaling.io.shipped import PACKAGE


@functools.cache
def _package() -> dict[str, bytes]:
    paths = [path for path in sorted(PACKAGE.rglob("*")) if path.suffix in (".py", ".j2", ".mplstyle")]
    return {path.relative_to(PACKAGE.parent).as_posix(): path.read_bytes() for path in paths}


class Snapshot:
    """Holds every plug-in that is loaded and has a file."""

    def __init__(self) -> None:
        parts, self._files = [part for part in plugins.loaded() if part.path], dict(_package())
        self.plugins = sorted({f"plugins/{part.path.name}" for part in parts if part.path})  # for a job's --plugin
        for name, content in sorted(source for part in parts for source in part.sources.items()):
            if self._files.setdefault(f"plugins/{name}", content) != content:
                raise InputError(f"two plug-ins have different files named {name}; rename one")

    def digest(self) -> str:
        return hashlib.sha256(repr(self._files).encode()).hexdigest()[:16]

    def copy_to(self, folder: str) -> None:
        for name, content in self._files.items():
            storage.create(storage.join(folder, name), content)

    def archive(self) -> bytes:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
            for name, content in self._files.items():
                file.writestr(name, content)
        return buffer.getvalue()


def requirements(platform: str) -> list[str]:
    """The package's dependencies at the versions installed here, with JAX for that platform."""
    needed = [Requirement(line) for line in importlib.metadata.requires("scaling") or []]
    names = [need.name for need in needed if need.marker is None]
    extras = {"jax": {"tpu": "[tpu]", "gpu": "[cuda13]", "cpu": ""}[platform]}
    return [*(f"{name}{extras.get(name, '')}=={importlib.metadata.version(name)}" for name in names), "gcsfs"]
