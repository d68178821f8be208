"""Tries a run's plug-ins on a small copy of its model, before anything is spent on it."""

import logging
from collections.abc import Iterable

import jax
import numpy as np

from scaling import plugins
from scaling.config import MeshConfig, ModelConfig, OptimizerConfig, Part, RunSpec
from scaling.devices.backend import PLAIN, use_compilation_cache
from scaling.devices.mesh import make_mesh
from scaling.errors import InputError
from scaling.inference.model_checks import check_model, small_copy
from scaling.model import Model
from scaling.optimizers import pack_hyperparameters
from scaling.train.objective import NextToken
from scaling.train.step import Trainer

log = logging.getLogger(__name__)

_STEPS = 8  # a gradient reaches past one more weight that starts at zero with each


@plugins.cache(64)
def _check_training(real: ModelConfig, optimizer: OptimizerConfig, terms: tuple[Part, ...], layers: int = 4) -> None:
    model = small_copy(real, layers)

    def blame(*kinds: str) -> str:
        parts = [*model.parts, ("optimizer", optimizer.name), *(("loss_term", term) for term in terms)]
        suspects = plugins.used(parts)
        return " or ".join(map(str, [part for part in suspects if part.kind in kinds] or suspects))

    mesh = make_mesh(MeshConfig(), jax.local_devices())
    trainer = Trainer(Model(model, PLAIN), optimizer.name, mesh, NextToken(terms))
    hyperparameters = pack_hyperparameters(optimizer, 0.1)
    batch = np.random.default_rng(0).integers(0, model.vocab, (1, 2, 2, model.context), np.int32)

    point, update = (PLAIN.jit(each, mesh) for each in (trainer.optimizer.gradient_point, trainer.optimizer.update))
    params, state = trainer.init(hyperparameters, 0)
    unreached, slope = set(params), 0.0
    for _ in range(_STEPS):
        before = jax.device_get(params)
        metrics, gradients = trainer.gradients(point(params, state), batch)
        params, state = update(params, gradients, state, hyperparameters, metrics["loss"])
        after, gradients, metrics = jax.device_get([params, gradients, metrics])
        if broken := [name for name, x in (metrics | gradients).items() if not np.isfinite(x).all()]:
            raise InputError(
                f"{blame('loss_term', 'block', 'attention', 'mlp')} makes {broken[0]} or its gradient NaN or infinite"
            )
        if not all(np.isfinite(x).all() for x in after.values()):
            raise InputError(
                f"{blame('optimizer')} turns a finite gradient into parameters that are NaN or infinite. Where weights "
                "start at zero, as in the `modern` preset, the first gradient of a whole group can be zero"
            )
        unreached -= {name for name, x in gradients.items() if x.any()}
        slope += sum(np.vdot(gradients[name], after[name] - before[name]) for name in after)
    if slope > 0:
        raise InputError(f"{blame('optimizer')} steps up the gradient. End it with optax.scale_by_learning_rate")
    if not unreached or slope == 0:  # an optimizer may wait for more gradients than this before its first step
        return
    if model.layers < real.layers:  # only later layers may use the weight
        _check_training(real, optimizer, terms, real.layers)
    else:
        names = ", ".join(sorted(name.removeprefix("blocks.") for name in unreached))
        raise InputError(
            f"in {blame('block', 'attention', 'mlp')}, no gradient reaches {names}, which would never train"
        )


def check_plugins(specs: Iterable[RunSpec]) -> list[str]:
    """Each combination of parts is tried once, with the shape of its largest run. Gives the parts that passed."""
    largest = {tuple(spec.parts): spec for spec in sorted(specs, key=lambda spec: spec.model.width * spec.model.layers)}
    use_compilation_cache()
    passed = []
    for parts, spec in largest.items():
        if names := list(map(str, plugins.used(parts))):
            settings = "".join(f", {key}={value}" for _, part in parts for key, value in part.settings.items())
            log.info("Checking %s%s on a small copy of the model.", " with ".join(names), settings)
            check_model(spec.model)
            _check_training(spec.model, spec.optimizer, spec.loss_terms)
            passed += names
    return list(dict.fromkeys(passed))
