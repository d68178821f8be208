"""Optimizers: any Optax transformation, applied to each group of parameters at that group's learning rate."""

from scaling.optimizers import standard
from scaling.optimizers.groups import Optimizer, pack_hyperparameters

__all__ = ["Optimizer", "pack_hyperparameters", "standard"]
