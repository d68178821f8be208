"""Times fine-tuning beside the `transformers` Trainer with dynamic padding: the same examples, loss, dropout and AdamW.

The sides take turns at an epoch, and each figure is the median of the rounds. Both leave out loading, tokenizing and
saving. Our first step, which compiles, is shown apart. An epoch this short is too small for the Trainer's grouping by
length, so that side gets batches from across a sorted pool of 50, and is credited with their tokens.
"""

import json
import time

import jax
import numpy as np

from benchmarks import timing
from scaling.config import Execution
from scaling.evaluate import Evaluation, Protocol, load_task
from scaling.finetuning.examples import NEW_TOKENS, Encoded, encode
from scaling.finetuning.finetune import draw_examples
from scaling.finetuning.options import Finetuning
from scaling.finetuning.training import Training
from scaling.hub.loading import open_model
from scaling.optimizers import pack_hyperparameters


def tokens_in(examples: list[Encoded]) -> int:
    return sum(len(each.sequences[0]) for each in examples)


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--model", default="openai-community/openai-gpt")
    parser.add_argument("--task", default="sst2", choices=["sst2", "cola", "sick", "rte"])
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--aux-weight", type=float, default=0.5)
    for name, default in {"steps": 3, "batch": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    batch, steps, task, base = options.batch, options.steps, load_task(options.task), open_model(options.model)
    settings = Finetuning(
        examples=max(50, steps) * batch,
        epochs=1,
        batch=batch,
        aux_weight=options.aux_weight,
        precision=options.precision,
    ).for_model(base.config, None)
    config = base.config.model_copy(update={"vocab": base.config.vocab + NEW_TOKENS})
    drawn, _ = draw_examples(Evaluation(task, Protocol(), str(options.data / "tasks")), settings)
    pool = encode(task, drawn, base.vocabulary, config.vocab, config.context)
    examples, ordered = pool[: steps * batch], sorted(pool, key=lambda each: len(each.sequences[0]))
    starts = ((np.arange(steps) + 0.5) / steps * len(pool) - batch / 2).astype(int)
    grouped = [each for start in starts for each in ordered[start : start + batch]]

    training = Training(base, config, task, examples, settings, Execution())
    (rate,), trainer = settings.rate, training.trainer
    state = training.first_state(optimizer := settings.optimizer_at(rate, config))
    hyperparameters = pack_hyperparameters(optimizer, 1)

    def ours(steps: int) -> float:
        nonlocal state
        start = time.perf_counter()
        for step in range(steps):
            state, _ = trainer.step(state, training.batch(step), hyperparameters, trainer.request(0))
        jax.block_until_ready(state)
        return time.perf_counter() - start

    title = f"{options.model} on {options.task}, {tokens_in(examples) / len(examples):.1f} tokens an example"
    title += f"; our first step took {ours(1):.1f} s"
    recipe = settings.model_dump() | {"model": options.model, "rate": rate, "classes": len(task.classes)}
    with timing.peer(options.peer, "finetune_peer.py", json.dumps(recipe)) as ask:

        def theirs(given: list[Encoded]) -> float:
            seconds = ask([{"input_ids": each.sequences[0].tolist(), "label": int(each.label)} for each in given])
            return len(examples) / seconds * tokens_in(given) / tokens_in(examples)

        theirs(ordered[:batch])
        sides = {
            "scaling": lambda: len(examples) / ours(steps),
            "Trainer, dynamic padding": lambda: theirs(examples),
            "Trainer, also grouped": lambda: theirs(grouped),
        }
        timing.show(title, timing.take_turns(sides, options.rounds), "examples/s")


if __name__ == "__main__":
    main()
