"""Zero- and few-shot evaluation: a task's rows become items, then prompts, then records, then metrics."""

import importlib
from typing import TYPE_CHECKING, Any

from scaling.evaluate.protocol import Protocol, Result
from scaling.evaluate.task import Task, built_in_tasks, load_task

if TYPE_CHECKING:
    from scaling.evaluate.evaluation import Evaluation

__all__ = ["Evaluation", "Protocol", "Result", "Task", "built_in_tasks", "load_task"]


def __getattr__(name: str) -> Any:
    """`Evaluation` needs JAX, which planning does without."""
    if name != "Evaluation":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("scaling.evaluate.evaluation").Evaluation
