"""The columns and rows that are read are those that the user meant."""

import numpy as np
import pandas as pd
import pytest

from scaling.errors import InputError
from scaling.laws.reading import Reading, read_runs

SIZES = {"params": np.geomspace(1e6, 1e9, 12), "tokens": np.geomspace(1e8, 1e11, 12)}


def read(columns, **reading):
    return read_runs(pd.DataFrame(columns), Reading(**reading), ("params", "tokens", "loss"))


@pytest.mark.parametrize(
    ("headers", "origin"),
    [
        (["train/loss", "eval/loss/c4"], "eval/loss/c4"),
        (["train_loss", "c4_val_ppl"], "log(c4_val_ppl)"),
        (["train loss", "eval/paloma/bpb", "eval/loss_std"], "eval/paloma/bpb"),
        (["val_loss", "val_loss_code"], "val_loss"),
        (["train/loss", "eval/c4/CrossEntropyLoss"], "eval/c4/CrossEntropyLoss"),
        (["val_ppl", "val_loss_sd", "eval/router_loss"], "log(val_ppl)"),
        (["loss", "initial_val_loss", "eval/router_loss"], "loss"),
    ],
)
def test_a_validation_loss_goes_before_the_training_loss(headers, origin):
    assert read(SIZES | dict(zip(headers, (3.0, 4.0, 5.0), strict=False))).origins["loss"] == origin


@pytest.mark.parametrize("others", [{"loss_books": 3.0, "loss_test": 4.0}, {"val_ppl": 20.1}])
def test_a_plain_loss_that_another_column_confirms(others):
    assert read(SIZES | {"loss": 3.0} | others).origins["loss"] == "loss"


@pytest.mark.parametrize(
    "headers",
    [["loss", "eval/loss/c4"], ["loss", "loss_val"], ["train/loss", "eval/loss/c4", "eval/loss/pile"], ["val_log_ppl"]],
)
def test_two_candidates_for_the_loss_are_refused(headers):
    with pytest.raises(InputError, match="could be the loss"):
        read(SIZES | dict(zip(headers, (3.0, 4.0, 5.0), strict=False)))


@pytest.mark.parametrize("name", ["failed", "oom", "mean", "sum"])
def test_a_variants_name_says_nothing_about_its_runs(name):
    table = {"variant": ["base", name] * 6, **SIZES, "loss": 3.0, "note": ["diverged"] + [""] * 11}
    assert list(read(table, by="variant").left_out) == ["diverged"]


def test_tokens_that_contradict_the_flops_are_refused(caplog):
    flops = 6 * SIZES["params"] * SIZES["tokens"]
    read(SIZES | {"flops": flops * (1 + 300 / SIZES["params"] ** 0.4), "loss": 3.0})  # attention and a head
    assert not caplog.text
    table = SIZES | {"flops": flops * ([1, 1, 0.25] * 4), "loss": 3.0}
    with pytest.raises(InputError, match=r"disagree: the FLOPs are 0\.25 times"):
        read(table)
    assert list(read(table, flops="6nd").frame["flops"]) == pytest.approx(flops)
    assert list(read(table, flops="exact").frame["flops"]) == pytest.approx(table["flops"])
    assert read(table, mapping={"tokens": ""}).origins["tokens"] == "C/6N"
    read(SIZES | {"flops": flops / 6, "loss": 3.0})
    assert "unless the models are sparse" in caplog.text
