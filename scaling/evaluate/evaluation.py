"""Evaluates models on one task. Items are scored and saved in blocks, so that an interrupted evaluation resumes."""

import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from scaling.devices import hosts
from scaling.errors import Damaged, InputError
from scaling.evaluate.generation import check_stops, is_reachable, matches, write_answers
from scaling.evaluate.items import Item, ScoredText, to_documents, to_item
from scaling.evaluate.metrics import METRICS, Record, estimate, expected_score, winners
from scaling.evaluate.prompts import Prompt, draw_shots, fit_prompts
from scaling.evaluate.protocol import Protocol, Result
from scaling.evaluate.rows import Dataset
from scaling.evaluate.task import Task
from scaling.evaluate.templates import field_name
from scaling.inference import LanguageModel, Span
from scaling.inference.scoring import score_spans, windows
from scaling.io import storage
from scaling.io.progress import progress_bar
from scaling.io.settings import digest_of
from scaling.runs import provenance

log = logging.getLogger(__name__)

VERSION = 1
_BLOCK_ITEMS, _BLOCK_TOKENS = 256, 2**15  # on one CPU, about a minute of a small model's work
Advance = Callable[[float], None]


def _resume(
    folder: str, about: Record, count: int, block: int, work: Callable[[slice, Advance], list[Record]]
) -> list[Record]:
    def read() -> list[Record]:
        storage.write_json(storage.join(folder, "evaluation.json"), about)
        records: list[Record] = []
        while storage.exists(path := storage.join(folder, f"items-{len(records):06}.jsonl")):
            try:
                saved = [json.loads(line) for line in storage.read_bytes(path).splitlines()]
            except ValueError:
                saved = []
            if not saved or not all(isinstance(record, dict) and "row" in record for record in saved):
                raise Damaged(f"{path} is damaged. Remove it to have its items scored again.")
            records += saved
        return records

    records = hosts.from_leader(read)
    with progress_bar(f"{about['task']}, {about['shots']} shots", count, "items", len(records)) as progress:
        while (start := len(records)) < count:
            records += work(slice(start, start + block), progress.advance)
            lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records[start:])
            path = storage.join(folder, f"items-{start:06}.jsonl")
            hosts.from_leader(functools.partial(storage.write_bytes, path, lines.encode()))
    return records


def _answer(
    model: LanguageModel, task: Task, items: Sequence[Item], prompts: list[Prompt], advance: Advance
) -> list[Record]:
    spans = [span for prompt in prompts for span in prompt.spans]
    share, unknown = 0.5 if task.generates else 1, model.tokenizer.unknown
    scores = iter(score_spans(model.runner, spans, lambda done: advance(done * share * len(items) / len(spans))))
    records: list[Record] = []
    for item, prompt in zip(items, prompts, strict=True):
        logprobs, is_greedy = zip(*itertools.islice(scores, len(prompt.spans)), strict=True)
        records.append(
            {
                "row": item.row,
                "prompt": prompt.texts[0] if len(set(prompt.texts)) == 1 else prompt.texts,
                "answers": item.answers,
                "label": item.label,
                "logprobs": logprobs,
                "is_greedy": [
                    greedy and unknown not in span.tokens[span.start :]
                    for greedy, span in zip(is_greedy, prompt.spans, strict=True)
                ],
                "tokens": [len(span.tokens) - span.start for span in prompt.spans],
                "vocab": model.config.vocab,
                "shots": prompt.shots,
                "cut": prompt.cut,
            }
        )
        if task.values:
            records[-1] |= {"score": item.score, "predicted": expected_score(logprobs, task.values)}
    if task.generates:
        written = write_answers(model, task, prompts, lambda done: advance(done * share))
        for record, new, item, prompt in zip(records, written, items, prompts, strict=True):
            room = model.config.context + 1 - prompt.spans[0].start
            record |= {
                "generation": new.text,
                "finish": new.finish,
                "reachable": is_reachable(task, item, model.vocabulary, room),
                "matches": matches(task, new.text, record["answers"]),
            }
    return records


def _windows(model: LanguageModel, documents: Sequence[ScoredText], stride: int) -> list[tuple[Record, Span]]:
    """Splits documents into sliding windows, and assigns bytes and words to each in proportion to its tokens."""
    found = []
    spans = model.vocabulary.documents([document.text for document in documents])
    for number, (document, span) in enumerate(zip(documents, spans, strict=True)):
        if len(span.tokens) == span.start:
            raise InputError(f"the text in row {document.row} has no token to score")
        for window in windows(span, model.config.context, stride):
            tokens = len(window.tokens) - window.start
            share = tokens / (len(span.tokens) - span.start)
            counts = {"tokens": tokens, "bytes": share * document.bytes, "words": share * document.words}
            found.append(({"row": document.row, "document": number, **counts, "vocab": model.config.vocab}, window))
    return found


