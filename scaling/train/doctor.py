"""Checks that this hardware's fast path computes what plain float32 does, and that checkpoints survive the trip."""

import math
import uuid
from typing import NamedTuple

import jax
import numpy as np
import optax

from scaling.config import MeshConfig, ModelConfig, Part, Precision
from scaling.devices import hosts
from scaling.devices.backend import PLAIN, choose_backend
from scaling.devices.mesh import make_mesh, ways
from scaling.inference.model_checks import random_params
from scaling.io import storage
from scaling.model import Model, Params
from scaling.optimizers.groups import ANY_HYPERPARAMETERS
from scaling.runs import checkpoint
from scaling.runs.records import RunFolder
from scaling.spec.shapes import build_model
from scaling.train.feeding import place_rows
from scaling.train.step import Trainer

# Between them they have every kind of block, banded attention, grouped queries and a vocabulary that needs padding.
_SHAPE = {"layers": 2, "width": 256, "heads": 4, "context": 256, "vocab": 1001}
_MODELS = {"gpt3": {"window": 100}, "modern": {"kv_heads": 2}}
_LIMITS = {"float32": (1e-5, 1e-3), "bfloat16": (2e-3, 5e-2)}  # relative, of the loss and of the worst gradient


class Check(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


def plain_gradients(config: ModelConfig, params: Params, rows: np.ndarray) -> tuple[jax.Array, Params]:
    """On one device, with XLA's attention, all the logits at once, and Optax's cross-entropy."""
    model = Model(config, PLAIN)

    def loss(params: Params, rows: jax.Array) -> jax.Array:
        logits = model.hidden(params, rows[:, 0]) @ model.head(params).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1]).mean()

    with model.backend.products():
        return jax.device_get(jax.jit(jax.value_and_grad(loss))(params, rows))


def compare(name: str, trainer: Trainer) -> list[Check]:
    config = trainer.model.config
    params, rows = (
        random_params(trainer.model),
        np.random.default_rng(1).integers(0, config.vocab, (4, 2, config.context)),
    )
    plain_loss, plain = plain_gradients(config, params, rows)
    # Each part of the mesh gets the same four rows, over two micro-batches.
    numbers = np.arange(4 * ways("batch", trainer.mesh)).reshape(2, -1)
    batch = place_rows(trainer, lambda wanted: rows[wanted % 4].astype(np.int32), numbers)
    placed = {
        key: jax.make_array_from_callback(like.shape, like.sharding, params[key].__getitem__)
        for key, like in trainer.abstract_state.params.items()
    }
    metrics, gradients = jax.device_get(trainer.gradients(placed, batch))
    # A key's bias has no effect, so its gradient is rounding alone: judge the smallest against the whole.
    floor = 1e-2 * math.sqrt(sum(np.square(gradient).sum() for gradient in plain.values()))
    errors = [np.linalg.norm(gradients[key] - plain[key]) / max(floor, np.linalg.norm(plain[key])) for key in plain]
    precision = trainer.model.backend.precision
    return [
        Check(f"{name} loss, {precision}", float(abs(metrics["loss"] / plain_loss - 1)), _LIMITS[precision][0]),
        Check(f"{name} gradients, {precision}", float(np.max(errors)), _LIMITS[precision][1]),
    ]


def _round_trip(trainer: Trainer, out: str) -> Check:
    run = RunFolder(storage.join(storage.absolute(out), f"doctor-{hosts.from_leader(lambda: uuid.uuid4().hex)}"))
    try:
        saver, state = (
            checkpoint.Saver(run, hosts.from_leader(run.claim), 1, lambda step: False),
            trainer.init(ANY_HYPERPARAMETERS, 0),
        )
        saver.save(1, state)
        saver.wait()
        saver.close()
        _, restored = checkpoint.restore_newest(run, trainer.abstract_state)
        gap = jax.jit(lambda *states: optax.tree.norm(optax.tree.sub(*states)))(state.params, restored.params)
        return Check(f"a checkpoint in {out}", float(gap), 0)
    finally:
        hosts.from_leader(lambda: storage.remove(run.path))


def examine(out: str, precision: Precision = "auto") -> list[Check]:
    devices = jax.device_count()
    tensor = 2 if devices % 4 == 0 else 1
    fsdp = math.gcd(devices // tensor, 2)
    mesh, checks = make_mesh(MeshConfig(fsdp=fsdp, tensor=tensor).filling(devices)), []
    for preset, settings in _MODELS.items():
        trainer = Trainer(
            Model(build_model(preset, **_SHAPE, **settings), choose_backend(precision)), Part(name="muon"), mesh
        )
        checks += compare(preset, trainer)
    return [*checks, _round_trip(trainer, out)]
