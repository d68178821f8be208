"""Files on a local disk or in a bucket. No other module knows which of the two a path names."""

import contextlib
import glob
import hashlib
import json
import mmap
import os
import posixpath
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from scaling.errors import InputError

PathLike = str | os.PathLike[str]
_PARTIAL = ".partial-"
_guard = ContextVar[Callable[[], None]]("guard", default=lambda: None)


def _locate(path: PathLike) -> tuple[fsspec.AbstractFileSystem, str]:
    text = os.fspath(path)
    if is_local(text):
        # Not url_to_fs, which reads "::" in a file's name as a chain of file systems.
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(text))
    try:
        return fsspec.core.url_to_fs(text)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {text}: {error}") from error


def is_local(path: PathLike) -> bool:
    return "://" not in os.fspath(path)


def absolute(path: PathLike) -> str:
    return _locate(path)[1] if is_local(path) else os.fspath(path).rstrip("/")


def resolve(path: str, folder: str) -> str:
    """A relative path is taken from `folder`."""
    return absolute(join(folder, os.path.expanduser(path)) if is_local(path) else path)


def parent(path: str) -> str:
    return posixpath.dirname(path)


def join(folder: PathLike, *names: str) -> str:
    return posixpath.join(os.fspath(folder), *names)


def exists(path: PathLike) -> bool:
    system, name = _locate(path)
    system.invalidate_cache()
    return system.exists(name)


def is_folder(path: PathLike) -> bool:
    system, name = _locate(path)
    return system.isdir(name)


def names_in(folder: PathLike) -> list[str]:
    """The sorted names directly inside a folder; none if it is missing."""
    system, name = _locate(folder)
    system.invalidate_cache()
    try:
        found = [posixpath.basename(entry.rstrip("/")) for entry in system.ls(name, detail=False)]
    except FileNotFoundError:
        return []
    return sorted(entry for entry in found if not entry.startswith(_PARTIAL))


def files_under(path: PathLike) -> dict[str, int]:
    """The size of each file at any depth below a folder, by its sorted relative name."""
    system, name = _locate(path)
    system.invalidate_cache()
    sizes: dict[str, int] = {}
    for entry, info in system.find(name, detail=True).items():
        if info.get("islink") and system.isdir(entry):
            linked = files_under(entry)
            sizes |= {posixpath.join(posixpath.relpath(entry, name), inner): size for inner, size in linked.items()}
        else:
            sizes[posixpath.relpath(entry, name)] = system.size(entry) if info.get("islink") else info["size"]
    return dict(sorted(sizes.items()))


def size(path: PathLike) -> int:
    system, name = _locate(path)
    return system.size(name)


def stamp(path: PathLike) -> str:
    """Changes whenever the file's content may have, and costs no read."""
    system, name = _locate(path)
    if not is_local(path):
        return system.ukey(name)
    status = os.stat(name)
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def matching(pattern: PathLike) -> list[str]:
    """The files that match. A folder that exists is taken as it is spelt, brackets and all."""
    system, name = _locate(pattern)
    folder = parent(name)
    while glob.has_magic(folder) and not system.isdir(folder):
        folder = parent(folder)
    name = glob.escape(folder) + name.removeprefix(folder)
    found = sorted(path for path in system.glob(name) if system.isfile(path))
    return found if is_local(pattern) else [system.unstrip_protocol(path) for path in found]


def open_file(path: PathLike, compression: str | None = None) -> IO[bytes]:
    """Opens for reading. `compression="infer"` unpacks by the name's ending, in any letter case."""
    system, name = _locate(path)
    if compression == "infer":
        compression = fsspec.utils.infer_compression(name)
    try:
        return system.open(name, "rb", compression=compression)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"cannot read {os.fspath(path)}: {error.strerror or 'no such file'}") from error


def read_bytes(path: PathLike) -> bytes:
    if not is_local(path):  # one request, so that a file replaced meanwhile is not read half old and half new
        system, name = _locate(path)
        with contextlib.suppress(FileNotFoundError):
            return system.cat_file(name)
    with open_file(path) as file:
        return file.read()


def sha256(path: PathLike) -> str:
    with open_file(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def map_bytes(path: PathLike, sha256: str) -> memoryview:
    """Random access to a file that never changes. One in a bucket is copied into the local cache first."""
    name = absolute(path) if is_local(path) else os.path.join(cache_folder(), "staged", sha256)
    if not is_local(path) and not exists(name):
        content = read_bytes(path)
        if hashlib.sha256(content).hexdigest() != sha256:
            raise InputError(f"{os.fspath(path)} is damaged: it does not match its digest")
        write_bytes(name, content)
    with open_file(name) as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def read_ranges(paths: Sequence[str], starts: Sequence[int], length: int) -> list[bytes]:
    """Stretches of files in one place. A bucket is asked for all of them at once."""
    system, _ = _locate(paths[0])
    ends = [start + length for start in starts]
    parts = system.cat_ranges(list(paths), list(starts), ends, on_error="return")
    if failure := next((part for part in parts if isinstance(part, Exception)), None):
        raise OSError(f"could not read from {parent(paths[0])}: {failure}") from failure
    return parts


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_bytes(path))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{os.fspath(path)} is damaged: {error}") from error


def read_versioned(path: PathLike, version: int) -> dict[str, Any]:
    """Reads a JSON record of ours, and refuses one of another format."""
    record = read_json(path)
    found = record.get("version") if isinstance(record, dict) else None
    if found != version:
        cause = "was not written by scaling" if found is None else f"has format {found!r}, and needs a newer release"
        raise InputError(f"{os.fspath(path)} {cause}")
    return record


@contextlib.contextmanager
def _staged(name: str, data: bytes | bytearray) -> Iterator[str]:
    folder = os.path.dirname(name)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, _PARTIAL + uuid.uuid4().hex)
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield partial
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


@contextlib.contextmanager
def guarded(check: Callable[[], None]) -> Iterator[None]:
    """Within this, `write_bytes` calls `check`, which may raise, at the last moment before it replaces a file."""
    before = _guard.set(check)
    try:
        yield
    finally:
        _guard.reset(before)


def write_bytes(path: PathLike, data: bytes | bytearray) -> None:
    """Writes the file whole or not at all, making its folders."""
    system, name = _locate(path)
    if not is_local(path):
        _guard.get()()
        system.pipe_file(name, bytes(data))
        return
    with _staged(name, data) as partial:
        _guard.get()()
        os.replace(partial, name)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=1, allow_nan=False).encode() + b"\n"


def write_json(path: PathLike, value: Any) -> None:
    write_bytes(path, json_bytes(value))


def create(path: PathLike, data: bytes) -> bool:
    """Writes the file only if it is absent. Of several callers at once, exactly one gets True."""
    system, name = _locate(path)
    try:
        if is_local(path):
            with _staged(name, data) as partial:
                os.link(partial, name)
        else:
            system.pipe_file(name, data, mode="create")
    except FileExistsError:
        return False
    return True


def remove(path: PathLike) -> None:
    """Removes a file, or a folder with all that it holds, if it is there."""
    system, name = _locate(path)
    with contextlib.suppress(FileNotFoundError):
        system.rm(name, recursive=True)


def cache_folder() -> str:
    """A local folder of the user's own, for what can be made or fetched again."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "scaling")
