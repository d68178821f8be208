"""Scaling research on GPT-style decoders: from raw text to fitted laws. `scaling.api` has the single stages."""

import importlib
from typing import TYPE_CHECKING, Any

from scaling.errors import InputError

if TYPE_CHECKING:
    from scaling.api import plan, sweep
    from scaling.inference import export_model, load
    from scaling.laws import compare, fit
    from scaling.report import write_fit
    from scaling.tune.tuned import load_tuned
    from scaling.tune.tuning import finetune

__all__ = [
    "InputError",
    "compare",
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
    "compare": "laws",
    "export_model": "inference",
    "finetune": "tune.tuning",
    "fit": "laws",
    "load": "inference",
    "load_tuned": "tune.tuned",
    "plan": "api",
    "sweep": "api",
    "write_fit": "report",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module 'scaling' has no attribute {name!r}")
    return getattr(importlib.import_module(f"scaling.{_HOMES[name]}"), name)
