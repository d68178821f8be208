"""Which examples share a step, and how they are packed into rows of one or two shapes with next to no padding.

The first follows from the examples and the seed alone. The second suits the machine, and changes no result.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from scaling.config import UNSCORED
from scaling.finetuning.examples import Encoded

ABSENT = -1
Steps = Int[np.ndarray, "steps batch"]


class Packed(NamedTuple):
    """All the sequences of an example lie in one row."""

    tokens: Any  # [rows, time]
    positions: Any  # [rows, time]
    seeds: Any  # [rows, time], of each token's dropout
    predictors: Any  # [rows, predictions]: where the tokens lie whose successors are scored
    targets: Any  # [rows, predictions]: those successors, or UNSCORED
    extracts: Any  # [rows, examples, sequences]: where each sequence's last token lies, or ABSENT
    labels: Any  # [rows, examples]


def deal(lengths: np.ndarray, batch: int, generator: np.random.Generator) -> Steps:
    """One epoch. The examples are grouped by length, and each batch gets one of each group, the longest going to the
    batch with the fewest tokens so far. So the batches are alike in size, and none has short or long examples only.
    """
    steps = -(-len(lengths) // batch)
    order = np.argsort(-lengths * generator.uniform(0.9, 1.1, len(lengths)), kind="stable")
    dealt, totals = np.full((steps, batch), ABSENT), np.zeros(steps, int)
    for column, start in enumerate(range(0, len(lengths), steps)):
        group = order[start : start + steps]
        group = group[np.argsort(-lengths[group], kind="stable")]
        takers = np.argsort(totals, kind="stable")[: len(group)]
        dealt[takers, column] = group
        totals[takers] += lengths[group]
    return generator.permutation(dealt)


def _fill_rows(lengths: Steps, rows: int) -> Steps:
    """Each example's row: the longest goes first, each into the emptiest."""
    steps, loads, row_of = np.arange(len(lengths)), np.zeros((len(lengths), rows), int), np.zeros_like(lengths)
    for columns in np.argsort(-lengths, axis=1, kind="stable").T:
        row_of[steps, columns] = emptiest = loads.argmin(1)
        loads[steps, emptiest] += lengths[steps, columns]
    return row_of


def _fullest(amounts: Steps, row_of: Steps) -> Int[np.ndarray, " steps"]:
    loads = np.zeros((len(amounts), row_of.max() + 1), int)
    np.add.at(loads, (np.arange(len(amounts))[:, None], row_of), amounts)
    return loads.max(1)


class Costs(NamedTuple):
    """What the choice of a shape weighs."""

    shards: int  # the rows are a multiple of this
    width: int  # of the model; a token in a row twice as long as this takes about double the time
    compile_tokens: float  # as many take as long as compiling one more shape
    shares_rows: bool = True  # False if each sequence is run by itself, at the length of its row


class Batches:
    def __init__(self, examples: Sequence[Encoded], batch: int, epochs: int, seed: int, costs: Costs) -> None:
        self.examples, self.seed, self._sequences = examples, seed, max(len(each.sequences) for each in examples)
        lengths = np.array([sum(map(len, each.sequences)) for each in examples])
        predictions = lengths - [each.start * len(each.sequences) for each in examples]
        generator, batch = np.random.default_rng([seed, 1]), min(batch, len(examples))
        self.members = np.concatenate([deal(lengths, batch, generator) for _ in range(epochs)])
        self.steps, self.tokens = len(self.members), int(lengths.sum()) * epochs
        amounts = [
            np.where(self.members == ABSENT, 0, x[self.members]) for x in (lengths, predictions, np.ones_like(lengths))
        ]

        def weigh(rows: int) -> tuple[float, int, int]:
            """The least cost with so many rows, and the row length up to which steps then take the narrow shape."""
            needs = np.sort(_fullest(amounts[0], _fill_rows(amounts[0], rows)))
            each, narrow = rows * needs * (1 + needs / (2 * costs.width)), np.arange(1, self.steps + 1)
            totals = narrow * each + (self.steps - narrow) * each[-1] + costs.compile_tokens * (needs < needs[-1])
            return totals.min(), rows, needs[totals.argmin()]

        # Numbers with many divisors, so that the rows split into micro-batches of a good size.
        counts = {costs.shards * (odd << power) for odd in (1, 3) for power in range(batch.bit_length())}
        counts = counts if costs.shares_rows else {costs.shards * -(-batch // costs.shards)}
        _, self.rows, narrow = min(weigh(rows) for rows in counts if rows < 2 * batch or rows == min(counts))
        self._row_of = _fill_rows(amounts[0], self.rows)
        needs = np.stack([_fullest(x, self._row_of) for x in amounts], 1)
        self._shapes = np.where(needs[:, :1] <= narrow, needs[needs[:, 0] <= narrow].max(0), needs.max(0))
        self._shapes[:, 0] += -self._shapes[:, 0] % 4
        self.longest_row = int(self._shapes[:, 0].max())

    def places(self, step: int) -> list[tuple[int, int, int]]:
        """The number, row and slot of each of the step's examples."""
        rows = self._row_of[step].tolist()
        members = [(number, row) for number, row in zip(self.members[step].tolist(), rows, strict=True) if number >= 0]
        return [(number, row, rows[:column].count(row)) for column, (number, row) in enumerate(members)]

    def packed(self, step: int, rows: int) -> Packed:
        """`rows` is at least `self.rows`; the others stay empty."""
        time, predictions, slots = self._shapes[step]
        batch = Packed(
            tokens=np.zeros((rows, time), np.int32),
            positions=np.zeros((rows, time), np.int32),
            seeds=np.zeros((rows, time), np.uint32),
            predictors=np.zeros((rows, predictions), np.int32),
            targets=np.full((rows, predictions), UNSCORED, np.int32),
            extracts=np.full((rows, slots, self._sequences), ABSENT, np.int32),
            labels=np.zeros((rows, slots), np.float32),
        )
        generator, used, scored = np.random.default_rng([self.seed, 2, step]), [0] * rows, [0] * rows
        for number, row, slot in self.places(step):
            example = self.examples[number]
            batch.labels[row, slot] = example.label
            for index, tokens in enumerate(example.sequences):
                positions, targets = np.arange(len(tokens)), tokens[example.start :]
                at, among = used[row] + positions, scored[row] + np.arange(len(targets))
                batch.tokens[row, at], batch.positions[row, at] = tokens, positions
                batch.seeds[row, at] = generator.integers(2**32, size=len(tokens))
                batch.predictors[row, among], batch.targets[row, among] = at[example.start - 1 : -1], targets
                batch.extracts[row, slot, index] = at[-1]
                used[row] += len(tokens)
                scored[row] += len(targets)
        return batch
