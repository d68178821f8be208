"""A law: its function, and all that is known about how to fit it."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from scaling.laws.selection import Selector

Array = np.ndarray
# The Huber loss of log residuals, the squares of log residuals, or the squares of plain residuals.
FitObjective = Literal["huber", "log-squares", "squares"]
Weights = Literal["frontier", "equal"]
Starts = Mapping[str, float | tuple[float, ...]]  # each value of a tuple is tried


@dataclass(frozen=True)
class Law:
    function: Callable[..., Array]  # its keyword-only arguments are the coefficients
    inputs: tuple[str, ...]  # the columns that its plain arguments receive
    coefficients: tuple[str, ...]
    formula: str = ""
    target: str = "loss"
    objective: FitObjective | None = None  # None until the target's values have been seen
    # A function receives the geometric mean of each column.
    start: Starts | Callable[[Mapping[str, float]], Starts] = field(default_factory=dict)
    signed: Collection[str] | None = None  # every other coefficient is positive. None: any may be negative

    # The rest is the `method` of `plugins.law`.
    select: Selector | None = None  # see `is_generic`
    needs: tuple[str, ...] = ()  # columns that the selector reads, besides the inputs and the target
    point: str = "runs"  # what the selector's points are called in messages
    # {"A": {"params": "alpha"}} says that A is divided by params**alpha. The solver then works on the value of
    # that term at the typical run, which depends neither on the table's units nor much on alpha.
    divided_by: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    times: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # likewise, where it is multiplied
    # The solver treats a signed coefficient that has a unit linearly below that size, and logarithmically above it.
    units: Mapping[str, float] = field(default_factory=dict)
    same: Mapping[str, str] = field(default_factory=dict)  # reported coefficients that equal a fitted one
    weights: Weights = "equal"
    relative: bool = True  # whether errors are log ratios, or else differences in standard deviations of the target
    drift: float = 0.012  # the prior for the error of each tenfold extrapolation, which the backtests update
    companion: Law | None = None  # fitted to the same points, if they have its target

    @classmethod
    def of(cls, function: Callable[..., Array], **options: Any) -> Law:
        signature = inspect.getfullargspec(function)
        return cls(function, tuple(signature.args), tuple(signature.kwonlyargs), **options)

    @property
    def is_generic(self) -> bool:
        """Whether only its formula is known. It is then fitted to every row, from a start that a search finds."""
        return self.select is None

    @property
    def can_plan(self) -> bool:
        """Whether it gives the loss of a run from its parameters and tokens."""
        return self.target == "loss" and set(self.inputs) - {"unique_tokens"} == {"params", "tokens"}

    def starts(self, typical: Mapping[str, float]) -> Starts:
        return self.start(typical) if callable(self.start) else self.start
