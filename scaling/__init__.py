"""Scaling research on GPT-style decoders: from raw text to fitted laws. `scaling.api` has the single stages."""

import importlib
from typing import TYPE_CHECKING, Any

from scaling.errors import InputError

if TYPE_CHECKING:
    from scaling.api import plan, sweep
    from scaling.laws import fit

__all__ = ["InputError", "fit", "plan", "sweep"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'scaling' has no attribute {name!r}")
    return getattr(importlib.import_module("scaling.laws" if name == "fit" else "scaling.api"), name)
