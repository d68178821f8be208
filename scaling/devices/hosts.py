"""The processes of a job, and the few things that they must agree on. One process is the simplest case."""

import ctypes
import functools
import importlib.util
import json
import os
import platform
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from scaling.devices import signals
from scaling.errors import InputError, Superseded

_RELAYED = {error.__name__: error for error in (InputError, Superseded, OSError)}


@functools.cache
def _keep_freed_memory() -> None:
    """On a CPU each step allocates all its working memory. glibc would return it, and fault every page in again."""
    has_accelerator = any(importlib.util.find_spec(name) for name in ("libtpu", "jax_plugins"))
    if platform.libc_ver()[0] == "glibc" and not has_accelerator:
        arena_max, mmap_max, trim_threshold = -8, -4, -1  # only the first arena can hold a large block
        for option, value in ((arena_max, 1), (mmap_max, 0), (trim_threshold, -1)):
            ctypes.CDLL(None).mallopt(option, value)


def connect() -> None:
    """Joins the job's other processes, if the environment names any. It must precede JAX's first use of a device.

    SCALING_COORDINATOR is `host:port`, with SCALING_PROCESSES and SCALING_PROCESS_ID; or `auto`, where JAX finds the
    hosts itself (TPU pods, GKE, Slurm).
    """
    _keep_freed_memory()
    coordinator = os.environ.get("SCALING_COORDINATOR")
    if not coordinator or jax.distributed.is_initialized():
        return
    # How long the others wait for a host that has died, or has failed alone, before they end too.
    patience = int(os.environ.get("SCALING_HEARTBEAT_SECONDS", 60))
    options: dict[str, Any] = {"heartbeat_timeout_seconds": patience, "shutdown_timeout_seconds": patience}
    if coordinator != "auto":
        try:
            count, rank = int(os.environ["SCALING_PROCESSES"]), int(os.environ["SCALING_PROCESS_ID"])
        except KeyError, ValueError:
            raise InputError("SCALING_COORDINATOR needs the numbers SCALING_PROCESSES and SCALING_PROCESS_ID") from None
        options |= {
            "coordinator_address": coordinator,
            "coordinator_bind_address": coordinator,
            "num_processes": count,
            "process_id": rank,
            "cluster_detection_method": "deactivate",
        }
    # The training loop handles SIGTERM itself.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(**options)


def is_leader() -> bool:
    return jax.process_index() == 0


def from_leader[T](function: Callable[[], T]) -> T:
    """Runs `function` in the first process alone. All get its result, which must be plain JSON, or its refusal."""
    if jax.process_count() == 1:
        return function()
    message = b""
    if is_leader():
        try:
            message = json.dumps([None, function()]).encode()
        except tuple(_RELAYED.values()) as error:
            kind = next(name for name, relayed in _RELAYED.items() if isinstance(error, relayed))
            message = json.dumps([kind, str(error)]).encode()
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
    # A few lengths, so a few compiled broadcasts.
    padded = np.frombuffer(message.ljust(max(1024, 1 << size.bit_length())), np.uint8)
    kind, value = json.loads(np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8).tobytes())
    if kind:
        raise _RELAYED[kind](value)
    return value


def on_all(condition: bool) -> bool:
    return bool(multihost_utils.process_allgather(np.int32(condition)).all()) if jax.process_count() > 1 else condition


def stop_if_asked() -> None:
    """Ends the work here, in all processes, if any has had a signal that it deferred."""
    if not on_all(not signals.stop_requested()):
        raise signals.interruption()
