"""One fine-tune, from wherever it stands to its scores."""

import dataclasses
import functools
import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from scaling.config import Execution
from scaling.devices import hosts
from scaling.devices.backend import use_compilation_cache
from scaling.errors import Diverged, InputError
from scaling.evaluate.evaluation import Evaluation
from scaling.evaluate.metrics import METRICS, estimate
from scaling.evaluate.protocol import Protocol, Result
from scaling.evaluate.task import Task, load_task
from scaling.finetuning.examples import NEW_TOKENS, Example, encode, to_example
from scaling.finetuning.options import Finetuning
from scaling.finetuning.predictor import FinetunedModel
from scaling.finetuning.training import Training
from scaling.finetuning.trials import FinetuneFolder, Trial
from scaling.hub.loading import open_model
from scaling.hub.trained import describe_model
from scaling.inference.language_model import LanguageModel
from scaling.inference.scoring import Span, score_spans
from scaling.inference.stored import StoredModel
from scaling.io import storage
from scaling.io.numbers import fold
from scaling.io.settings import digest_of, validate
from scaling.runs import provenance
from scaling.runs.life_cycle import carry_out
from scaling.runs.records import Record
from scaling.spec.counts import count_parameters

log = logging.getLogger(__name__)


def draw_examples(evaluation: Evaluation, settings: Finetuning) -> tuple[list[Example], list[Example]]:
    """Those to train on and those that select a learning rate, both from the training split."""
    task, dataset = evaluation.task, evaluation.dataset
    rows = list(dataset.rows(split := dataset.training_split()))
    order = np.random.default_rng([settings.seed, 0]).permutation(len(rows))[: settings.examples]
    examples = [to_example(task, rows[number]) for number in order]
    held_out = math.ceil(settings.held_out * len(examples)) if len(settings.rate) > 1 else 0
    if len(examples) <= held_out:
        raise InputError(f"the split {split} of {dataset.place} leaves no example to train on")
    return examples[held_out:], examples[:held_out]


def _count_seen(items: Sequence[Example], trained: Sequence[Example]) -> int:
    """How many of the items are training examples too, under whatever spacing or order of choices."""

    def plain(example: Example) -> frozenset[tuple[str, ...]]:
        return frozenset(tuple("".join(fold(text).split()) for text in texts) for texts in example.texts)

    seen = set(map(plain, trained))
    return sum(plain(item) in seen for item in items)


