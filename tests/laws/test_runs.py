import numpy as np
import pandas as pd
import pytest

from scaling.errors import InputError
from scaling.laws import fit
from tests.laws.sweeps import TRUE, study, sweep, true_loss

N, D, LOSS = sweep().T.to_numpy()


def edited(column, value, row=4):
    runs = sweep().astype(object)
    runs.loc[row, column] = value
    return runs


@pytest.mark.parametrize(
    ("table", "mapping"),
    [
        ({"N": N, "D": D, "L": LOSS, "experiment": np.repeat(list("abcde"), 7)}, {}),
        ({"Model Size": N, "Training FLOP": 6 * N * D, "val/loss": LOSS, "train_loss": 1.0}, {}),
        ({"n_tokens": D, "compute": 6 * N * D, "PPL": np.exp(LOSS), "L": 12}, {}),
        ({"Params (M)": N / 1e6, "tokens_B": D / 1e9, "d": 512, "Loss (nats)": LOSS, "loss_c": 1.0}, {}),
        ({"Params (M)": [f"{n / 1e6}M" for n in N], "budget": 6 * N * D, "loss": LOSS}, {}),
        ({"weights": N, "seen": D, "loss": 1.0, "Wiki": LOSS}, {"N": "weights", "tokens": "seen", "loss": "wiki"}),
        ({"N": N, "D": D, "loss": 1.0, "wiki": np.exp(LOSS)}, {"perplexity": "wiki"}),
        ({"N": N, "D": D, "loss": 1.0, "wiki_ppl": np.exp(LOSS)}, {"loss": "wiki_ppl"}),
        ({"N": N, "D": D, "loss": LOSS, "batch": "March"}, {"batch": ""}),
    ],
)
def test_usual_names_and_any_two_sizes(table, mapping):
    assert fit(pd.DataFrame(table), "chinchilla", columns=mapping).coefficients == pytest.approx(TRUE, rel=1e-4)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (edited("loss", None), "row 5, column 'loss': the value is missing"),
        (edited("tokens", -3), "row 5, column 'tokens': -3 must be above 0"),
        (edited("params", "7 billion-ish"), "row 5, column 'params'"),
        (edited("status", "hmm"), "row 5, column 'status': is 'hmm' a finished run"),
        (sweep().assign(val_loss=3.0), "both 'loss' and 'val_loss' could be the loss"),
        (sweep().drop(columns="tokens"), "no column for the tokens"),
        (sweep().rename(columns={"loss": "quality"}), "no column for the loss.*'quality'"),
        (sweep().assign(dataset=["c4"] * 20 + ["pile"] * 15), "--where 'dataset=c4'"),
    ],
)
def test_bad_values_are_refused_with_row_and_column(table, message):
    with pytest.raises(InputError, match=message):
        fit(table)


def test_runs_marked_as_failed_are_left_out_and_listed():
    runs = sweep().astype(object).assign(name=[f"r{i}" for i in range(35)], Status="Done", diverged=False, note=None)
    runs.loc[[1, 2, 3, 4, 5], "loss"] = [None, 9.0, 9.0, "Diverged", 9.0]
    runs.loc[1, "Status"], runs.loc[2, "diverged"], runs.loc[3, "note"], runs.loc[5, "name"] = (
        "FAILED",
        True,
        "crashed",
        "Total",
    )
    fitted = fit(runs.set_index("name"), "chinchilla")
    assert fitted.coefficients == pytest.approx(TRUE, rel=1e-4)
    assert fitted.left_out.values.tolist() == [
        [2, "r1", "failed"],
        [3, "r2", "diverged"],
        [4, "r3", "crashed"],
        [5, "r4", "diverged"],
        [6, "Total", "it sums up other rows"],
    ]


def test_where_and_points_partway_through_a_run():
    final = sweep().assign(run=range(35), step=1000, dataset="c4")
    early, other = final.assign(step=10, tokens=D / 100, loss=7.0), final.assign(dataset="pile", loss=LOSS * 0.9)
    fitted = fit(pd.concat([early, final, other]), "chinchilla", where={"Dataset": "C4"})
    assert fitted.coefficients == pytest.approx(TRUE, rel=1e-4)
    assert len(fitted.left_out) == 70


def test_the_counts_are_chosen_at_fit_time():
    runs = study()[0]
    chosen = fit(runs, "chinchilla", params="nonembed", flops="6nd", samples=20)
    alone = fit(runs[["params_nonembed", "tokens", "loss"]].set_axis(["N", "D", "loss"], axis=1), "chinchilla")
    assert chosen.coefficients == pytest.approx(alone.coefficients)
    assert chosen.coefficients["alpha"] < fit(runs, "chinchilla").coefficients["alpha"] - 0.02
    run = chosen.for_budget(1e12)
    assert 6 * run.params * run.tokens == pytest.approx(1e12)
    assert chosen.predict(runs)["params"].tolist() == runs["params_nonembed"].tolist()
    with pytest.raises(InputError, match="in a column 'params_nonembed'"):
        chosen.predict(runs[["params", "tokens"]])
    for option in ({"params": "with_head"}, {"flops": "exact"}):
        with pytest.raises(InputError, match="no column for the"):
            fit(sweep(), **option)


def test_predictions_keep_the_rows_order_and_bits_have_no_perplexity():
    sizes = pd.DataFrame({"Params": ["7B", "70M", "7B"], "Tokens": ["2T", "1.4e9", "2T"], "loss": None})
    forecast = fit(sweep().rename(columns={"loss": "bpb"}), "chinchilla", samples=20).predict(sizes)
    assert forecast["loss"].tolist() == pytest.approx(
        true_loss(np.array([7e9, 7e7, 7e9]), np.array([2e12, 1.4e9, 2e12]))
    )
    assert "perplexity" not in forecast
