import math

import numpy as np
import pytest
import sacrebleu
import scipy.stats
from rouge_score.rouge_scorer import RougeScorer

from scaling.evaluate.metrics import METRICS, estimate


def chosen(labels, predictions, classes):
    each = np.eye(classes)
    return [
        {"label": label, "logprobs": (each[prediction] - 2).tolist(), "answers": ["x"] * classes}
        for label, prediction in zip(labels, predictions, strict=True)
    ]


def measure(kind, name, *by_seed):
    return estimate(METRICS[kind][name], by_seed)


def test_two_classes():
    chance = np.random.default_rng(0)
    labels = chance.random(200) < 0.7
    predictions = labels ^ (chance.random(200) < 0.3)
    records, right = chosen(labels.astype(int), predictions.astype(int), 2), labels == predictions
    assert measure("choices", "acc", records) == pytest.approx((right.mean(), scipy.stats.sem(right), 0.5))
    f1, mcc = (measure("choices", name, records) for name in ("f1", "mcc"))
    assert f1.value == pytest.approx(scipy.stats.hmean([labels[predictions].mean(), predictions[labels].mean()]))
    assert f1.chance == pytest.approx(scipy.stats.hmean([labels.mean(), 0.5]))
    assert (mcc.value, mcc.chance) == pytest.approx((np.corrcoef(labels, predictions)[0, 1], 0))
    resampled = [np.corrcoef(labels[rows], predictions[rows])[0, 1] for rows in chance.integers(200, size=(2000, 200))]
    assert mcc.stderr == pytest.approx(np.std(resampled), rel=0.1)


def test_three_classes_and_degenerate_cases():
    assert measure("choices", "f1", chosen([0, 0, 1, 2], [0, 1, 1, 1], 3)).value == pytest.approx((2 / 3 + 1 / 2) / 3)
    assert measure("choices", "mcc", chosen([0, 1], [1, 1], 2)).value == 0
    assert measure("choices", "acc", chosen([0], [0], 4)) == (1, None, 0.25)


def test_acc_norm_divides_by_characters():
    records = [{"label": 1, "logprobs": [-2, -3], "answers": ["ab", "abcd"]}]
    assert [measure("choices", name, records).value for name in ("acc", "acc_norm")] == [0, 1]
    assert measure("choices", "choice_prob", records).value == pytest.approx(1 / (1 + math.e))


def test_the_error_over_seeds_has_their_spread():
    always, never = chosen([0, 1] * 5, [0, 1] * 5, 2), chosen([0, 1] * 5, [1, 0] * 5, 2)
    assert measure("choices", "acc", always, never) == pytest.approx((0.5, 0.5, 0.5))


def test_bleu_and_rouge_are_the_libraries():
    written = ["The cat sat on the mat today.", "A dog, running fast in a park", ""]
    answers = ["The cat sat on a mat today.", "A dog, running fast in the big park", "Nothing here"]
    records = [{"generation": text, "answers": [answer]} for text, answer in zip(written, answers, strict=True)]
    assert measure("target", "bleu", records).value == pytest.approx(sacrebleu.corpus_bleu(written, [answers]).score)
    for kind in ("rouge1", "rouge2", "rougeL"):
        expected = np.mean(
            [RougeScorer([kind]).score(*pair)[kind].fmeasure for pair in zip(answers, written, strict=True)]
        )
        assert measure("target", kind.lower(), records).value == pytest.approx(expected)


def test_chinese_is_not_scored_as_one_word_or_none():
    records = [{"generation": "话说天下大事", "answers": ["话说天下大势"]}]
    assert measure("target", "rouge1", records).value == pytest.approx(5 / 6)
    assert measure("target", "bleu", records).value == pytest.approx(100 * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25)
