"""A fine-tuned model, opened from its folder: what it makes of examples, and its predictions on a user's rows."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array

from scaling.devices import hosts
from scaling.devices.backend import use_compilation_cache
from scaling.devices.mesh import abstract_params, ways
from scaling.errors import InputError
from scaling.evaluate.generation import write_answers
from scaling.evaluate.prompts import fit_prompts
from scaling.evaluate.rows import table_rows
from scaling.evaluate.task import Task
from scaling.evaluate.templates import Template, is_template
from scaling.finetuning.examples import Encoded, Example, encode, to_example
from scaling.finetuning.packed_batches import Batches, Packed
from scaling.finetuning.sharding import costs_for, place
from scaling.finetuning.task_head import TaskObjective
from scaling.hub.trained import FINETUNE_RECORD, open_finetuned
from scaling.inference.language_model import LanguageModel, MeshLike
from scaling.inference.runner import compile_on
from scaling.inference.scoring import check_numbers
from scaling.io import storage
from scaling.io.progress import progress_bar
from scaling.io.settings import validate
from scaling.model import Model, Params
from scaling.runs.records import Record, RunFolder

log = logging.getLogger(__name__)
type Rows = storage.PathLike | pd.DataFrame | Sequence[Mapping[str, Any]]


def _logits(model: Model, params: Params, rows: Packed, *, objective: TaskObjective) -> Array:
    return objective.forward(model, params, rows)[1]


class FinetunedModel:
    def __init__(
        self, folder: storage.PathLike, dtype: str = "float32", mesh: MeshLike = None, trial: int | None = None
    ) -> None:
        run = RunFolder(storage.absolute(folder))
        self.language_model = LanguageModel(open_finetuned(run, trial), dtype, mesh)
        description = storage.read_json(run.file(FINETUNE_RECORD))
        self.task, self.longest = (
            validate(Task, description["task"], run.file(FINETUNE_RECORD)),
            description["max_tokens"],
        )
        if "answers_apart" not in description["model"] and is_template(text := self.task.description):
            # Up to 0.3.0 a description was not filled in, so the model learnt it as it was typed.
            self.task = self.task.model_copy(update={"description": f"{{% raw %}}{text}{{% endraw %}}"})
        self._objective = TaskObjective.of(self.task)
        self._model = Model(self.language_model.config, self.language_model.backend)

    @functools.cached_property
    def _params(self) -> Params:
        like = abstract_params(self._objective.parameters(self._model), self.language_model.mesh)
        return self.language_model.stored.read(like)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        return encode(self.task, examples, self.language_model.vocabulary, self._model.config.vocab, self.longest)

    def logits(self, encoded: Sequence[Encoded]) -> list[np.ndarray]:
        """For each example, of its classes or its choices; or its one score, in the units of `Encoded.label`."""
        model, mesh = self._model, self.language_model.mesh
        shards, mean_length = ways("batch", mesh), np.mean([sum(map(len, each.sequences)) for each in encoded])
        size = shards * max(1, int((2048 if model.backend.platform == "cpu" else 16384) / mean_length))
        batches = Batches(encoded, size, 1, 0, costs_for(model.config, shards))
        forward = compile_on(_logits, model, mesh, to_host=True, static_argnames="objective")
        found: dict[int, np.ndarray] = {}
        with progress_bar(self.task.name, len(encoded), "items") as progress:
            for step in range(batches.steps):
                rows = place(batches.packed(step, batches.rows), mesh)
                logits = jax.device_get(forward(self._params, rows, objective=self._objective)).astype(float)
                check_numbers(np.where(np.isfinite(logits), 0, np.nan))
                found |= {number: logits[row, slot] for number, row, slot in batches.places(step)}
                progress.advance(len(found) - progress.completed)
        # A row with fewer choices than the others has logits to spare.
        counts = [len(each.sequences) if self._objective.across_sequences else None for each in encoded]
        return [found[number][:count] for number, count in enumerate(counts)]

    def records(self, examples: Sequence[Example]) -> list[Record]:
        """What the head makes of each example, in the form that the metrics read."""
        encoded, values, records = self.encode(examples), self.task.values, []
        for (item, texts), each, logits in zip(examples, encoded, self.logits(encoded), strict=True):
            record: Record = {"row": item.row, "texts": texts, "cut": each.cut}
            if values:
                record |= {"score": item.score, "predicted": float(np.mean(values) + np.std(values) * logits[0])}
            else:
                logprobs = (logits - np.logaddexp.reduce(logits)).tolist()
                # To the metrics an answer is then one token, of a vocabulary that holds only the answers.
                counts = {"tokens": [1] * len(logprobs), "vocab": len(logprobs)}
                record |= {"answers": item.answers, "label": item.label, "logprobs": logprobs, **counts}
            records.append(record)
        return records

    def _generate(self, examples: Sequence[Example]) -> list[Record]:
        model, items = self.language_model, [example.item for example in examples]
        task = self.task.model_copy(update={"metrics": ("exact_match",)})  # one that leaves room to write
        prompts = fit_prompts(task, items, [[]] * len(items), model.vocabulary, model.config.context)
        with progress_bar(task.name, len(items), "items") as progress:
            written = write_answers(model, task, prompts, progress.advance)
        return [{"prediction": new.text.strip(), "cut": old.cut} for old, new in zip(prompts, written, strict=True)]

    def _prediction(self, record: Record) -> Record:
        if self.task.values:
            return {"prediction": record["predicted"], "cut": record["cut"]}
        task, chances, best = self.task, np.exp(record["logprobs"]), int(np.argmax(record["logprobs"]))
        names = [answer.strip() for answer in record["answers"]]
        # The data's own names for the classes say more than the words that a prompt needs.
        if task.classes and len(task.labels) == len(names) and not any("{" in name for name in task.labels):
            names = list(task.labels)
        each = names if task.input_form != "multiple_choice" else range(len(names))
        probabilities = {f"p_{name}": chance for name, chance in zip(each, chances, strict=True)}
        return {"prediction": names[best], "choice": best, "cut": record["cut"], **probabilities}

    def predict(self, rows: Rows) -> pd.DataFrame:
        """A row for each of `rows`: a table's file, a data frame, or dictionaries. They need no label."""
        task = self.task
        sources = [*(task.texts or [task.prompt or ""]), *task.choices, *(task.target if task.choices else ())]
        sources += [task.description] if is_template(task.description) and not task.choices else []
        fields = sorted({field for source in sources for field in Template.of(source).fields})
        source = os.fspath(rows) if isinstance(rows, str | os.PathLike) else pd.DataFrame(rows)
        if not (read := list(table_rows(source, set(fields)))):
            raise InputError(f"{source if isinstance(source, str) else 'the table'} has no rows to predict on")
        examples = [to_example(task, row, labelled=False) for row in read]
        found = list(map(self._prediction, self.records(examples))) if task.choices else self._generate(examples)
        if cut := sum(bool(each["cut"]) for each in found):
            log.warning("%d of %d rows were too long, and were cut.", cut, len(found))
        return pd.DataFrame(
            {"row": row.number} | {field: row.fields[field] for field in fields if field in row.fields} | each
            for row, each in zip(read, found, strict=True)
        )


def load_tuned(folder: storage.PathLike, dtype: str = "float32", *, mesh: MeshLike = None) -> FinetunedModel:
    """Opens the folder of a finished fine-tune. `dtype` and `mesh` are as in `load`."""
    hosts.connect()
    use_compilation_cache()
    return FinetunedModel(folder, dtype, mesh)
