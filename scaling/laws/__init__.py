"""Scaling laws: fitting, forecasting and sizing runs. NumPy, SciPy and pandas only."""

from scaling.laws.ablation import Ablation, compare
from scaling.laws.allocation import Allocation, chip_flops
from scaling.laws.columns import TypedTable
from scaling.laws.fitting import Fit, fit

__all__ = ["Ablation", "Allocation", "Fit", "TypedTable", "chip_flops", "compare", "fit"]
