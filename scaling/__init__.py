"""Scaling research on GPT-style decoders: from raw text to fitted laws. `scaling.api` has the single stages."""

import pkgutil
from typing import TYPE_CHECKING, Any

from scaling.errors import InputError

if TYPE_CHECKING:
    from scaling.api import plan, sweep
    from scaling.finetuning.finetune import finetune
    from scaling.finetuning.predictor import load_tuned
    from scaling.hub.export import export_model
    from scaling.hub.loading import load
    from scaling.laws import compare, fit
    from scaling.report import write_fit
    from scaling.study.eval_command import evaluate as evaluate_model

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
    "evaluate_model": "study.eval_command:evaluate",  # `scaling.evaluate` is a package
    "export_model": "hub.export:export_model",
    "finetune": "finetuning.finetune:finetune",
    "fit": "laws:fit",
    "load": "hub.loading:load",
    "load_tuned": "finetuning.predictor:load_tuned",
    "plan": "api:plan",
    "sweep": "api:sweep",
    "write_fit": "report:write_fit",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts quickly."""
    if name in ("api", "plugins"):
        return pkgutil.resolve_name(f"scaling.{name}:")
    if name not in _HOMES:
        raise AttributeError(f"module 'scaling' has no attribute {name!r}")
    return pkgutil.resolve_name(f"scaling.{_HOMES[name]}")


def __dir__() -> list[str]:
    """For a notebook's completions."""
    return [*__all__, "api", "plugins"]
