"""Named parts that a study picks: attentions, MLPs, blocks, optimizers, loss terms and laws. See docs/plugins.md.

A part is a decorated function. Its plain arguments are what it is given, and its keyword-only arguments are its
settings. The built-in parts are registered in the same way, but only once their module, which needs JAX, is imported.
"""

import ast
import contextlib
import functools
import inspect
import os
import sys
import textwrap
import traceback
import types
import uuid
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from scaling.config import Part
from scaling.errors import InputError
from scaling.io.settings import Settings, validate
from scaling.io.shipped import find_file

BUILT_IN = {
    "attention": ("softmax",),
    "mlp": ("gelu", "swiglu"),
    "block": ("transformer",),
    "optimizer": ("adamw", "muon"),
}
_LOADED = "scaling_plugin_"  # starts the module name of a file that `load` ran
_definitions: dict[tuple[str, str], Definition] = {}
_caches: list[Any] = []


@dataclass(frozen=True, eq=False)
class Definition:
    kind: str
    name: str
    function: Callable[..., Any]
    options: Mapping[str, Any]  # the decorator's arguments
    path: Path | None  # None if it was defined in a notebook or in the running script
    sources: Mapping[str, bytes]  # its file and the modules beside it that it imports, as they were when it ran

    def __str__(self) -> str:
        return f"the {self.kind.replace('_', ' ')} {self.name!r}"

    @functools.cached_property
    def _arguments(self) -> Iterable[inspect.Parameter]:
        # The types of its inputs may be imported only for a type checker.
        return inspect.signature(self.function, annotation_format=Format.FORWARDREF).parameters.values()

    @property
    def inputs(self) -> list[str]:
        return [each.name for each in self._arguments if each.kind <= each.POSITIONAL_OR_KEYWORD]

    @functools.cached_property
    def _settings(self) -> type[Settings]:
        fields: dict[str, Any] = {}
        for each in (each for each in self._arguments if each.kind == each.KEYWORD_ONLY):
            if (key := each.name) == "name" or key != key.lower() or each.annotation is each.empty:
                raise InputError(f"the setting {key!r} of {self} needs a type, and a lower-case name other than `name`")
            fields[key] = each.annotation, ... if each.default is each.empty else each.default
        return pydantic.create_model(self.name, __base__=Settings, __module__=self.function.__module__, **fields)

    def settings(self, part: Part) -> Settings:
        return validate(self._settings, part.settings, str(self))

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns an error into one that names this part, and the line of its file."""
        with _blamed(str(self), self.function.__code__.co_filename) if self.sources else contextlib.nullcontext():
            yield


@contextlib.contextmanager
def _blamed(what: str, file: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        where = f" in line {lines[-1]} of {file}" if lines else ""
        raise InputError(f"{what} failed{where}: {type(error).__name__}: {error!s:.1000}") from error


def _sources(path: Path, folder: Path, found: dict[str, bytes]) -> dict[str, bytes]:
    found[path.relative_to(folder).as_posix()] = text = path.read_bytes()
    for node in ast.walk(ast.parse(text)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in [node.module or ""] if isinstance(node, ast.ImportFrom) else names:
            if (top := name.partition(".")[0]) not in ("", "scaling", *sys.stdlib_module_names):
                package = (folder / top).rglob("*.py") if (folder / top / "__init__.py").exists() else []
                for other in (*folder.glob(f"{top}.py"), *sorted(package)):
                    if other.relative_to(folder).as_posix() not in found:
                        _sources(other, folder, found)
    return found


def _register(kind: str, function: Callable[..., Any] | None, **options: Any) -> Any:
    if function is None:
        return lambda function: _register(kind, function, **options)
    name, path, sources = options.pop("name", function.__name__).lower(), None, {}
    if not function.__module__.startswith("scaling."):
        if function.__module__ != "__main__" and os.path.isfile(file := function.__code__.co_filename):
            sources = _sources(path := Path(file).resolve(), path.parent, {})
        else:
            sources = {name: f"unknown = '{uuid.uuid4()}'".encode()}
            with contextlib.suppress(OSError):
                sources = {name: textwrap.dedent(inspect.getsource(function)).encode()}
    new, old = Definition(kind, name, function, options, path, sources), _definitions.get((kind, name))
    if (sources and name in BUILT_IN.get(kind, ())) or (old and (old.path, bool(old.sources)) != (path, bool(sources))):
        raise InputError(
            f"{new} is already defined{f' in {old.path}' if old and old.path else ''}; choose another name"
        )
    _definitions[kind, name] = new
    for cached in _caches if old else ():
        cached.cache_clear()
    return function


def attention(function: Callable[..., Any] | None = None, *, cached: bool = False) -> Any:
    """Registers `function(block, x)`, which a study picks with `model.attention`.

    `cached=True` promises that tokens meet only in `block.attend` or `block.history`. Decoding then uses a cache.
    """
    return _register("attention", function, cached=cached)


def mlp(function: Callable[..., Any] | None = None, *, cached: bool = False) -> Any:
    """Registers `function(block, x)`, which a study picks with `model.mlp`. `cached` is as in `attention`."""
    return _register("mlp", function, cached=cached)


def block(function: Callable[..., Any] | None = None, *, cached: bool = False) -> Any:
    """Registers `function(block, x)`, which a study picks with `model.block`. `cached` is as in `attention`."""
    return _register("block", function, cached=cached)


def optimizer(function: Callable[..., Any] | None = None, *, matrices_only: bool = False, stacked: bool = False) -> Any:
    """Registers `function(learning_rate, ...)`, which returns an Optax transformation, for `train.optimizer`.

    With `matrices_only`, Adam trains the other parameters. With `stacked`, the transformation gets each parameter of
    the blocks as one array whose first axis is the layers, and not as one array per layer.
    """
    return _register("optimizer", function, matrices_only=matrices_only, stacked=stacked)


def loss_term(function: Callable[..., Any]) -> Any:
    """Registers a function of the `logits`, or of what the blocks record, which `train.loss_terms` adds to the loss."""
    return _register("loss_term", function)


def law(
    function: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    target: str = "loss",
    formula: str = "",
    start: Mapping[str, Any] | Callable[[Mapping[str, float]], Mapping[str, Any]] | None = None,
    signed: Iterable[str] | None = None,
    objective: str | None = None,
    method: Mapping[str, Any] | None = None,
) -> Any:
    """Registers `function(column, ..., *, coefficient, ...)`, which predicts the column `target`, for `fit --law`.

    `start` gives starting values, as defaults do. If `signed` is given, only the coefficients that it names may be
    negative. `objective` is huber, log-squares or squares. The built-in laws set further fields of `laws.law.Law`
    through `method`. See docs/fitting.md.
    """
    signed = None if signed is None else (signed,) if isinstance(signed, str) else tuple(signed)
    options = {"target": target, "formula": formula, "start": start or {}, "signed": signed, "objective": objective}
    return _register("law", function, **options, **(method or {}), **({"name": name} if name else {}))


def defined(kind: str) -> dict[str, Definition]:
    return {name: definition for (its_kind, name), definition in _definitions.items() if its_kind == kind}


def loaded() -> list[Definition]:
    """All that are not built in."""
    return [definition for definition in _definitions.values() if definition.sources]


def find(kind: str, name: str) -> Definition:
    if (kind, name) not in _definitions:
        known = ", ".join(dict.fromkeys([*BUILT_IN.get(kind, ()), *defined(kind)])) or "none"
        raise InputError(
            f"there is no {kind.replace('_', ' ')} {name!r} (known: {known}). "
            "If a plug-in defines it, name that file with --plugin FILE"
        )
    return _definitions[kind, name]


def is_built_in(kind: str, part: Part) -> bool:
    return part.name in BUILT_IN.get(kind, ())


def used(parts: Iterable[tuple[str, Part]]) -> list[Definition]:
    """The definitions of those parts that come from plug-ins."""
    return [find(kind, part.name) for kind, part in parts if not is_built_in(kind, part)]


def call(kind: str, part: Part, *arguments: Any, **named: Any) -> Any:
    definition = find(kind, part.name)
    with definition.blamed():
        return definition.function(*arguments, **named, **dict(definition.settings(part)))


def checked(kind: str, part: Part) -> Part:
    """With its settings typed. Those at their default are left out, so that a new setting changes no run's id."""
    if is_built_in(kind, part):
        if part.settings:
            raise InputError(f"the built-in {kind} {part.name!r} has no setting {min(part.settings)!r}")
        return part
    settings = find(kind, part.name).settings(part)
    return Part(name=part.name, **settings.model_dump(mode="json", exclude_defaults=True))


def validator(kind: str) -> pydantic.AfterValidator:
    return pydantic.AfterValidator(lambda part: checked(kind, part))


def cache[**P, T](size: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Like `lru_cache`, for results that depend on a part's code: a notebook may define a part again."""

    def decorate(function: Callable[P, T]) -> Any:
        _caches.append(functools.lru_cache(size)(function))
        return _caches[-1]

    return decorate


def load(file: str | os.PathLike[str]) -> None:
    """Runs a plug-in's file, as `--plugin FILE` does. It can import the modules that lie beside it."""
    path = Path(find_file(os.fspath(file), "experiments", ".py"))
    if not path.is_file():
        raise InputError(f"{file}: a plug-in must be a file on this machine")
    module = sys.modules[_LOADED + path.stem] = types.ModuleType(_LOADED + path.stem)
    module.__file__ = str(path)
    sys.path.insert(0, folder := str(path.parent))
    try:
        with _blamed(f"the plug-in {path.name}", str(path)):
            # Not an import, whose cached bytecode can miss an edit that was made within the same second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:  # from now on, its neighbours must not hide the modules that others import
        sys.path.remove(folder)
        sys.path += [] if folder in sys.path else [folder]
