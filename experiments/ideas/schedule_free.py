"""An optimizer: Schedule-Free AdamW (Defazio et al., 2024), which averages its iterates in place of a decay.

scaling sweep schedule_free.yaml --plugin schedule_free.py --out DIR
"""

import optax

from scaling import plugins


# The arguments before the * come from the study's `train` section, for one group of parameters at one step.
@plugins.optimizer
def schedule_free(
    learning_rate: float, weight_decay: float, beta1: float, beta2: float, *, eps: float = 1e-8
) -> optax.GradientTransformation:
    return optax.contrib.schedule_free_adamw(learning_rate, b1=beta1, b2=beta2, eps=eps, weight_decay=weight_decay)
