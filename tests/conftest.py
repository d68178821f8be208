import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Before JAX or TFDS is imported: eight virtual devices, and no call to any cloud.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")
# One compilation cache for all the tests and the processes that they start, and not the user's own.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ.update(JAX_COMPILATION_CACHE_DIR=_cache.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.05")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real corpora, task sets and published tables."""
    folder = os.environ.get("SCALING_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SCALING_TEST_DATA does not name the folder of real data")
    return Path(folder)
