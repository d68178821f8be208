import json
import subprocess
import sys

import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

from scaling import plugins
from scaling.cli import laws
from scaling.errors import InputError
from scaling.laws import forms  # noqa: F401  (registers the built-in laws)
from tests.laws import made_up
from tests.laws.sweeps import TRUE, ablation, sweep, true_best_params, true_loss


def run(*arguments):
    app = typer.Typer(rich_markup_mode=None)
    app.command()(laws.fit)
    app.command()(laws.reproduce)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def folder(tmp_path):
    sweep().to_csv(tmp_path / "results.csv", index=False)
    (tmp_path / "sizes.csv").write_text("N,D\n7B,2T\n70M,1.4B\n")
    return tmp_path


def test_json_and_no_jax_or_matplotlib(folder):
    program = (
        "import sys, typer; from scaling.cli import laws; app = typer.Typer(); app.command()(laws.fit);"
        "app(standalone_mode=False); assert not {'jax', 'matplotlib'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", program, folder, "--predict", folder / "sizes.csv", "--json"]
    answer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert answer["coefficients"] == pytest.approx(TRUE, rel=1e-4)
    assert answer["intervals"].keys() == TRUE.keys()
    large, small = answer["predictions"]
    assert [large["loss"], small["loss"]] == pytest.approx([true_loss(7e9, 2e12), true_loss(7e7, 1.4e9)])
    assert large["low"] < large["loss"] < large["high"]


def test_the_three_questions(folder):
    def answer(*question):
        return json.loads(run("fit", folder, "--law", "chinchilla", "--samples", 20, "--json", *question))[
            "recommended"
        ]

    assert answer("--budget", "1e21")["params"] == pytest.approx(true_best_params(1e21), rel=1e-3)
    assert answer("--chips", "8xH100", "--hours", 10, "--mfu", 0.5)["flops"] == 8 * 989e12 * 36_000 / 2
    cheapest = answer("--target-loss", 2.3, "--serve", "1T")
    assert (cheapest["loss"], cheapest["served"]) == pytest.approx((2.3, 1e12))


def test_one_command_rebuilds_the_fit_and_its_figures_from_the_table(folder):
    def rebuild(runs, out):
        runs.to_csv(folder / "results.csv", index=False)
        text = run("fit", folder, "--law", "kaplan-c", "--predict", folder / "sizes.csv", "--out", folder / out)
        return text, {path.name: path.read_bytes() for path in (folder / out).rglob("*.*")}

    runs = sweep(noise=0.003).assign(status=["diverged"] + ["done"] * 34)
    text, files = rebuild(runs, "first")
    assert rebuild(runs, "again") == (text, files)
    fitted = json.loads(files["fits.json"])["law"]
    assert fitted["left_out"][0] == {"row": 2, "run": "row 2", "reason": "diverged"}
    low, high = fitted["intervals"]["alpha_C"]
    assert f"(90%: {low:.4g} to {high:.4g})" in text and "Left out row 2: diverged" in text
    rebuild(runs.assign(loss=runs["loss"] * 2), "doubled")
    first, doubled = (pd.read_csv(folder / out / "figures/law.csv")["y"] for out in ("first", "doubled"))
    assert doubled.tolist() == pytest.approx((2 * first).tolist(), rel=1e-5)


def test_reproduce_prints_both_numbers(folder):
    row = run("reproduce", "llama3", "--data", folder / "results.csv", "--out", folder / "out").splitlines()[3].split()
    assert row[:2] == ["b", "0.53"] and float(row[2]) == pytest.approx(0.35 / 0.72, abs=0.01)


def test_variants_are_compared(folder):
    ablation(2, scales=1).rename(columns={"variant": "Idea"}).to_csv(folder / "results.csv", index=False)
    answer = json.loads(run("fit", folder, "--compare", "idea", "--baseline", "new", "--json"))
    assert [(effect["variant"], effect["verdict"]) for effect in answer["effects"]] == [("old", "worse")]
    assert run("fit", folder, "--compare", "idea", "--out", folder).startswith("new is better than old.")
    assert pd.read_csv(folder / "figures/effects.csv")["high"].item() < 0


def test_help_names_every_law():
    built_in = {name for name, definition in plugins.defined("law").items() if not definition.sources}
    assert len(built_in) == 14
    assert built_in <= set(run("fit", "--help").replace(",", " ").replace(".", " ").split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", "lots"], "--budget: 'lots' is not a number"),
        (["--budget", "1e21", "--target-loss", "2"], "give one of"),
        (["--chips", "8xh100"], "--chips with --hours"),
        (["--serve", "1T"], "go with --budget"),
        (["--column", "loss"], "NAME=VALUE"),
        (["--column", "los=x"], "'los' is not one of"),
        (["--column", "loss=x"], "no column 'x'"),
        (["--where", "params=1"], "no row has params"),
        (["--params", "all"], "one of total, nonembed"),
        (["--compare", "idea", "--budget", "1e21"], "--compare fits no law"),
        (["--baseline", "old"], "goes with --compare"),
        (["--samples", "1"], "--samples"),
    ],
)
def test_bad_options(folder, arguments, message):
    with pytest.raises(InputError, match=message):
        run("fit", folder, *arguments)


IDEA = '''
import numpy as np
from scaling import plugins

@plugins.law(target="change")
def bowl_of_a_file(shift, heat, *, a, b, centre, g):
    """A signed target, of columns that are zero and negative."""
    return a + b * (shift - centre) ** 2 * np.exp(g * heat)
'''


def test_a_law_from_a_file(folder):
    (folder / "idea.py").write_text(IDEA)
    plugins.load(folder / "idea.py")
    made_up.table("bowl", noise=0.01).rename(columns={"heat": "T"}).to_csv(folder / "results.csv", index=False)
    (folder / "new.csv").write_text("Shift,T\n-0.7,1\n")
    command = ["fit", folder, "--law", "bowl_of_a_file", "--column", "heat=T", "--predict", folder / "new.csv"]
    assert "Law bowl_of_a_file: change = a + b * (shift - centre) ** 2 * exp(g * heat)" in run(*command)
    answer = json.loads(run(*command, "--json", "--out", folder / "out"))
    (row,) = answer["predictions"]
    assert row["low"] < -4000 < row["high"] < row["low"] + 100 and answer["backtest"] is None
    drawn = pd.read_csv(folder / "out/figures/predicted.csv")
    assert drawn["y"].tolist() == pytest.approx(drawn["x"].tolist(), rel=0.03)
    assert {path.stem for path in folder.glob("out/figures/*")} == {"predicted", "law", "residuals"}
    with pytest.raises(InputError, match="--plugin FILE"):
        run("fit", folder, "--law", "unknown")