class Evaluation:
    """The constructor reads and checks all of the task's data, so that errors appear before any model is run."""

    def __init__(self, task: Task, protocol: Protocol, data: str | None = None) -> None:
        changes = {"split": protocol.split, "description": protocol.description}
        self.task = task = task.model_copy(update={key: value for key, value in changes.items() if value is not None})
        self.protocol, dataset = protocol, Dataset.find(task, data)
        self.shots = [0] if task.text else list(dict.fromkeys(protocol.shots))
        self.dataset, self.rows = dataset, (rows := list(dataset.rows(task.split)))
        if not rows:
            raise InputError(f"the split {task.split} of {dataset.place} is empty")
        for source in (task.prompt, task.label, task.text, *task.target, *task.texts):
            if source and source.isidentifier() and field_name(source) in rows[0].fields:
                raise InputError(
                    f"the task {task.name} has the plain word {source!r}; for the field, write {{{{{source}}}}}"
                )
        self.documents = list(to_documents(task, rows))[: protocol.limit] if task.text else []
        items = [] if task.text else [to_item(task, row) for row in rows]
        if {"f1", "mcc"} & set(task.metrics):
            for row, item in zip(rows, items, strict=True):
                if len(item.answers) != len(items[0].answers):
                    raise InputError(f"{row.where}: f1 and mcc need the same number of choices in every row")
        for row, item in zip(rows, items[: protocol.limit], strict=False):
            check_stops(task, item, row.where)
        self.items, pool, self.shots_from = items[: protocol.limit], items, task.split
        if any(self.shots) and task.shots_from != task.split:
            if dataset.has(task.shots_from):
                bare = task.model_copy(update={"description": ""})  # shots need not have the description's fields
                pool, self.shots_from = [to_item(bare, row) for row in dataset.rows(task.shots_from)], task.shots_from
            else:
                log.info("%s has no %s split, so shots are drawn from the other items.", dataset.place, task.shots_from)
        # lm-evaluation-harness draws one extra shot unless it scores a test split. We do too, to get the same prompts.
        spare = task.split != "test"
        self.drawn = {
            (count, seed): list(draw_shots(self.items, pool, count, seed, protocol.fixed_shots, spare))
            for count in self.shots
            for seed in self._seeds(count)
        }
        self._unknown_counts: dict[tuple, int] = {}  # for each tokenizer and context length that has passed `check`

    def _seeds(self, shots: int) -> list[int]:
        return list(dict.fromkeys(self.protocol.seeds))[: None if shots else 1]

    def _stride(self, model: LanguageModel) -> int | None:
        context = model.config.context
        if (stride := self.protocol.stride or context) > context:
            raise InputError(f"a stride of {stride} would skip tokens: the model's context is {context}")
        return stride if self.task.text else None

    def _count_unknown(self, model: LanguageModel) -> int:
        """Counts the items whose scored text has the unknown token, which is easy to predict whatever it stands for."""
        if (unknown := model.tokenizer.unknown) is None:
            return 0
        texts = [document.text for document in self.documents] or [" ".join(item.answers) for item in self.items]
        found = [tokens == unknown for tokens in model.tokenizer.encode(texts)]
        if 2 * sum(each.sum() for each in found) > sum(map(len, found)):
            raise InputError(
                f"the tokenizer of {model.stored.name} has no tokens for most of the text of {self.task.name}, "
                f"such as {texts[0]!r:.40}, so a score would mean nothing"
            )
        return sum(bool(each.any()) for each in found)

    def _check_reachable(self, model: LanguageModel, reachable: Iterable[bool]) -> None:
        if "exact_match" in self.task.measured and not any(reachable):
            raise InputError(
                f"{model.stored.name} can generate none of the correct answers of {self.task.name}, such as "
                f"{self.items[0].answers[0]!r:.60}. They must fit in `max_tokens` ({self.task.max_tokens}) and, after "
                f"their prompt, in its context ({model.config.context}). If its tokenizer changes their case or "
                "spacing, set `ignore_case` or `ignore`"
            )

    def check(self, model: LanguageModel) -> int:
        """Refuses a model that cannot be scored, without reading its weights. Returns `Result.unknown`."""
        tokenizer, context = model.tokenizer, model.config.context
        key = tokenizer.digest, tokenizer.separator, tokenizer.special_as_text, context
        if key not in self._unknown_counts:
            self._stride(model)
            unknown = self._count_unknown(model)
            self._check_reachable(model, (is_reachable(self.task, x, model.vocabulary, context) for x in self.items))
            self._unknown_counts[key] = unknown
        return self._unknown_counts[key]

    @functools.cached_property
    def items_id(self) -> str:
        """A hash of the questions and answers, independent of their file, order and row numbers."""
        scored: list[tuple] = [text[1:] for text in self.documents]
        scored += [(item.prompts, item.answers, item.label, item.score) for item in self.items]
        return digest_of(sorted(map(json.dumps, scored)))[:12]

    def _protocol_id(self, shots: int) -> str:
        task = self.task
        keys = {"description", "before_answer", "values"} | ({"between_shots"} if shots or task.description else set())
        keys |= {"stop", "max_tokens", "ignore", "ignore_case"} if task.generates else set()
        drawn = [[shot.solved for own in self.drawn[shots, seed] for shot in own] for seed in self._seeds(shots)]
        return digest_of([task.model_dump(include=keys), drawn, self.protocol.stride if task.text else None])[:12]

    def _records(self, model: LanguageModel, shots: int, seed: int, out: str) -> tuple[str, list[Record]]:
        task, context, drawn = self.task, model.config.context, self.drawn[shots, seed]
        stride = self._stride(model)
        about = {
            "version": VERSION,
            "model": model.stored.name,
            "step": model.stored.step,
            "task": task.name,
            "shots": shots,
            "stride": stride,
            "precision": model.backend.precision,
            "settings": task.model_dump(mode="json", exclude={"data"}),
            "digests": {
                "model": model.stored.digest,
                "items": digest_of([self.documents, self.items, drawn]),
                "code": digest_of(provenance.of_model(model.config, provenance.SCORING).digests),
            },
        }
        name = re.sub(r"[^\w.-]+", "_", task.name)
        folder = hosts.from_leader(lambda: storage.join(out, f"{name}-{shots}-shots-{digest_of(about)[:16]}"))
        parts = _windows(model, self.documents, stride) if stride else []

        def score_windows(block: slice, advance: Advance) -> list[Record]:
            scores = score_spans(model.runner, [window for _, window in parts[block]], advance)
            return [
                record
                | {"text": model.tokenizer.decode(window.tokens[window.start :].tolist()), "logprob": score.logprob}
                for (record, window), score in zip(parts[block], scores, strict=True)
            ]

        def answer(block: slice, advance: Advance) -> list[Record]:
            prompts = fit_prompts(task, self.items[block], drawn[block], model.vocabulary, context)
            return _answer(model, task, self.items[block], prompts, advance)

        size = model.mesh.size * (1 if model.backend.platform == "cpu" else 16)
        if task.text:
            return folder, _resume(folder, about, len(parts), size * max(1, _BLOCK_TOKENS // context), score_windows)
        return folder, _resume(folder, about, len(self.items), size * _BLOCK_ITEMS, answer)

    def _result(self, model: LanguageModel, shots: int, out: str) -> Result:
        folders, by_seed = zip(*(self._records(model, shots, seed, out) for seed in self._seeds(shots)), strict=True)
        return self.summarize(model, shots, folders, by_seed)

    def summarize(
        self, model: LanguageModel, shots: int, folders: Sequence[str], by_seed: Sequence[Sequence[Record]]
    ) -> Result:
        task, seeds = self.task, self._seeds(shots)
        estimates = {name: estimate(METRICS[task.kind][name], by_seed) for name in task.measured}
        used, cut = (np.array([[r.get(key, 0) for r in records] for records in by_seed]) for key in ("shots", "cut"))
        tied = [[task.kind == "choices" and winners(r["logprobs"]).max() < 1 for r in records] for records in by_seed]
        reachable = np.array([[record.get("reachable", True) for record in records] for records in by_seed])
        self._check_reachable(model, reachable.flat)
        return Result(
            model=model.stored.name,
            step=model.stored.step,
            params=model.parameters,
            task=task.name,
            split=task.split,
            shots=shots,
            metrics={name: found.value for name, found in estimates.items()},
            stderr={name: found.stderr for name, found in estimates.items()},
            chance={name: found.chance for name, found in estimates.items()},
            items=len(self.documents or self.items),
            shots_used=float(used.mean()),
            shortened=int((used < shots).any(0).sum()),
            cut=int(cut.any(0).sum()),
            shots_from=self.shots_from if shots else None,
            fixed_shots=self.protocol.fixed_shots,
            seeds=seeds if shots else [],
            stride=self._stride(model),
            dtype=model.backend.precision,
            saved=list(folders),
            ties=int(np.any(tied, 0).sum()),
            unreachable=int((~reachable).any(0).sum()),
            unknown=self.check(model),
            items_id=self.items_id,
            protocol_id=self._protocol_id(shots),
        )

    def run(self, model: LanguageModel, out: str) -> list[Result]:
        """Returns a result for each number of shots. Items that are already saved in `out` are not scored again."""
        self.check(model)
        return [self._result(model, shots, out) for shots in self.shots]
