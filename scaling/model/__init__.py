"""The decoder, as pure functions of a flat dictionary of parameters. Flax stays inside this package."""

from scaling.model.decoder import Model, Params
from scaling.model.loss import summed_loss, token_losses

__all__ = ["Model", "Params", "summed_loss", "token_losses"]
