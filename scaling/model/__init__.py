"""The decoder, as pure functions of a flat dictionary of parameters. Flax stays inside this package."""

from scaling.model.attention import Cache, Past
from scaling.model.decoder import Model, Params
from scaling.model.loss import summed_loss, token_losses
from scaling.model.packing import Dropout, Packing, drop

__all__ = ["Cache", "Dropout", "Model", "Packing", "Params", "Past", "drop", "summed_loss", "token_losses"]
