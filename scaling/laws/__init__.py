"""Scaling laws: fitting, forecasting and sizing runs. NumPy, SciPy and pandas only."""

from scaling.laws.ablation import Ablation, compare
from scaling.laws.allocation import Allocation, chip_flops
from scaling.laws.fitting import Fit, fit
from scaling.laws.forms import LAWS

__all__ = ["LAWS", "Ablation", "Allocation", "Fit", "chip_flops", "compare", "fit"]
