"""File operations for a local disk or a cloud bucket. Callers that must treat the two differently ask `is_local`."""

import contextlib
import glob
import hashlib
import json
import lzma
import mmap
import os
import posixpath
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from compression.zstd import ZstdError
from contextvars import ContextVar
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from scaling.errors import Damaged, InputError, NewerFormat

PathLike = str | os.PathLike[str]
_PARTIAL = ".partial-"
_RESTORE = "Restore it from a copy."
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


def files_under(path: PathLike, _within: Sequence[str] = ()) -> dict[str, int]:
    """The size of each file at any depth below a folder, by its sorted relative name. A broken link has size 0."""
    system, name = _locate(path)
    system.invalidate_cache()
    within, sizes = [*_within, os.path.realpath(name)], {}
    for entry, info in system.find(name, detail=True).items():
        relative = posixpath.relpath(entry, name)
        if not info.get("islink"):
            sizes[relative] = info["size"]
        elif not os.path.isdir(entry):
            sizes[relative] = os.path.getsize(entry) if os.path.exists(entry) else 0
        elif not any(
            is_inside(walked, os.path.realpath(entry)) for walked in (*within, parent(entry))
        ):  # avoids a cycle
            sizes |= {join(relative, inner): size for inner, size in files_under(entry, within).items()}
    return dict(sorted(sizes.items()))


def is_inside(path: str, folder: str) -> bool:
    """Whether the path is the folder or is inside it, after resolving symbolic links."""
    path, folder = (os.path.realpath(name) if is_local(name) else name for name in (path, folder))
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def size(path: PathLike) -> int:
    system, name = _locate(path)
    if is_local(path) and not os.path.isfile(name):  # opening a pipe would block forever
        raise InputError(f"cannot read {os.fspath(path)}: it is a broken link, a pipe or a device, and not a file")
    return system.size(name)


def stamp(path: PathLike) -> str:
    """A value that changes whenever the file's content may have changed. It does not read the file."""
    system, name = _locate(path)
    if not is_local(path):
        return system.ukey(name)
    status = os.stat(name)
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def matching(pattern: PathLike) -> list[str]:
    """The files that match a glob. The name of an existing folder is taken literally, even if it has brackets."""
    system, name = _locate(pattern)
    folder = parent(name)
    while glob.has_magic(folder) and not system.isdir(folder):
        folder = parent(folder)
    name = glob.escape(folder) + name.removeprefix(folder)
    found = sorted(path for path in system.glob(name) if system.isfile(path))
    return found if is_local(pattern) else [system.unstrip_protocol(path) for path in found]


def open_file(path: PathLike, compression: str | None = None) -> IO[bytes]:
    system, name = _locate(path)
    try:
        return system.open(name, "rb", compression=compression)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"cannot read {os.fspath(path)}: {error.strerror or 'no such file'}") from error


@contextlib.contextmanager
def open_decompressed(path: str) -> Iterator[IO[bytes]]:
    """Opens a file of the user's, and decompresses it if its extension, in any letter case, calls for that."""
    try:
        with open_file(path, fsspec.utils.infer_compression(path)) as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error, ZstdError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path}: it is damaged or cut short ({error}). Replace or remove it") from error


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


def map_bytes(path: PathLike, digest: str) -> memoryview | None:
    """Memory-maps a file that never changes.

    A file in a bucket is copied to the local cache first, and the result is None if its SHA-256 is not `digest`.
    """
    name = absolute(path) if is_local(path) else os.path.join(cache_folder(), "staged", digest)
    if not is_local(path) and not (exists(name) and sha256(name) == digest):
        content = read_bytes(path)
        if hashlib.sha256(content).hexdigest() != digest:
            return None
        write_bytes(name, content)
    with open_file(name) as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def read_ranges(paths: Sequence[str], starts: Sequence[int], length: int) -> list[bytes]:
    """Reads byte ranges of files on one file system. A bucket gets all the requests concurrently."""
    system, _ = _locate(paths[0])
    ends = [start + length for start in starts]
    parts = system.cat_ranges(list(paths), list(starts), ends, on_error="return")
    if failure := next((part for part in parts if isinstance(part, Exception)), None):
        raise OSError(f"could not read from {parent(paths[0])}: {failure}") from failure
    return parts


