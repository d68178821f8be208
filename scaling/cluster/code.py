"""A snapshot of this package as it stands, edits included, for jobs to run."""

import functools
import hashlib
import importlib.metadata
import io
import zipfile

from packaging.requirements import Requirement

from scaling.io import storage
from scaling.io.shipped import PACKAGE


@functools.cache
def _files() -> dict[str, bytes]:
    paths = [path for path in sorted(PACKAGE.rglob("*")) if path.suffix in (".py", ".j2", ".mplstyle")]
    return {path.relative_to(PACKAGE.parent).as_posix(): path.read_bytes() for path in paths}


def digest() -> str:
    return hashlib.sha256(repr(_files()).encode()).hexdigest()[:16]


def copy_to(folder: str) -> None:
    for name, content in _files().items():
        storage.create(storage.join(folder, name), content)


def archive() -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in _files().items():
            file.writestr(name, content)
    return buffer.getvalue()


def requirements(platform: str) -> list[str]:
    """The package's dependencies at the versions installed here, with JAX for that platform."""
    needed = [Requirement(line) for line in importlib.metadata.requires("scaling") or []]
    names = [need.name for need in needed if need.marker is None]
    extras = {"jax": {"tpu": "[tpu]", "gpu": "[cuda13]", "cpu": ""}[platform]}
    return [*(f"{name}{extras.get(name, '')}=={importlib.metadata.version(name)}" for name in names), "gcsfs"]
