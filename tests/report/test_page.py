import json
import re

import numpy as np
import pandas as pd
import pytest

from scaling import InputError
from scaling.laws import fit
from scaling.report import write_fit, write_report
from tests.laws.sweeps import flops_per_token, study, tiny_loss
from tests.report.pages import MARKUP, Page


def report(folder, runs, curves):
    return write_report(str(folder), title=MARKUP, runs=runs, curves=curves, provenance={MARKUP: MARKUP})


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder, (runs, curves) = tmp_path_factory.mktemp("report"), study(sizes=6, noise=0.001)
    curves[MARKUP] = curves.pop(runs["run"][5]).assign(loss=[6.0, 1e9] + [np.nan] * 98)
    runs.loc[5, ["run", "status", "loss"]] = [MARKUP, "diverged", np.nan]
    return folder, runs, report(folder, runs, curves)


def test_the_page_opens_with_the_answer_and_lists_every_run(written):
    folder, runs, summary = written
    page = Page(folder / "report.html")
    order = [
        "The law",
        "Backtest",
        "Best run for 3e12 FLOPs",
        "Training loss",
        "Loss by size",
        "The best run for",
        "Runs",
    ]
    places = [next(i for i, text in enumerate(page.texts) if text.startswith(start)) for start in order]
    assert places == sorted(places)
    assert set(runs["run"]) | {f"{loss:.4f}" for loss in runs["loss"].dropna()} <= set(page.texts)
    assert "Best run for 3e12 FLOPs" in summary and f"Left out {MARKUP}: diverged" in summary


def test_the_page_is_one_file_in_which_text_stays_text(written):
    page = Page(written[0] / "report.html")
    assert all(link.startswith("data:") for link in page.links) and page.tags.count("img") == 7
    assert "script" not in page.tags and page.texts.count(MARKUP) == 5
    assert f"'{MARKUP}" in pd.read_csv(written[0] / "figures/curves.csv")["series"].array


def test_fits_and_figures_hold_the_true_numbers(written):
    folder = written[0]
    fits = json.loads((folder / "fits.json").read_text())
    assert fits["version"] == 1 and len(fits["isoflop"]["minima"]) == 3
    run = fits["recommended"][0]
    assert run["tokens"] * flops_per_token(run["params"]) == pytest.approx(3e12, rel=0.03)
    assert run["loss_range"][0] < tiny_loss(run["params"], run["tokens"]) < run["loss_range"][1]
    band = pd.read_csv(folder / "figures/frontier.csv").query("series == 'best run' and y_is == 'Loss'")
    assert np.interp(np.log(3e12), np.log(band["x"]), band["y"]) == pytest.approx(run["loss"], rel=2e-3)
    for name in ("curves", "isoflop", "frontier", "kaplan", "contours", "residuals"):
        for suffix, start in (("pdf", b"%PDF"), ("svg", b"<?xml"), ("png", b"\x89PNG")):
            assert (folder / f"figures/{name}.{suffix}").read_bytes().startswith(start)


@pytest.mark.parametrize("status", ["done", "pending"])
def test_a_refused_fit_says_why_and_shows_the_rest(tmp_path, status):
    runs, curves = study([2e10], 3)
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/frontier.png").write_text("of an earlier report")
    (tmp_path / "fits.json").write_text('{"version": 1, "refusals": {}}')
    summary = report(tmp_path, runs.assign(status=status), curves if status == "done" else {})
    page, fits = Page(tmp_path / "report.html"), json.loads((tmp_path / "fits.json").read_text())
    assert re.match("Cannot fit a law: too few runs.*Add", summary)
    assert fits["law"] is None and fits["refusals"]["law"] in page.texts
    assert set(runs["run"]) <= set(page.texts)
    drawn = {path.stem for path in tmp_path.glob("figures/*")}
    assert drawn == ({"curves", "isoflop", "perplexity", "kaplan"} if status == "done" else set())


def test_a_report_leaves_the_users_own_files_alone(tmp_path):
    fitted, own = fit(study()[0][["flops", "loss"]], "kaplan-c"), tmp_path / "figures/law.pdf"
    own.parent.mkdir()
    own.write_text("drawn by hand")
    with pytest.raises(InputError, match=r"would replace .*figures/law\.pdf"):
        write_fit(tmp_path, fitted)
    own = own.rename(own.with_stem("curves"))  # the name of a figure that this report does not have
    for _ in range(2):
        write_fit(tmp_path, fitted)
    assert own.read_text() == "drawn by hand"
    assert {"Digest of the table, as read", "Report written by"} <= set(Page(tmp_path / "report.html").texts)


def test_perplexity_on_the_axis(tmp_path):
    runs = study()[0][["flops", "loss"]]
    write_fit(tmp_path, fit(runs, "kaplan-c"), perplexity=True)
    drawn = pd.read_csv(tmp_path / "figures/kaplan.csv").query("series == 'runs'")
    assert set(drawn["y_is"]) == {"Perplexity"}
    assert drawn["y"].tolist() == pytest.approx(np.exp(runs["loss"]).tolist())
