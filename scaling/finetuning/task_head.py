"""The task head, and the loss that fine-tuning minimizes: the task's, plus λ times the language model's."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from scaling.config import UNSCORED
from scaling.devices.axes import Parameter
from scaling.evaluate.task import Task
from scaling.finetuning.examples import NEW_TOKENS
from scaling.finetuning.packed_batches import ABSENT, Packed
from scaling.model import Model, Params
from scaling.model.loss import Metrics, summed_loss
from scaling.model.packing import Dropout, Packing, drop, one_sequence_per_row
from scaling.train.objective import MicroBatchLoss

_HEAD_SITE = 2**31 - 1  # of dropout; the embedding's is 0, and the blocks' follow


@dataclass(frozen=True)
class TaskObjective:
    outputs: int  # of the head: one for a score or for each choice, and none for generation
    across_sequences: bool = False  # multiple choice
    aux_weight: float = 0
    dropout: float = 0

    @classmethod
    def of(cls, task: Task, aux_weight: float = 0, dropout: float = 0) -> TaskObjective:
        if task.input_form == "generation":
            return cls(0, aux_weight=1, dropout=dropout)
        chooses = task.input_form == "multiple_choice"
        return cls(1 if chooses or task.values else len(task.classes), chooses, aux_weight, dropout)

    def parameters(self, model: Model) -> dict[str, Parameter]:
        head = {
            "task_head": Parameter((model.config.width, self.outputs), (None, "classes")),
            "task_bias": Parameter((self.outputs,), (None,)),
        }
        return model.parameters | (head if self.outputs else {})

    def draws(self, model: Model, seed: int) -> Float[np.ndarray, "rows width"]:
        """The random numbers that `with_head` takes."""
        shape = NEW_TOKENS + self.outputs, model.config.width
        return np.random.default_rng([seed, 3]).standard_normal(shape, np.float32)

    def forward(self, model: Model, params: Params, rows: Packed) -> tuple[Array, Float[Array, "rows examples logits"]]:
        """The last states, and each example's logits of its classes or choices, or its one score."""
        dropout = Dropout(self.dropout, rows.seeds) if self.dropout else None
        forward, packing = functools.partial(model.hidden, params), Packing(rows.positions, dropout)
        if model.is_cached:
            hidden = forward(rows.tokens, packing)
        else:
            hidden = one_sequence_per_row(forward, rows.tokens, packing, rows.extracts[0].size, model.config.context)
        if not self.outputs:
            return hidden, jnp.zeros((*rows.labels.shape, 0))
        states = jax.vmap(lambda row, at: row[at])(hidden, rows.extracts).astype(jnp.float32)
        if not self.across_sequences:
            states = states.sum(2, keepdims=True)
        if dropout:
            # As in GPT-1, an example's choices lose the same features.
            dropout = dropout._replace(seeds=jnp.take_along_axis(rows.seeds, rows.extracts[..., 0], 1)[..., None])
        logits = jnp.matmul(drop(states, dropout, _HEAD_SITE), params["task_head"], precision="highest")
        logits += params["task_bias"]
        if not self.across_sequences:
            return hidden, logits[:, :, 0]
        return hidden, jnp.where(rows.extracts == ABSENT, -1e30, logits[..., 0])

    def micro_batch_loss(self, model: Model, batch: Packed) -> MicroBatchLoss:
        examples, tokens = (batch.extracts[..., 0] != ABSENT).sum(), (batch.targets != UNSCORED).sum()

        def of_rows(params: Params, rows: Packed) -> tuple[Float[Array, ""], Metrics]:
            (hidden, logits), loss = self.forward(model, params, rows), jnp.zeros(())
            if self.outputs:
                if self.outputs == 1 and not self.across_sequences:
                    losses = jnp.square(logits[..., 0] - rows.labels)
                else:
                    losses = optax.softmax_cross_entropy_with_integer_labels(logits, rows.labels.astype(jnp.int32))
                loss += jnp.where(rows.extracts[..., 0] == ABSENT, 0, losses).sum() / examples
            if self.aux_weight:
                states = jax.vmap(lambda row, at: row[at])(hidden, rows.predictors)
                loss += self.aux_weight * summed_loss(states, model.head(params), rows.targets, model.backend) / tokens
            return loss, {"loss": loss}

        return of_rows


def with_head(model: Model, params: Params, draws: Float[Array, "rows width"]) -> Params:
    """A base model's parameters with the new tokens' rows and a task head."""
    tokens, head = jnp.split(draws, [NEW_TOKENS])
    # Near the mean of the others. GPT-2's logits are all near -100, so a row near zero would take all the probability.
    tables = {
        name: jnp.concatenate([table, table.mean(0) + 0.5 * table.std(0) * tokens])
        for name, table in params.items()
        if name in ("embedding", "head")
    }
    # GPT-1's 0.02 at its width. GPT-2's last norm makes a few features huge and leaves the others small: the head
    # evens that out, or the task's gradient would be lost beside the language model's.
    gain = jnp.maximum(1, jnp.abs(params.get("final_norm_gain", jnp.ones(1))))
    head *= 0.02 * (768 / model.config.width * gain.max() / gain.mean()) ** 0.5 / gain
    return params | tables | {"task_head": head.T, "task_bias": jnp.zeros(len(head))}
