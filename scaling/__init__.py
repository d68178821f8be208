"""Scaling research on GPT-style decoders: from raw text to fitted laws. `scaling.api` has the single stages."""

import pkgutil
from typing import TYPE_CHECKING, Any

from scaling.errors import InputError

if TYPE_CHECKING:
    from scaling.api import plan, sweep
    from scaling.inference import export_model, load
    from scaling.laws import compare, fit
    from scaling.report import write_fit
    from scaling.study.evaluation import evaluate as evaluate_model
    from scaling.tune.tuned import load_tuned
    from scaling.tune.tuning import finetune

__all__ = [
    "InputError",
    "compare",
    "evaluate_model",
    "export_model",
    "finetune",
    "fit",
    "load",
    "load_tuned",
    "plan",
    "sweep",
    "write_fit",
]
_HOMES = {
    "compare": "laws:compare",
    "evaluate_model": "study.evaluation:evaluate",  # `scaling.evaluate` is a package
    "export_model": "inference:export_model",
    "finetune": "tune.tuning:finetune",
    "fit": "laws:fit",
    "load": "inference:load",
    "load_tuned": "tune.tuned:load_tuned",
    "plan": "api:plan",
    "sweep": "api:sweep",
    "write_fit": "report:write_fit",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts quickly."""
    if name == "api":
        return pkgutil.resolve_name("scaling.api:")
    if name not in _HOMES:
        raise AttributeError(f"module 'scaling' has no attribute {name!r}")
    return pkgutil.resolve_name(f"scaling.{_HOMES[name]}")


def __dir__() -> list[str]:
    """For a notebook's completions."""
    return [*__all__, "api"]
