"""The decoder, as pure functions of a flat dictionary of parameters. Flax stays inside this package."""

from scaling.model.attention import Cache, Past
from scaling.model.decoder import Model, Params
from scaling.model.loss import summed_loss, token_losses

__all__ = ["Cache", "Model", "Params", "Past", "summed_loss", "token_losses"]
