"""What differs between CPUs, GPUs and TPUs: precision, peak speed, and where compiled programs are kept."""

import contextlib
import functools
import math
import os
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from scaling.devices import chips
from scaling.io import storage

# On a CPU, LLVM's further passes take a third to a half of the compiling, and the products are a library's anyway.
# A level in XLA_FLAGS is left to apply.
_LEVEL = "xla_backend_optimization_level"
QUICK_COMPILING = {} if _LEVEL in os.environ.get("XLA_FLAGS", "") else {_LEVEL: 1}


@dataclass(frozen=True)
class Backend:
    platform: str
    precision: Literal["float32", "bfloat16"]  # of the operands of matrix products; parameters stay float32

    @property
    def dtype(self) -> jnp.dtype:
        """Of activations. A CPU has no bfloat16 arithmetic outside its matrix products."""
        return jnp.dtype("float32" if self.platform == "cpu" else self.precision)

    @property
    def compiler_options(self) -> dict[str, Any] | None:
        # On an H100, cuBLAS alone is a little faster than a choice among Triton's products, and compiles sooner.
        if self.platform == "gpu":
            return {"xla_gpu_enable_triton_gemm": False}
        return QUICK_COMPILING if self.platform == "cpu" else None

    def products(self) -> contextlib.AbstractContextManager[None]:
        """Sets how float32 arrays are multiplied. Left alone, GPUs and TPUs silently round them."""
        if self.precision == "float32":
            return jax.default_matmul_precision("highest")
        return jax.default_matmul_precision("BF16_BF16_F32" if self.platform == "cpu" else "default")

    def jit(self, function: Callable[..., Any], mesh: Mesh | AbstractMesh, **options: Any) -> Any:
        """Compiles for this mesh and precision."""

        @functools.wraps(function)
        def on_mesh(*arguments: Any, **static: Any) -> Any:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), self.products():
                return function(*arguments, **static)

        return jax.jit(on_mesh, compiler_options=self.compiler_options, **options)


PLAIN = Backend("cpu", "float32")  # on any device: no fused kernel, and no rounding


def _has_fast_bfloat16(device: jax.Device) -> bool:
    if device.platform == "cpu":
        features = Path("/proc/cpuinfo")
        return features.exists() and "avx512_bf16" in features.read_text()
    return device.platform == "tpu" or float(getattr(device, "compute_capability", 0)) >= 8


def choose_backend(precision: Literal["auto", "float32", "bfloat16"]) -> Backend:
    device = jax.local_devices()[0]
    if precision == "auto":
        precision = "bfloat16" if _has_fast_bfloat16(device) else "float32"
    return Backend(device.platform, precision)


@functools.cache
def peak_flops(backend: Backend) -> float:
    """FLOP/s of all devices: the maker's bfloat16 figure or, where there is none, a large product timed here."""
    if published := chips.published_peak(jax.local_devices()[0].device_kind):
        return published * jax.device_count()
    size = 1024 if backend.platform == "cpu" else 8192
    matrix = jax.device_put(np.random.default_rng(0).random((size, size), np.float32).astype(backend.dtype))
    square = jax.jit(lambda x: x @ x)
    seconds = []
    with backend.products():
        for _ in range(6):
            start = time.perf_counter()
            square(matrix).block_until_ready()
            seconds.append(time.perf_counter() - start)
    # Virtual CPU devices share their host's cores.
    return 2 * size**3 / min(seconds) * (jax.process_count() if backend.platform == "cpu" else jax.device_count())


def device_memory() -> float:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (device.memory_stats() or {}).get("bytes_limit", math.inf)


def describe_devices() -> str:
    device = jax.local_devices()[0]
    kind = f"CPU ({platform.machine()}, {os.cpu_count()} cores)" if device.platform == "cpu" else device.device_kind
    return f"{jax.device_count()} × {kind}"


def use_compilation_cache() -> None:
    """Compiled programs are code, so they live in the user's own cache and never in a study's folder."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", os.path.join(storage.cache_folder(), "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
