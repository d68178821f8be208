"""Calls a user's law on many sets of coefficients at once, whether or not it was written to allow that."""

import ast
import contextlib
import inspect
import textwrap
from dataclasses import dataclass

import numpy as np

from scaling.errors import InputError
from scaling.laws.law import Array
from scaling.plugins import Definition


@dataclass
class UserFunction:
    definition: Definition
    takes_arrays: bool = False  # as coefficients. `check` finds out
    last_error: Exception | None = None

    def once(self, inputs: list[Array], coefficients: dict[str, Array]) -> Array:
        """NaN where the arithmetic fails, as it will for some of the coefficients that a search tries."""
        try:
            # Copies, since `params /= 1e9` would change the table.
            result = np.asarray(self.definition.function(*(column.copy() for column in inputs), **coefficients))
        except (ArithmeticError, ValueError) as error:
            self.last_error = error
            return np.full(len(inputs[0]), np.nan)
        except Exception:
            with self.definition.blamed():
                raise
        # Derivatives are finite differences, which the rounding of float32 would swamp.
        if result.shape != inputs[0].shape or result.dtype != np.float64:
            raise InputError(
                f"{self.definition} must return one float64 for each of the {len(inputs[0])} rows, but it returned "
                f"{result.dtype} of shape {result.shape}. Its columns are NumPy arrays: compute with NumPy"
            )
        return result

    def __call__(self, *inputs: Array, **coefficients: Array) -> Array:
        """The last axis is the rows. The coefficients vary along the axes before it."""
        arrays = np.broadcast_arrays(*inputs, *coefficients.values())
        shape, count = arrays[0].shape, len(inputs)
        if self.takes_arrays:
            flat = [array.flatten() for array in arrays]
            return self.once(flat[:count], dict(zip(coefficients, flat[count:], strict=True))).reshape(shape)
        results = [
            self.once(list(own[:count]), {name: row[0] for name, row in zip(coefficients, own[count:], strict=True)})
            for own in zip(*(array.reshape(-1, shape[-1]) for array in arrays), strict=True)
        ]
        return np.reshape(results, shape)

    def check(self, inputs: list[Array], coefficients: dict[str, Array]) -> None:
        """With coefficients that fit, refuses a law that mixes rows, and tests whether it takes arrays."""
        whole = self.once(inputs, coefficients)
        for row in {end for column in inputs for end in (column.argmin(), column.argmax())}:
            alone = self.once([column[[row, row]] for column in inputs], coefficients)
            if not np.allclose(alone, whole[row], rtol=1e-7, atol=1e-9 * np.abs(whole).max()):
                raise InputError(
                    f"the value of {self.definition} for one row depends on the other rows, as with x.max() or "
                    "x.mean(), so it could not predict a new row. Use a constant there"
                )
        several = {name: value * np.array([[1], [1.01], [0.5]]) for name, value in coefficients.items()}
        expected, self.takes_arrays = self(*inputs, **several), True
        try:
            self.takes_arrays = np.allclose(self(*inputs, **several), expected, rtol=1e-9, atol=0, equal_nan=True)
        except InputError:
            self.takes_arrays = False

    def expression(self) -> str:
        """The formula, if the function is a single `return`, and otherwise the call."""
        function = self.definition.function
        with contextlib.suppress(OSError, SyntaxError):
            match ast.parse(textwrap.dedent(inspect.getsource(function))).body:
                case [
                    ast.FunctionDef(
                        body=[ast.Return(ast.expr() as value)] | [ast.Expr(), ast.Return(ast.expr() as value)]
                    )
                ]:
                    return ast.unparse(value).replace("np.", "")
        return f"{self.definition.name}({', '.join(self.definition.inputs)})"
