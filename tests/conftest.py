import collections
import gc
import json
import os
import subprocess
import tempfile
from pathlib import Path

import fsspec
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

# Before JAX or TFDS is imported: eight virtual devices, no other host, and no call to any cloud.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")
os.environ.pop("SCALING_COORDINATOR", None)
# Compiling takes most of the tests' time. Those in test_jobs.py keep the default level.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

# Each worker, with the processes that it starts, gets cores of its own. XLA's threads would spin on the others'.
if (_worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    _cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, _cores[int(_worker[2:]) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])] or _cores)
gc.set_threshold(100_000, 50, 100)  # tracing makes millions of objects that live long

# Of the user's caches, the tests share only the hub's models and matplotlib's list of fonts.
_users_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(_users_cache / "huggingface"))
os.environ.setdefault("MPLCONFIGDIR", str(_users_cache / "matplotlib"))
_cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ.update(XDG_CACHE_HOME=_cache.name, TFDS_DATA_DIR=f"{_cache.name}/tfds")
# One compilation cache for all the workers and the processes that they start.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_cache.name}/xla")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
    max_examples=50,
    database=None,
)
settings.load_profile("seeded")
# Hypothesis would also draw the constants of the modules imported so far, which depend on the tests that ran before.
pytest.MonkeyPatch().setattr(providers, "_get_local_constants", lambda: providers._local_constants)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    # The files with few tests are those that start processes and take minutes. Left to the end, they would idle a core.
    counts = collections.Counter(item.path for item in items)
    items.sort(key=lambda item: (counts[item.path], item.path))
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip("it is slow: run pytest with --slow"))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    """So that no test finds the evaluations or the staged files of another."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def no_real_bucket(monkeypatch):
    def locate(url, url_to_fs=fsspec.core.url_to_fs):
        assert not url.startswith("gs://") or "STORAGE_EMULATOR_HOST" in os.environ, f"a test tried to open {url}"
        return url_to_fs(url)

    monkeypatch.setattr(fsspec.core, "url_to_fs", locate)


@pytest.fixture(scope="module", autouse=True)
def no_plugin_outlives_its_module():
    """A launch would send it to its jobs."""
    from tests.support import own_plugins

    with own_plugins():
        yield


@pytest.fixture(scope="module")
def one_device():
    """For a whole module, which the other seven would only slow down. The meshes have tests of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax.device_count", lambda: 1)
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real corpora, task sets and published tables."""
    folder = os.environ.get("SCALING_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SCALING_TEST_DATA does not name the folder of real data")
    return Path(folder)


@pytest.fixture
def ask_peer(tmp_path_factory):
    """`ask_peer(script, question)` runs a script offline in the peer's environment, with JSON in and JSON out."""
    if not (python := os.environ.get("SCALING_PEER_PYTHON")):
        pytest.skip("SCALING_PEER_PYTHON does not name a Python that has tests/peer-requirements.txt installed")

    def ask(script, question):
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path_factory.mktemp("peer"))}
        done = subprocess.run(
            [python, script], input=json.dumps(question), capture_output=True, text=True, env=os.environ | offline
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    return ask
