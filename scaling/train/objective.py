"""What pretraining minimizes: the cross-entropy of the next token, and any loss terms that the study adds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from scaling import plugins
from scaling.config import UNSCORED, Part
from scaling.devices.axes import Parameter
from scaling.errors import InputError
from scaling.model import Model, Params
from scaling.model.loss import Metrics, loss_with_terms

# A row's inputs and its targets travel as one array: one transfer per step.
Batch = Int[Array, "micro_batches rows 2 time"]
MicroBatchLoss = Callable[[Params, Any], tuple[Float[Array, ""], Metrics]]
_OF_A_TOKEN = {"logits", "target"}


class Objective(Protocol):
    """What a trainer minimizes. Its batch is any tree of arrays whose first axis is the micro-batches."""

    def parameters(self, model: Model) -> dict[str, Parameter]:
        """The model's, and any of its own."""

    def micro_batch_loss(self, model: Model, batch: Any) -> MicroBatchLoss:
        """Gives what to minimize and what to log, `loss` included. Both add up over the micro-batches of `batch`."""


def _inputs(term: Part) -> list[str]:
    inputs = (definition := plugins.find("loss_term", term.name)).inputs
    if set(inputs) & _OF_A_TOKEN and set(inputs) - _OF_A_TOKEN:
        raise InputError(
            f"{definition} takes `logits` and `target`, or what the blocks record. For both, write two terms"
        )
    return inputs


def _evaluate(terms: list[Part], offered: Mapping[str, Any]) -> tuple[Float[Array, ""], Metrics]:
    total, metrics = jnp.zeros(()), dict[str, Array]()
    for term in terms:
        result = plugins.call("loss_term", term, **{name: offered[name] for name in _inputs(term)})
        with plugins.find("loss_term", term.name).blamed():
            value, own = result if isinstance(result, tuple) else (result, {})
            metrics |= {f"{term.name}/{name}": jnp.mean(x, dtype=float) for name, x in {**own, "term": value}.items()}
        total += metrics[f"{term.name}/term"]
    return total, metrics


@dataclass(frozen=True)
class NextToken:
    """The mean over the whole batch's scored tokens, however they fall into micro-batches and onto devices.

    For that reason, a loss term sees one token or one sequence at a time.
    """

    terms: tuple[Part, ...] = ()

    def parameters(self, model: Model) -> dict[str, Parameter]:
        return model.parameters

    def micro_batch_loss(self, model: Model, batch: Batch) -> MicroBatchLoss:
        scored = jnp.maximum(1, (batch[:, :, 1] != UNSCORED).sum())
        of_tokens = [term for term in self.terms if set(_inputs(term)) & _OF_A_TOKEN]
        of_blocks = [term for term in self.terms if term not in of_tokens]
        wanted = sorted({name for term in of_blocks for name in _inputs(term)} - {"params"})

        def token_terms(logits: Array, target: Array) -> tuple[Array, Metrics]:
            return _evaluate(of_tokens, {"logits": logits, "target": target})

        def loss(params: Params, rows: Int[Array, "rows 2 time"]) -> tuple[Float[Array, ""], Metrics]:
            hidden, statistics = model.forward(params, rows[:, 0], wanted=wanted)
            sums = loss_with_terms(
                hidden, model.head(params), rows[:, 1], model.backend, token_terms if of_tokens else None
            )
            if of_blocks:
                terms = jax.vmap(lambda one: _evaluate(of_blocks, one | {"params": params}), 1, axis_size=len(rows))
                weights = (rows[:, 1] != UNSCORED).sum(1)
                total, metrics = jax.tree.map(lambda x: (x * weights).sum(), terms(statistics))
                sums = sums[0] + total, sums[1] | metrics
            return jax.tree.map(lambda x: x / scored, sums)

        return loss
