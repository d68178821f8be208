"""What made a result: the code that can change a loss, and the versions around it."""

import functools
import hashlib
import importlib.metadata
import json
import platform
import subprocess

from scaling.io.shipped import PACKAGE

_DECIDES_A_LOSS = ("model/*.py", "train/*.py", "data/batches.py", "devices/backend.py", "config.py", "devices/mesh.py")
SCORING = ("model/*.py", "inference/*.py", "evaluate/*.py", "data/tokenizer.py", "devices/backend.py")
FINETUNING = (*SCORING, "train/*.py", "finetuning/*.py")


@functools.cache
def code_digests(patterns: tuple[str, ...] = _DECIDES_A_LOSS) -> dict[str, str]:
    files = sorted(path for pattern in patterns for path in PACKAGE.glob(pattern))
    files = [path for path in files if path.stem not in ("bench", "doctor")]
    return {
        f"scaling/{path.relative_to(PACKAGE).as_posix()}": hashlib.sha256(path.read_text("utf-8").encode()).hexdigest()
        for path in files
    }


@functools.cache
def software() -> dict[str, str]:
    wanted = ("scaling", "jax", "flax", "optax", "orbax-checkpoint", "numpy")
    found = {name: dist.version for name in wanted for dist in importlib.metadata.distributions(name=name)}
    if (PACKAGE.parent / ".git").exists():
        command = ["git", "-C", str(PACKAGE), "describe", "--always", "--dirty"]
        try:
            found["commit"] = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        except (OSError, subprocess.CalledProcessError):
            found["commit"] = "unknown"
    for dist in importlib.metadata.distributions(name="scaling"):
        # pip notes the commit of what it installs from a git URL.
        if source := json.loads(dist.read_text("direct_url.json") or "{}").get("vcs_info"):
            found["commit"] = source["commit_id"][:7]
    return {"python": platform.python_version(), **found}


def describe_software(versions: dict[str, str]) -> str:
    return ", ".join(map(" ".join, versions.items()))
