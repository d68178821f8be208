"""What made a result: its inputs, the code that can change its numbers, and the versions of the libraries."""

import ast
import functools
import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scaling import plugins
from scaling.config import ModelConfig, Part
from scaling.io.settings import digest_of
from scaling.io.shipped import PACKAGE
from scaling.runs import legacy

Digests = Mapping[str, str]
PLUGIN, PROGRAM = "the plug-in ", "the traced program"


class SourceFiles(NamedTuple):
    traced: str = ""  # patterns of files whose whole effect shows in a traced program
    others: str = ""  # any change to the code of these counts


FORWARD = SourceFiles("config.py plugins.py devices/axes.py model/decoder.py model/layers.py model/stack.py")
_KERNELS = "devices/backend.py devices/mesh.py model/kernels.py model/packing.py"
_STEP = "devices/chips.py model/loss.py optimizers/*.py spec/placement.py train/objective.py train/step.py"
_LOOP = "io/threads.py runs/checkpoint.py train/loop.py train/setup.py"
TRAINING = SourceFiles(
    f"{FORWARD.traced} {_KERNELS} {_STEP}",
    f"{_LOOP} data/batches.py data/store.py train/feeding.py train/pretrain.py train/validation.py",
)
SCORING = FORWARD._replace(
    others=f"{_KERNELS} data/tokenizer.py evaluate/*.py hub/formats.py hub/published.py inference/*.py model/cached.py"
)
FINETUNING = FORWARD._replace(others=f"{SCORING.others} {_STEP} {_LOOP} finetuning/*.py")


def _essence(node: Any) -> Any:
    """A syntax tree without docstrings, log lines and the text of errors. It is the same in every version of Python."""
    if isinstance(node, list):
        return [found for found in map(_essence, node) if found]
    if isinstance(node, ast.Constant):
        return node.value != "" and repr(node.value)
    if isinstance(node, ast.Expr) and (isinstance(node.value, ast.Constant) or ast.unparse(node).startswith("log.")):
        return None
    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
        return ["Raise", _essence(node.exc.func)]
    if isinstance(node, ast.AST):
        return [type(node).__name__, {name: found for name, x in ast.iter_fields(node) if (found := _essence(x))}]
    return node


@functools.cache
def source_digest(source: bytes) -> str:
    return digest_of(_essence(ast.parse(source)))


@functools.cache
def package_digests(patterns: str) -> dict[str, str]:
    paths = sorted(path for pattern in patterns.split() for path in PACKAGE.glob(pattern))
    return {f"scaling/{path.relative_to(PACKAGE).as_posix()}": source_digest(path.read_bytes()) for path in paths}


@dataclass(frozen=True)
class Fingerprint:
    """All that a piece of work would be made from now.

    Where only traced files differ from those that made it, the traced program says whether the numbers could differ.
    """

    inputs: Digests = field(default_factory=dict)
    code: SourceFiles = SourceFiles()  # noqa: RUF009
    parts: Iterable[tuple[str, Part]] = ()
    trace: Callable[[], str] = str

    @functools.cached_property
    def _of_plugins(self) -> dict[str, str]:
        sources = (source for part in plugins.used(self.parts) for source in part.sources.items())
        return {PLUGIN + name: source_digest(text) for name, text in sources}

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """Those that need no tracing."""
        return {
            **package_digests(self.code.traced),
            **package_digests(self.code.others),
            **self._of_plugins,
            **self.inputs,
        }

    @functools.cached_property
    def _program(self) -> str:
        # Another version of these may trace the same code differently.
        return f"{digest_of([software()[name] for name in ('jax', 'flax', 'optax')])[:8]}-{self.trace()}"

    def record(self) -> dict[str, str]:
        return self.digests | ({PROGRAM: self._program} if self.code.traced else {})

    def changes_since(self, before: Digests) -> set[str]:
        """What has changed in a way that could change a number. `before` is an earlier `record`."""
        if self.code.traced and PROGRAM not in before:
            is_same = legacy.is_equivalent(before, package_digests(" ".join(TRAINING)))
            inputs = {name for name, digest in self.inputs.items() if before.get(name) != digest}
            return inputs | (set() if is_same else {"scaling's source code"})
        now, traced = self.digests, package_digests(self.code.traced)
        changed = {name for name in (before.keys() | now.keys()) - {PROGRAM} if before.get(name) != now.get(name)}
        in_program = {name for name in changed if name in traced or name.startswith(PLUGIN)}
        if not (in_program or self._of_plugins):
            return changed
        (libraries, program), (then, recorded) = self._program.split("-"), before[PROGRAM].split("-")
        if program and program == recorded:
            return changed - in_program
        if program and recorded and libraries == then and not changed:  # it may read a data file or the environment
            return {f"what {min(self._of_plugins)} computes"}
        return changed


def of_model(
    config: ModelConfig,
    code: SourceFiles = FORWARD,
    inputs: Digests | None = None,
    parts: Iterable[tuple[str, Part]] = (),
) -> Fingerprint:
    """For work that uses a trained model, and perhaps further `parts`, whose effect no trace of the model shows."""
    others = {name: source_digest(text) for part in plugins.used(parts) for name, text in part.sources.items()}

    def trace() -> str:
        from scaling.spec.traced import forward_digest

        return forward_digest(config)

    return Fingerprint({**(inputs or {}), **others}, code, config.parts, trace)


@functools.cache
def software() -> dict[str, str]:
    wanted = ("scaling", "jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "numpy")
    found = {name: dist.version for name in wanted for dist in importlib.metadata.distributions(name=name)}
    if (PACKAGE.parent / ".git").exists():
        command = ["git", "-C", str(PACKAGE), "describe", "--always", "--dirty"]
        try:
            found["commit"] = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        except OSError, subprocess.CalledProcessError:
            found["commit"] = "unknown"
    for dist in importlib.metadata.distributions(name="scaling"):
        # pip notes the commit of what it installs from a git URL.
        if source := json.loads(dist.read_text("direct_url.json") or "{}").get("vcs_info"):
            found["commit"] = source["commit_id"][:7]
    return {"python": platform.python_version(), **found}


def describe_software(versions: dict[str, str]) -> str:
    return ", ".join(map(" ".join, versions.items()))