class _Finetune:
    """Reads and checks all the data when it is made."""

    def __init__(
        self, base: StoredModel, evaluation: Evaluation, out: FinetuneFolder, settings: Finetuning, execution: Execution
    ) -> None:
        self.base, self.evaluation, self.out, self.asked, self.execution = base, evaluation, out, settings, execution
        self.settings = settings = settings.for_model(base.config, base.optimizer)
        self.task = task = evaluation.task
        self.items = [to_example(task, row) for row in evaluation.rows[: len(evaluation.items)]]
        self.trained, self.held_out = draw_examples(evaluation, settings)
        self.config = base.config.model_copy(update={"vocab": base.config.vocab + NEW_TOKENS * bool(task.choices)})
        # A target ends with the end-of-text token. GPT-1 has none, and gets the one that parts its paragraphs.
        ends = base.vocabulary.ends or (base.vocabulary.start,)
        self.vocabulary = dataclasses.replace(base.vocabulary, ends=ends, answers_apart=not task.choices)
        self.longest = min(settings.max_tokens or base.config.context, base.config.context)
        self.code = provenance.of_model(self.config, provenance.FINETUNING, parts=settings.parts)
        self.name = base.name + (" (from scratch)" if settings.from_scratch else "")

    def description(self) -> Record:
        task = self.task.model_dump(mode="json", exclude={"data"})
        return {
            "base": {"name": self.base.name, "step": self.base.step},
            "model": describe_model(
                f"{self.name} tuned on {self.task.name}", self.config, self.vocabulary, self.base.declared
            ),
            "task": task,
            "settings": self.settings.model_dump(mode="json"),
            "max_tokens": self.longest,
            "digests": {
                "base": self.base.digest,
                "tokenizer": self.vocabulary.tokenizer.digest,
                "task": digest_of(task),
                "settings": self.settings.digest(),
                "training": digest_of([self.trained, self.held_out]),
                "items": digest_of(self.items),
            },
            "code": self.code.record(),
        }

    def _open(self, trial: int) -> FinetunedModel:
        return FinetunedModel(self.out.path, mesh=self.execution.mesh, trial=trial)

    def _held_out_scores(self, trial: int) -> dict[str, float]:
        """In the order in which they decide. More is better."""
        tuned, task = self._open(trial), self.task
        if not task.choices:
            spans = [Span(each.sequences[0], each.start) for each in tuned.encode(self.held_out)]
            scores = score_spans(tuned.language_model.runner, spans)
            return {"logprob": float(np.mean([score.logprob for score in scores]))}
        records = tuned.records(self.held_out)
        return {name: estimate(METRICS[task.kind][name], [records]).value for name in task.measured}

    def _try(self, training: Training, number: int, rates: Sequence[float], claim: int) -> Record:
        steps, rate = training.batches.steps, rates[number]
        trial = Trial(self.out.file("trials", str(number)), self.out, number * steps, len(rates) * steps)
        if result := hosts.from_leader(trial.result):
            return {key: value for key, value in result.items() if key != "version"}
        try:
            training.run(f"{self.name}, {self.task.name}, learning rate {rate:g}", rate, trial, claim)
            result = {"status": "done", "held_out": self._held_out_scores(number) if self.held_out else {}}
        except Diverged as error:
            result = {"status": "diverged", "reason": f"with the learning rate {rate:g}, {error}"}
        seconds = max([row["seconds"] for row in hosts.from_leader(trial.metrics)], default=0)
        result |= {"rate": rate, "seconds": seconds}
        hosts.from_leader(functools.partial(trial.finish, result))
        return result

    def _score(self, trial: int) -> Result:
        tuned, evaluation = self._open(trial), self.evaluation
        if self.task.choices:
            records = tuned.records(self.items)
            lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            hosts.from_leader(lambda: storage.write_bytes(self.out.file("items.jsonl"), lines.encode()))
            result = evaluation.summarize(tuned.language_model, 0, [self.out.path], [records])
            if not self.task.values and len({np.argmax(record["logprobs"]) for record in records}) == 1 < len(records):
                log.warning("%s gives every item of %s the same answer: it has learnt little.", self.name, result.task)
        else:
            (result,) = evaluation.run(tuned.language_model, self.out.file("evaluations"))
        params = count_parameters(self.base.config).total
        protocol = digest_of([result.protocol_id, self.task.input_form, self.task.texts, self.asked.digest()])[:12]
        return dataclasses.replace(result, model=self.name, step=self.base.step, params=params, protocol_id=protocol)

    def run(self, claim: int) -> Record:
        task, settings, rates = self.task, self.settings, self.settings.rate
        encoded = encode(task, self.trained, self.vocabulary, self.config.vocab, self.longest)
        cut, seen = sum(bool(each.cut) for each in encoded), _count_seen(self.items, self.trained)
        if cut:
            log.warning("%d of %d training examples are cut to %d tokens.", cut, len(encoded), self.longest)
        if seen:
            log.warning("%d of the %d reported items are training examples too.", seen, len(self.items))
        training = Training(self.base, self.config, task, encoded, settings, self.execution)
        trials = [self._try(training, number, rates, claim) for number in range(len(rates))]
        if not (done := [number for number, trial in enumerate(trials) if trial["status"] == "done"]):
            return {"status": "diverged", "reason": "; ".join(trial["reason"] for trial in trials), "trials": trials}
        best = max(done, key=lambda number: list(trials[number]["held_out"].values()))
        return {
            "status": "done",
            "result": self._score(best).to_json(),
            "form": task.input_form,
            "trial": best,
            "rate": rates[best],
            "trials": trials,
            "examples": len(encoded),
            "held_out": len(self.held_out),
            "examples_cut": cut,
            "items_seen": seen,
            "steps": training.batches.steps,
            "tokens": training.batches.tokens,
            "layout": training.placement.record(),
        }

    def keep_sources(self) -> None:
        self.base.vocabulary.tokenizer.save(self.out.path)
        self.out.keep_plugins([*self.config.parts, *self.settings.parts])

    def clean_up(self, outcome: Record) -> None:
        for number in range(len(outcome["trials"])):
            if number != outcome.get("trial"):
                storage.remove(self.out.file("trials", str(number), "checkpoints"))


def finetune(
    model: storage.PathLike | StoredModel,
    task: storage.PathLike | Task,
    out: storage.PathLike,
    *,
    data: storage.PathLike | None = None,
    limit: int | None = None,
    settings: Finetuning | Mapping[str, Any] | None = None,
    execution: Execution | Mapping[str, Any] | None = None,
    step: int | None = None,
) -> Result:
    """Tunes `model` on the task's training split, saves it in `out`, and scores the first `limit` reported items.

    Every process of a job calls it. It does only what `out` lacks, and raises `Diverged` if every trial does.
    """
    hosts.connect()
    use_compilation_cache()
    settings = validate(Finetuning, settings or {}, "finetune")
    execution = validate(Execution, execution or {}, "execution")
    task = task if isinstance(task, Task) else load_task(task)
    if task.text:
        raise InputError(f"the task {task.name} scores whole texts; fine-tuning needs `choices` or a `target`")
    protocol = validate(Protocol, {"limit": limit}, "finetune")
    evaluation = Evaluation(task, protocol, None if data is None else storage.absolute(data))
    base = model if isinstance(model, StoredModel) else open_model(model, step)
    evaluation.check(LanguageModel(base, mesh=execution.mesh))
    folder = FinetuneFolder(storage.absolute(out))
    work = _Finetune(base, evaluation, folder, settings, execution)
    hosts.from_leader(lambda: folder.begin(work.description(), work.code))
    if hosts.from_leader(folder.result) is None:
        carry_out(folder, settings.precision, work.keep_sources, work.run, work.clean_up)
    outcome = hosts.from_leader(folder.result) or {}
    if outcome["status"] != "done":
        raise Diverged(f"the fine-tune in {folder.path} diverged: {outcome['reason']}. Give a lower learning rate")
    return Result(**outcome["result"])
