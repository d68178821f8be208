"""Metrics. Each is a function of sums over the items' records, so one jackknife gives every standard error."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

Record = dict[str, Any]
Counts = Sequence[float] | np.ndarray
_TIE = 1e-6  # log-probabilities tie within this relative difference, which is about float32's precision
_HAN_AND_KANA = "\u3040-\u30ff\u3400-\u9fff"  # written without spaces


def _ratio(sums: np.ndarray) -> float:
    return sums[0] / sums[1]


class Metric(NamedTuple):
    counts: Callable[[Record], Counts]
    guessing: Callable[[Record], Counts]  # their expected values, if all choices or all tokens are equally likely
    value: Callable[[np.ndarray], float] = _ratio
    generates: bool = False
    always: bool = False  # reported even if the task does not list it


def _perplexity(sums: np.ndarray) -> float:
    return math.exp(min(700, -_ratio(sums)))


def _correct_index(record: Record) -> int:
    """The labelled choice, or the most likely of several correct answers."""
    return int(np.argmax(record["logprobs"])) if record["label"] is None else record["label"]


def _uniform_logprob(record: Record) -> float:
    return -record["tokens"][record["label"] or 0] * math.log(record["vocab"])


def _random_choice(record: Record) -> Counts:
    return 1 / len(record["answers"]), 1


def _never(record: Record) -> Counts:
    return 0, 1


def winners(scores: Sequence[float] | np.ndarray) -> np.ndarray:
    """Each choice's share of first place. Choices that tie to within rounding share it equally."""
    best = np.asarray(scores) >= (top := max(scores)) - _TIE * abs(top)
    return best / best.sum()


def _accuracy(record: Record, by_length: bool = False) -> Counts:
    lengths = [len(answer) for answer in record["answers"]] if by_length else 1
    return winners(np.divide(record["logprobs"], lengths))[record["label"]], 1


def _confusion(record: Record, guessing: bool = False) -> np.ndarray:
    """Rows are the true class, and columns the predicted one."""
    each = np.eye(len(record["answers"]))
    return np.outer(each[record["label"]], each.mean(0) if guessing else winners(record["logprobs"]))


def _f1(confusion: np.ndarray) -> float:
    """With two classes, the F1 of the second. With more, the macro average."""
    scores = 2 * np.diag(confusion) / np.maximum(1e-9, confusion.sum(0) + confusion.sum(1))
    return scores[1] if len(scores) == 2 else scores.mean()


def _matthews(confusion: np.ndarray) -> float:
    true, predicted, total = confusion.sum(1), confusion.sum(0), confusion.sum()
    spread = (total**2 - true @ true) * (total**2 - predicted @ predicted)
    return round((total * np.trace(confusion) - true @ predicted) / math.sqrt(spread), 12) if spread > 0 else 0.0


@functools.cache
def _sacrebleu(chinese: bool) -> Any:
    import sacrebleu

    return sacrebleu.BLEU(tokenize="zh" if chinese else "13a", effective_order=True)


def _bleu_counts(record: Record) -> Counts:
    scorer = _sacrebleu(bool(re.search(f"[{_HAN_AND_KANA}]", record["answers"][0])))
    found = scorer.sentence_score(record["generation"], record["answers"])
    return *found.counts, *found.totals, found.sys_len, found.ref_len


def _bleu(sums: np.ndarray) -> float:
    counts = [round(count) for count in sums]
    return _sacrebleu(False).compute_bleu(counts[:4], counts[4:8], *counts[8:], smooth_method="exp").score


def _rouge(kind: str) -> Metric:
    def counts(record: Record) -> Counts:
        from rouge_score.rouge_scorer import RougeScorer

        # The library's own tokenizer drops every letter outside a to z. On ASCII text the two agree.
        word = re.compile(rf"[{_HAN_AND_KANA}]|[^\W_{_HAN_AND_KANA}]+")
        scorer = RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=lambda text: word.findall(text.lower())))
        return scorer.score_multi(record["answers"], record["generation"])[kind].fmeasure, 1

    return Metric(counts, _never, generates=True)


def _text_metric(unit: str, value: Callable[[np.ndarray], float], always: bool = False) -> Metric:
    def guessing(record: Record) -> Counts:
        return -record["tokens"] * math.log(record["vocab"]), record[unit]

    return Metric(lambda record: (record["logprob"], record[unit]), guessing, value, always=always)


