"""The loss of each form against the paper's equations in float64, a sequence at a time and with no padding."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from scaling.config import UNSCORED
from scaling.devices.backend import Backend
from scaling.devices.mesh import make_mesh
from scaling.evaluate import Task
from scaling.evaluate.rows import Row
from scaling.finetuning.examples import encode, to_example
from scaling.finetuning.packed_batches import ABSENT, Batches, Costs, Packed
from scaling.finetuning.sharding import place
from scaling.finetuning.task_head import TaskObjective, with_head
from scaling.inference.text import Vocabulary
from scaling.model import Model
from scaling.model.packing import Dropout, drop
from scaling.spec.shapes import build_model
from scaling.train.step import Trainer
from tests.inference.tiny import encode as tokens_of
from tests.inference.tiny import tokenizer
from tests.model.test_decoder import reference
from tests.support import ADAMW, mesh_config, prose

START, DELIMITER, EXTRACT = 300, 301, 302
CLASSES = {"prompt": "{{a}}", "choices": ["x", "y", "z"], "label": "{{label}}"}
PAIR = CLASSES | {"texts": ["{{a}}", "{{b}}"]}
TASKS = {
    "classification": ("gpt1", CLASSES),
    "entailment": ("gpt3", PAIR),
    "similarity": ("modern", PAIR | {"form": "similarity"}),
    "score": ("gpt2", PAIR | {"form": "similarity", "values": [0, 1, 5]}),
    "multiple_choice": ("gpt1", CLASSES | {"choices": "{{options}}"}),
    "generation": ("modern", {"prompt": "{{a}}", "target": "{{b}}"}),
}
texts = st.lists(st.sampled_from(prose(1)[0].split()[:40]), min_size=1, max_size=2).map(" ".join)
rows = st.fixed_dictionaries(
    {"a": texts, "b": texts, "options": st.lists(texts, min_size=2, max_size=3), "label": st.integers(0, 1)}
)
few = settings(max_examples=3, phases=[Phase.generate])


class Case:
    def __init__(self, form, aux_weight, mesh=(1, 1, 1), dropout=0):
        preset, keys = TASKS[form]
        self.form, self.aux_weight, self.task = form, aux_weight, Task(name=form, **keys)
        changes = {"gpt3": {"window": 3}, "modern": {"kv_heads": 2}}.get(preset, {})
        self.config = build_model(preset, width=16, layers=2, heads=4, vocab=303, context=40, **changes)
        model, objective = (
            Model(self.config, Backend("cpu", "float32")),
            TaskObjective.of(self.task, aux_weight, dropout),
        )
        self.trainer, generator = (
            Trainer(model, ADAMW, make_mesh(mesh_config(*mesh)), objective),
            np.random.default_rng(0),
        )
        self.params = {
            name: np.float32(name.endswith("gain") + generator.normal(0, 0.25, shape))
            for name, (shape, _) in objective.parameters(model).items()
        }

    def ours(self, rows, shards):
        """However the rows are packed, they are then padded to one shape with any tokens, so this compiles once."""
        examples = [to_example(self.task, Row("", 1, row)) for row in rows]
        encoded = encode(self.task, examples, Vocabulary.of_run(tokenizer()), 303, 40)
        packed = Batches(encoded, len(rows), 1, 0, Costs(shards, 10**6, 0)).packed(0, 8)
        shapes = [(8, 256)] * 5 + [(8, 4, 3), (8, 4)]
        padded = [
            np.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)], constant_values=fill)
            for x, shape, fill in zip(packed, shapes, (EXTRACT, 0, 7, 1, UNSCORED, ABSENT, 1), strict=True)
        ]
        if self.form != "multiple_choice":
            padded[5] = padded[5][..., : packed.extracts.shape[-1]]
        metrics, gradients = self.trainer.gradients(self.params, place(Packed(*padded), self.trainer.mesh, 2))
        return jax.device_get((metrics["loss"], gradients))

    def expected(self, params, rows):
        def run(tokens, first=1):
            positions = {"positions": params["positions"][: len(tokens)]} if "positions" in params else {}
            states = reference(self.config, params | positions, tokens)
            logits = states @ params["embedding" if self.config.tied else "head"].T
            language.extend(
                np.logaddexp.reduce(logits[i - 1]) - logits[i - 1, tokens[i]] for i in range(first, len(tokens))
            )
            return states[-1]

        def extract(a, b=None):
            return run([START, *tokens_of(a), *([DELIMITER, *tokens_of(b)] if b else []), EXTRACT])

        def head(state):
            return state @ params["task_head"] + params["task_bias"]

        language, task = [], []
        for row in rows:
            a, b, label = row["a"], row["b"], row["label"]
            if self.form == "generation":
                run([*tokens_of(f"{a} {b}"), tokenizer().separator], first=len(tokens_of(a)))
                continue
            if self.form == "multiple_choice":
                logits = np.array([head(extract(a, f" {option}"))[0] for option in row["options"]])
            elif self.form in ("similarity", "score"):
                logits = head(extract(a, b) + extract(b, a))
            else:
                logits = head(extract(a, b if self.form == "entailment" else None))
            if self.form == "score":
                task.append((logits[0] - (label - 2) / np.std([0, 1, 5])) ** 2)
            else:
                task.append(np.logaddexp.reduce(logits) - logits[label])
        return np.mean(task) + self.aux_weight * np.mean(language) if task else np.mean(language)


case = functools.cache(Case)


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-5)
    for name, gradient in expected[1].items():
        np.testing.assert_allclose(found[1][name], gradient, rtol=1e-3, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("form", "aux_weight"), [(form, weight) for form in TASKS for weight in (0, 0.5) if weight or form != "generation"]
)
@few
@given(rows=st.lists(rows, min_size=2, max_size=3))
def test_loss_and_gradients_follow_the_paper_whatever_the_padding(form, aux_weight, rows):
    tuned = case(form, aux_weight)
    loss, gradients = tuned.ours(rows, shards=1)
    assert_same(tuned.ours(rows, shards=8), (loss, gradients))
    params = {name: x.astype(float) for name, x in tuned.params.items()}
    exact = tuned.expected(params, rows)
    assert loss == pytest.approx(exact, rel=1e-5)
    # Each parameter's gradient, along a random direction, against a difference of the reference.
    generator = np.random.default_rng(1)
    for name, gradient in gradients.items():
        direction = generator.normal(size=gradient.shape)
        slope = (tuned.expected(params | {name: params[name] + 1e-8 * direction}, rows) - exact) / 1e-8
        assert (gradient * direction).sum() == pytest.approx(
            slope, abs=1e-4 * float(np.linalg.norm(gradient)) + 1e-5
        ), name


@pytest.mark.parametrize("form", ["similarity", "score", "multiple_choice"])
@few
@given(rows=st.lists(rows, min_size=2, max_size=3))
def test_the_order_of_texts_and_of_choices_is_of_no_account(form, rows):
    def swapped(row):
        if form != "multiple_choice":
            return row | {"a": row["b"], "b": row["a"]}
        return row | {"options": row["options"][::-1], "label": len(row["options"]) - 1 - row["label"]}

    assert_same(case(form, 0.5).ours(list(map(swapped, rows)), 2), case(form, 0.5).ours(rows, 2))


def test_dropout_is_the_same_on_any_mesh_and_with_any_packing():
    rows = [{"a": "ab " * n, "options": ["c", "de f", "g"][: 2 + n % 2], "label": n % 2} for n in (1, 2, 3, 4)]
    alone, sharded = (Case("multiple_choice", 0.5, mesh, dropout=0.3) for mesh in ((1, 1, 1), (2, 2, 2)))
    expected = alone.ours(rows, 1)
    assert_same(sharded.ours(rows, 8), expected)
    assert abs(expected[0] - case("multiple_choice", 0.5).ours(rows, 1)[0]) > 1e-2


def test_dropout_keeps_the_mean_and_draws_each_entry_anew():
    dropout = Dropout(0.1, np.arange(400, dtype=np.uint32)[None])
    first, second = (np.asarray(drop(np.ones((1, 400, 500), np.float32), dropout, site))[0] for site in (0, 1))
    assert np.unique(first) == pytest.approx([0, 1 / 0.9])
    assert first.mean() == pytest.approx(1, abs=3e-3)
    for a, b in (
        (first, second),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
        (first[1:, :-1], first[:-1, 1:]),
    ):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01


def test_new_tokens_take_no_more_probability_than_old_ones():
    """As in GPT-2, all the logits are far below zero."""
    model, generator = case("score", 0.5).trainer.model, np.random.default_rng(0)
    table, state = generator.normal(1, 0.1, (300, 16)), np.full(16, -6.0)
    grown = with_head(model, {"embedding": table}, TaskObjective(2).draws(model, 0))["embedding"]
    assert np.allclose(grown[:300], table)
    assert jax.nn.softmax(grown @ state)[300:].sum() < 0.01
