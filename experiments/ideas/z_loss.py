"""A loss term: PaLM's z-loss (Chowdhery et al., 2022), which keeps the softmax's normalizer Z near 1.

scaling sweep z_loss.yaml --plugin z_loss.py --out DIR
"""

import jax

from scaling import plugins


# `logits` are one token's. The term and its metrics are averaged over the batch's tokens, and logged.
@plugins.loss_term
def z_loss(logits: jax.Array, *, weight: float = 1e-4) -> tuple[jax.Array, dict[str, jax.Array]]:
    log_z = jax.nn.logsumexp(logits)
    return weight * log_z**2, {"log_z": log_z, "largest_logit": logits.max()}