def _choice_probability(record: Record) -> Counts:
    return math.exp(record["logprobs"][record["label"]] - np.logaddexp.reduce(record["logprobs"])), 1


def expected_score(logprobs: Sequence[float], values: Sequence[float]) -> float:
    """The mean of the choices' values, weighted by their probabilities."""
    return float(np.exp(np.subtract(logprobs, np.logaddexp.reduce(logprobs))) @ values)


def _moments(x: float, y: float) -> Counts:
    return 1, x, y, x * x, y * y, x * y


def _pearson(sums: np.ndarray) -> float:
    """0 if either side is constant, to within rounding."""
    _, x, y, xx, yy, xy = sums / sums[0]
    if xx - x * x <= 1e-12 * xx or yy - y * y <= 1e-12 * yy:
        return 0.0
    return (xy - x * y) / math.sqrt((xx - x * x) * (yy - y * y))


_LOGPROB = Metric(lambda r: (r["logprobs"][_correct_index(r)], 1), lambda r: (_uniform_logprob(r), 1), always=True)
METRICS: dict[str, dict[str, Metric]] = {
    "choices": {
        "acc": Metric(_accuracy, _random_choice),
        "acc_norm": Metric(functools.partial(_accuracy, by_length=True), _random_choice),
        "f1": Metric(_confusion, functools.partial(_confusion, guessing=True), _f1),
        "mcc": Metric(_confusion, functools.partial(_confusion, guessing=True), _matthews),
        "logprob": _LOGPROB,
        "choice_prob": Metric(_choice_probability, _random_choice, always=True),
    },
    "values": {
        "pearson": Metric(lambda r: _moments(r["predicted"], r["score"]), lambda r: _moments(0, r["score"]), _pearson),
    },
    "target": {
        "exact_match": Metric(lambda r: (r["matches"], 1), _never, generates=True),
        "acc": Metric(lambda r: (any(r["is_greedy"]), 1), lambda r: (math.exp(_uniform_logprob(r)), 1)),
        "perplexity": Metric(_LOGPROB.counts, _LOGPROB.guessing, _perplexity),
        "bleu": Metric(_bleu_counts, lambda _: [0] * 10, _bleu, generates=True),
        "rouge1": _rouge("rouge1"),
        "rouge2": _rouge("rouge2"),
        "rougel": _rouge("rougeL"),
        "logprob": _LOGPROB,
    },
    "text": {
        "perplexity": _text_metric("tokens", _perplexity),
        "word_perplexity": _text_metric("words", _perplexity),
        "byte_perplexity": _text_metric("bytes", _perplexity),
        "bits_per_byte": _text_metric("bytes", lambda sums: -_ratio(sums) / math.log(2)),
        "logprob": _text_metric("tokens", _ratio, always=True),
    },
}


class MetricValue(NamedTuple):
    value: float
    stderr: float | None  # None with one item
    chance: float


def estimate(metric: Metric, by_seed: Sequence[Sequence[Record]]) -> MetricValue:
    """The mean over the seeds. Its variance is the jackknife variance over items, plus that between the seeds."""
    # A document's windows are not independent, so the jackknife leaves out whole documents, if there are several.
    documents = [record.get("document", number) for number, record in enumerate(by_seed[0])]
    units = np.unique(documents, return_inverse=True)[1] if len(set(documents)) > 1 else np.arange(len(documents))
    size, values, left_out = units.max() + 1, [], []
    for records in by_seed:
        each = np.array([metric.counts(record) for record in records], float)
        counts, total = np.zeros((size, *each.shape[1:])), each.sum(0)
        np.add.at(counts, units, each)
        values.append(float(metric.value(total)))
        left_out.append([metric.value(total - own) for own in counts] if size > 1 else [0])
    chance = float(metric.value(np.sum([metric.guessing(record) for record in by_seed[0]], 0)))
    of_items = (size - 1) * np.var(np.mean(left_out, 0))
    of_seeds = np.var(values, ddof=1) / len(values) if len(values) > 1 else 0
    stderr = math.sqrt(of_items + of_seeds)
    return MetricValue(float(np.mean(values)), stderr if size > 1 and math.isfinite(stderr) else None, chance)
