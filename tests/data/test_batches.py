import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scaling.config import UNSCORED
from scaling.data import store as store_module
from scaling.data.batches import TrainingRows, interleave, shuffled
from scaling.data.store import Shard, TokenStore
from scaling.train.validation import validate_on


def store_of(folder, *pools):
    """A store whose shards hold the given arrays. Token 0 is the separator."""
    train = []
    for number, pool in enumerate(pools):
        train.append(
            [Shard(f"{number}-{index}.bin", len(tokens), 1, 7 * len(tokens), "") for index, tokens in enumerate(pool)]
        )
        for shard, tokens in zip(train[-1], pool, strict=True):
            np.asarray(tokens, "<u4").tofile(folder / shard.file)
    return TokenStore(str(folder), 2**20, 0, "", train, {}, {})


@given(st.integers(1, 3000), st.text(max_size=5))
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(np.arange(size), size, key)) == list(range(size))


def test_the_order_never_changes():
    assert shuffled(np.arange(5), 10**9, "0/0/0").tolist() == [864838529, 99729866, 266096541, 181015083, 454217369]


@pytest.mark.parametrize("size", [40_000, 65_537, 10**10])
def test_a_sorted_corpus_mixes_as_in_a_true_shuffle(size):
    tenths = (shuffled(np.arange(40_000), size, "key") * 10 // size).reshape(-1, 50)
    # A true shuffle makes a batch's count from each source binomial. A stride would make it nearly constant.
    assert (tenths < 5).sum(1).var() == pytest.approx(50 / 4, rel=0.15)
    for lag in (1, 2, 16):
        pairs = np.bincount(10 * tenths.ravel()[lag:] + tenths.ravel()[:-lag], minlength=100)
        assert ((pairs - pairs.mean()) ** 2 / pairs.mean()).sum() < 150


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=5))
def test_every_stretch_has_the_weights(weights):
    shares = np.array(weights) / sum(weights)
    pools, ranks = interleave(np.arange(2000), shares)
    for pool, share in enumerate(shares):
        assert ranks[pools == pool].tolist() == list(range((pools == pool).sum()))
        assert np.abs(np.cumsum(pools == pool) - share * np.arange(1, 2001)).max() <= len(shares)


@pytest.mark.parametrize("mapped_bytes", [16e9, 0])
def test_an_epoch_of_a_prime_number_of_rows_has_each_once(tmp_path, monkeypatch, mapped_bytes):
    monkeypatch.setattr(store_module, "MAPPED_BYTES", mapped_bytes)
    store = store_of(tmp_path, [np.arange(4 * 60 + 1), 1000 + np.arange(4 * 41 + 3)])
    first, second = TrainingRows(store, None, 4, seed=0).read(np.arange(202)).reshape(2, 101, 2, 4)
    assert sorted(first[:, 1].ravel()) == sorted(second[:, 1].ravel()) == [*range(1, 241), *range(1001, 1165)]
    np.testing.assert_array_equal(first[:, 0] + 1, first[:, 1])
    assert (first != second).mean() > 0.9


def test_a_row_depends_on_the_seed_and_its_number_alone(tmp_path):
    store = store_of(tmp_path, [np.arange(4001)], [10_000 + np.arange(801)])
    numbers = 10**9 + np.arange(5000)
    whole = TrainingRows(store, [0.75, 0.25], 4, seed=1).read(numbers)
    np.testing.assert_array_equal(TrainingRows(store, [0.75, 0.25], 4, seed=1).read(numbers[::-7]), whole[::-7])
    assert (TrainingRows(store, [0.75, 0.25], 4, seed=2).read(numbers) != whole).mean() > 0.9
    assert (whole >= 10_000).mean() == 0.25


@pytest.mark.parametrize("lengths", [[2], [8], [9], [10], [13 * 8 + 1], [17, 300, 5]])
@pytest.mark.parametrize("micro_rows", [1, 8])
def test_validation_scores_each_token_once_by_a_bigram_oracle(tmp_path, monkeypatch, lengths, micro_rows):
    generator = np.random.default_rng(0)
    cost, shards = generator.random((9, 9)), [np.r_[0, 1, generator.integers(0, 9, length - 2)] for length in lengths]

    def score(_, batch):
        scored = batch[:, :, 1] != UNSCORED
        return np.stack([(cost[batch[:, :, 0], batch[:, :, 1]] * scored).sum(1), scored.sum(1)], 1)

    def place_rows(_, read, numbers):
        return read(numbers.ravel()).reshape(*numbers.shape, 2, 8)

    monkeypatch.setattr("scaling.train.validation.place_rows", place_rows)
    oracle = SimpleNamespace(model=SimpleNamespace(config=SimpleNamespace(context=8)), score=score)
    store = store_of(tmp_path, shards)
    found = validate_on(store.train[0], store, oracle, None, SimpleNamespace(micro_rows=micro_rows))
    nats = [cost[before, token] for shard in shards for before, token in itertools.pairwise(shard) if token]
    assert (found["tokens"], found["loss"]) == (len(nats), pytest.approx(np.mean(nats)))
    assert found["bits_per_byte"] == pytest.approx(sum(nats) / math.log(2) / (7 * sum(lengths)))


def test_unique_tokens_repeat_the_start_of_the_first_epoch_in_new_orders(tmp_path):
    store = store_of(tmp_path, [np.arange(4 * 200 + 1)])
    fresh = TrainingRows(store, None, 4, 0).read(np.arange(30))[:, 0, 0]
    epochs = TrainingRows(store, None, 4, 0, unique_tokens=120).read(np.arange(90))[:, 0, 0].reshape(3, 30)
    assert epochs[0].tolist() == fresh.tolist() and len(set(map(tuple, epochs))) == 3
    assert all(sorted(epoch) == sorted(fresh) for epoch in epochs)
