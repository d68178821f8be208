"""Zero- and few-shot evaluation: a task's rows become items, then prompts, then records, then metrics."""

from scaling.evaluate.evaluation import Evaluation, Protocol, Result
from scaling.evaluate.task import Task, built_in_tasks, load_task

__all__ = ["Evaluation", "Protocol", "Result", "Task", "built_in_tasks", "load_task"]
