"""Scaling laws: fitting, forecasting and sizing runs. NumPy, SciPy and pandas only."""

from scaling.laws.allocation import Allocation, chip_flops
from scaling.laws.fitting import Fit, fit
from scaling.laws.forms import LAWS

__all__ = ["LAWS", "Allocation", "Fit", "chip_flops", "fit"]
