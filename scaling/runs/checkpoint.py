"""A run's checkpoints. Orbax writes the arrays; a record beside each says that it is whole, and holds its checksums.

Each worker saves under names of its own, so two that overlap never write one file. Reading changes nothing.
"""

import contextlib
import functools
import glob
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from scaling.devices import hosts
from scaling.devices.backend import QUICK_COMPILING
from scaling.errors import InputError, NewerFormat
from scaling.io import storage
from scaling.runs import legacy
from scaling.runs.records import RunFolder

log = logging.getLogger(__name__)
# Orbax logs the traceback of a failed save in each of its threads, before it raises the error that we report.
for _name in ("absl", "asyncio"):
    logging.getLogger(_name).addFilter(lambda r: not (r.exc_info and "orbax" in f"{r.pathname} {r.msg}"))

VERSION = 1
_NAME = re.compile(r"(\d+)-(\d+)")  # step, claim


def _flatten(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


@functools.partial(jax.jit, compiler_options=QUICK_COMPILING)
def _checksums(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Sums of each entry's bits, which are the same on any mesh."""

    def bits(x: jax.Array) -> jax.Array:
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(x)
        return x if x.dtype == bool else jax.lax.bitcast_convert_type(x, f"uint{8 * min(4, x.dtype.itemsize)}")

    return {name: bits(x).sum(dtype=jnp.uint32) for name, x in arrays.items()}


def saved(run: RunFolder) -> list[tuple[int, str]]:
    """The step and name of each whole checkpoint, oldest first."""
    names = [name.removesuffix(".json") for name in storage.names_in(run.file("checkpoints")) if name.endswith(".json")]
    return sorted((int(found[1]), name) for name in names if (found := _NAME.fullmatch(name)))


def restore(run: RunFolder, name: str, like: Any) -> Any:
    """Reads the arrays that `like` has, with its shardings. It may be a part of the state: `{"params": ...}`."""
    record = storage.read_versioned(run.file("checkpoints", f"{name}.json"), VERSION)
    names = {key: legacy.stored_array(key, record["checksums"]) for key in _flatten(like)}
    wanted = {names[key]: x for key, x in _flatten(like).items()}
    arguments = ocp.args.PyTreeRestore(
        wanted, restore_args=ocp.checkpoint_utils.construct_restore_args(wanted), partial_restore=True
    )
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
        arrays = reader.restore(storage.absolute(run.file("checkpoints", name)), arguments)
    for key, checksum in jax.device_get(_checksums(arrays)).items():
        if checksum != record["checksums"][key]:
            raise ValueError(f"{key} does not match its checksum")
    # A copy where the stored name is another, since it may serve twice, and a step donates each array.
    leaves = [arrays[key] if key == stored else arrays[stored].copy() for key, stored in names.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def restore_first(run: RunFolder, candidates: Iterable[tuple[int, str]], like: Any) -> tuple[int, Any]:
    """The first of these checkpoints that opens, and its step; (0, None) if none does."""
    for step, name in candidates:
        try:
            state = restore(run, name, like)
        except NewerFormat:
            raise
        except Exception as error:  # Orbax and TensorStore have no error class for damage
            state = None
            log.warning("Checkpoint %s of %s does not open, and is passed over: %.200s", name, run.path, error)
        if hosts.on_all(state is not None):
            return step, state
    return 0, None


def restore_newest(run: RunFolder, like: Any) -> tuple[int, Any]:
    """The newest checkpoint that opens, and its step; (0, None) if none was ever saved."""
    candidates = hosts.from_leader(lambda: saved(run))
    step, state = restore_first(run, reversed(candidates), like)
    if candidates and state is None:
        raise InputError(f"no checkpoint of {run.path} opens; remove its checkpoints folder to start the run again")
    return step, state


def prune(run: RunFolder, newest: int, keep_last: int, stays: Callable[[int], bool], claim: float = math.inf) -> None:
    """Removes what the retention rule does not keep, and what killed workers left unfinished.

    The worker with this `claim` may have been overtaken a moment ago, so it leaves a newer one's checkpoints alone.
    """
    # Anything past the newest step is a checkpoint that did not open.
    names = {step: name for step, name in saved(run) if step <= newest}
    keep = {name for step, name in names.items() if stays(step)}
    keep |= set(list(names.values())[-keep_last:])
    # Records go before their arrays, so that no reader finds half a checkpoint.
    for entry in sorted(storage.names_in(run.file("checkpoints")), key=lambda name: not name.endswith(".json")):
        if (found := _NAME.match(entry)) and int(found[2]) <= claim and entry.removesuffix(".json") not in keep:
            storage.remove(run.file("checkpoints", entry))


class Saver:
    """Saves in the background, one checkpoint at a time. A failed save raises from the next call."""

    def __init__(self, run: RunFolder, claim: int, keep_last: int, stays: Callable[[int], bool]) -> None:
        self._run, self._claim, self._keep_last, self._stays = run, claim, keep_last, stays
        # Orbax finds the parts of its packed format by a pattern, and loses them under a folder like `run [2]`.
        self._handler = ocp.PyTreeCheckpointHandler(use_ocdbt=not glob.has_magic(storage.absolute(run.path)))
        self._writer = ocp.AsyncCheckpointer(self._handler)
        self._background = ThreadPoolExecutor(1)
        self._pending: Future | None = None

    def save(self, step: int, state: Any) -> None:
        self.wait()
        arrays, path = _flatten(state), storage.absolute(self._run.file("checkpoints", f"{step:09}-{self._claim:04}"))
        checksums = {key: int(value) for key, value in jax.device_get(_checksums(arrays)).items()}
        with self._reporting():
            self._writer.save(path, ocp.args.PyTreeSave(arrays))
        self._pending = self._background.submit(self._commit, path, step, checksums)

    def _commit(self, path: str, step: int, checksums: dict[str, int]) -> None:
        self._writer.wait_until_finished()
        if hosts.is_leader() and self._run.claims() == self._claim:
            if set(self._handler.metadata(epath.Path(path)).tree) != set(checksums):  # this opens each array
                raise ValueError("it lacks some of its arrays")
            storage.write_json(f"{path}.json", {"version": VERSION, "step": step, "checksums": checksums})
            prune(self._run, step, self._keep_last, self._stays, self._claim)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run.check_claim(self._claim)  # a newer worker clears away this one's unfinished files
            cause = re.search(r"os_error_code='(\d+)'", str(error))  # TensorStore's message runs to many lines
            reason = os.strerror(int(cause[1])) if cause else error
            raise OSError(f"could not save a checkpoint of {self._run.path}: {reason}") from error

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            with self._reporting():
                pending.result()

    def close(self) -> None:
        self._background.shutdown()
        with self._reporting():
            self._writer.close()