def read_json(path: PathLike, remedy: str = _RESTORE) -> Any:
    try:
        return json.loads(read_bytes(path))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Damaged(f"{os.fspath(path)} is damaged ({error}). {remedy}") from error


def read_versioned(path: PathLike, version: int, keys: Sequence[str] = (), remedy: str = _RESTORE) -> dict[str, Any]:
    """Reads a JSON record of ours, and refuses it if it has another format version or lacks one of `keys`."""
    record = read_json(path, remedy)
    if not isinstance(record, dict) or "version" not in record:
        raise Damaged(f"{os.fspath(path)} was not written by scaling. {remedy}")
    if record["version"] != version:
        raise NewerFormat(f"{os.fspath(path)} has format {record['version']!r}, and needs a newer release")
    if missing := [key for key in keys if key not in record]:
        raise Damaged(f"{os.fspath(path)} is damaged (it lacks {missing[0]!r}). {remedy}")
    return record


@contextlib.contextmanager
def _temporary_file(name: str, data: bytes | bytearray) -> Iterator[str]:
    folder = os.path.dirname(name)
    partial = os.path.join(folder, _PARTIAL + uuid.uuid4().hex)
    try:
        if os.path.isfile(folder):
            raise InputError(f"{folder} is a file, where a folder is needed; move it, or choose another folder")
        os.makedirs(folder, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield partial
    except OSError as error:  # name the target, not the temporary file
        raise type(error)(error.errno, error.strerror, name) if error.errno else error from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


@contextlib.contextmanager
def guarded(check: Callable[[], None]) -> Iterator[None]:
    """In this context, `write_bytes` calls `check` just before it replaces a file, and stops if that raises."""
    before = _guard.set(check)
    try:
        yield
    finally:
        _guard.reset(before)


def write_bytes(path: PathLike, data: bytes | bytearray) -> None:
    """Writes the file atomically, and creates its folders if needed."""
    system, name = _locate(path)
    if not is_local(path):
        _guard.get()()
        system.pipe_file(name, bytes(data))
        return
    with _temporary_file(name, data) as partial:
        _guard.get()()
        os.replace(partial, name)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=1, allow_nan=False).encode() + b"\n"


def write_json(path: PathLike, value: Any) -> None:
    write_bytes(path, json_bytes(value))


def create(path: PathLike, data: bytes) -> bool:
    """Writes the file only if it is absent. If several callers race, exactly one gets True."""
    system, name = _locate(path)
    try:
        if is_local(path):
            with _temporary_file(name, data) as partial:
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


def move(source: str, target: str) -> None:
    """Moves a file or a folder to a new name. A bucket copies all of it before it removes anything."""
    (system, old), (_, new) = _locate(source), _locate(target)
    if is_local(source):
        os.makedirs(parent(new), exist_ok=True)
        shutil.move(old, new)
        return
    names = [f"/{name}" for name in files_under(source)] if is_folder(source) else [""]
    for name in names:
        system.cp_file(old + name, new + name)
    # Deepest first, so that after a crash the top-level records still describe what is left.
    for name in sorted(names, key=lambda name: -name.count("/")):
        system.rm_file(old + name)


def cache_folder() -> str:
    """The user's local cache, for files that can be recomputed or downloaded again."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "scaling")


def remembered[T](key: Any, compute: Callable[[], T]) -> T:
    """Memoizes a JSON value on disk. `compute` is called only if the cache holds nothing for `key`."""
    path = join(cache_folder(), "notes", hashlib.sha256(json.dumps(key).encode()).hexdigest())
    with contextlib.suppress(InputError, OSError):
        return read_json(path)
    value = compute()
    with contextlib.suppress(InputError, OSError):
        write_json(path, value)
    return value
