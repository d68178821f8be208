"""Published scaling results, fitted again from their authors' tables."""

import hashlib
import http.client
import os
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.io import storage
from scaling.io.numbers import fold, format_count
from scaling.io.tables import read_table
from scaling.laws import Fit, fit, selection
from scaling.laws.columns import is_known
from scaling.laws.reading import Reading, read_runs
from scaling.report import figures, score_figures
from scaling.report.findings import Findings
from scaling.report.page import write_page
from scaling.report.plot import Plot, style
from scaling.report.scores import Scores, read_scores

HOST = "https://raw.githubusercontent.com"
_MAX_DOWNLOAD = 16 * 2**20

Compared = dict[str, str | float | None]
Analysis = tuple[Findings, list[Plot | None]]


@dataclass(frozen=True)
class Paper:
    title: str
    path: str  # owner/repository/commit/file on GitHub; empty where the table is only in the paper
    sha256: str
    analyse: Callable[[str], Analysis]


def _beside(label: str, published: float, ours: float, ends: tuple[float | None, float | None]) -> Compared:
    return {"quantity": label, "published": published, "ours": ours, "low": ends[0], "high": ends[1]}


def _coefficients(fitted: Fit, published: dict[str, float], source: str = "") -> list[Compared]:
    return [
        _beside(f"{name}{source}", value, fitted.coefficients[name], fitted.intervals[name])
        for name, value in published.items()
    ]


def _headers(path: str) -> set[str]:
    return set(map(fold, read_table(path, is_known).cells))


def _chinchilla(path: str) -> Analysis:
    runs = read_runs(path, Reading(), ("params", "tokens", "loss")).frame
    # The points were read off a figure, so each lies only near one of the paper's nine budgets, if any.
    budgets = np.array([6e18, 1e19, 3e19, 6e19, 1e20, 3e20, 6e20, 1e21, 3e21])
    gaps = np.abs(np.log(runs[["flops"]].to_numpy() / budgets))
    runs["budget"] = np.where(gaps.min(axis=1) < 0.12, budgets[gaps.argmin(axis=1)], np.nan)
    # Besiroglu et al. leave out five outliers, which are the only points above this loss.
    runs["outlier"] = np.where(runs["loss"] > 3.42, "yes", "no")
    law = fit(runs, "chinchilla", where={"outlier": "no"})
    minima = fit(runs, "isoflop", where={"outlier": "no"})
    assert law.size_exponent is not None
    exponent, low, high = law.size_exponent
    refit = {"E": 1.8172, "A": 477.8, "B": 2144, "alpha": 0.3473, "beta": 0.3672}
    printed = {"E": 1.69, "A": 406.4, "B": 410.7, "alpha": 0.34, "beta": 0.28}
    published = [
        *_coefficients(law, refit, " (Besiroglu et al.'s method)"),
        *_coefficients(law, printed, " (Hoffmann et al.)"),
        _beside("a, parametric (Hoffmann et al.)", 0.46, exponent, (low, high)),
        *_coefficients(minima, {"a": 0.49}, ", IsoFLOP (Hoffmann et al.)"),
    ]
    remark = (
        "The points are Besiroglu et al.'s reading of Hoffmann et al.'s figure 4. As they found, the coefficients "
        "that Hoffmann et al. printed do not fit these points."
    )
    findings = Findings(law, minima, extra={"published": published, "remark": remark})
    findings.recommended.append(law.for_budget(5.76e23))  # Gopher's budget, and so Chinchilla's
    return findings, figures.of_runs(law.table.frame, law, minima, figures.Scales())


def _llama3(path: str) -> Analysis:
    law = fit(path, "isoflop", where={"condition": "raw_loss"} if "condition" in _headers(path) else None)
    flagship = law.predict(pd.DataFrame({"flops": [3.8e25]})).iloc[0]
    published = [
        *_coefficients(law, {"k_D": 0.29, "b": 0.53}),
        _beside(
            "tokens at 3.8e25 FLOPs", 16.55e12, flagship["tokens"], (flagship["tokens_low"], flagship["tokens_high"])
        ),
    ]
    remark = "The points are Czech's reading of the IsoFLOP figure in Meta's paper."
    scales = figures.Scales()
    reach = flagship["flops"] / law.points["flops"].max()
    plots = [figures.isoflop(law.table.frame, scales), figures.law(law, scales, reach), figures.residuals(law, scales)]
    return Findings(law, extra={"published": published, "remark": remark}), plots


def _steplaw(path: str) -> Analysis:
    mapping = {"loss": "smooth loss"} if "smooth loss" in _headers(path) else {}
    needed = ("params", "tokens", "loss", "learning_rate", "batch")
    runs = read_runs(path, Reading(mapping), needed).frame.rename(columns={"params": "params_nonembed"})
    law = fit(runs.assign(batch=runs["batch"] * 2048), "hyperparameters")  # the table counts sequences
    if "batch_D" not in law.coefficients:
        raise InputError(f"{path} is not Step Law's table: it does not vary the batch size")
    published = _coefficients(
        law, {"k_rate": 1.79, "rate_N": -0.713, "rate_D": 0.307, "k_batch": 0.58, "batch_D": 0.571}
    )
    # A factor means little apart from its exponents, so compare what the laws prescribe as well.
    params, tokens = 1e9, 1e11
    ours = law.predict(pd.DataFrame({"params": [params], "tokens": [tokens]})).iloc[0]
    rate, batch = 1.79 * params**-0.713 * tokens**0.307, 0.58 * tokens**0.571
    published += [
        _beside("rate for 1B on 100B tokens", rate, ours["learning_rate"], (ours["low"], ours["high"])),
        _beside("batch for 100B tokens", batch, ours["batch"], (ours["batch_low"], ours["batch_high"])),
    ]
    remark = (
        f"As in the authors' code, settings within {selection.NEAR_BEST:.2%} of a grid's best loss count as best. "
        "On the public table that rule does not give the printed coefficients."
    )
    scales = figures.Scales("nonembed")
    plots = [figures.law(law, scales, reach=2), figures.grid(law, scales), figures.residuals(law, scales)]
    return Findings(law, extra={"published": published, "remark": remark}), plots


def _gpt3(path: str) -> Analysis:
    scores = read_scores(path).frame
    scores = Scores(scores[scores["metric"].map(fold) == "acc"])
    subjects = scores.subjects(scores.by_setting) if len(scores.frame) else {}
    printed = {"zero-shot": 42.4, "one-shot": 50.8, "few-shot": 57.2}
    if len(subjects) != 1 or not printed.keys() <= set(scores.frame["setting"]):
        raise InputError(f"{path} is not GPT-3's table H.1, which has many tasks with the metric acc in three settings")
    ((title, means),) = subjects.items()
    largest = scores.placed(means, "params").drop_duplicates("setting", keep="last").set_index("setting")
    published = [
        _beside(
            f"{title.lower()}, {setting}, {format_count(largest['params'][setting])}",
            value,
            float(largest["value"][setting]),
            (None, None),
        )
        for setting, value in printed.items()
    ]
    remark = "The means are over the rows with the metric acc. The published ones are those of the paper's table H.1."
    plots = [aggregate := score_figures.by_scale(scores), score_figures.by_task(scores)]
    assert aggregate is not None
    for end in largest.itertuples():
        place = (end.params, end.value)
        aggregate.figure.axes[0].annotate(f"{end.value:.1f}", place, (5, 0), textcoords="offset points", va="center")
    return Findings(scores=scores, extra={"published": published, "remark": remark}), plots


PAPERS = {
    "chinchilla": Paper(
        "Chinchilla (Hoffmann et al., 2022)",
        "epoch-research/analyzing-chinchilla/92258837425e1b5f2851d624287f0120583a3d0e/data/svg_extracted_data.csv",
        "193478df4e90f040016431996c45682659306840ecdadf83cfb9cd5ca0aa1b30",
        _chinchilla,
    ),
    "gpt3": Paper("GPT-3 (Brown et al., 2020)", "", "", _gpt3),
    "llama3": Paper(
        "Llama 3 (Meta, 2024)",
        "Open-Athena/scaling-law-analysis/3e0656ee3dce1a2c89aa67691920f5eb9d30f0fc/"
        "data/isoflops/extract/llama_3/isoflops.csv",
        "9450f8829778ce8bfb51cc9b18ef121ef18f0c81758cd8fbe74d9dcf0545a692",
        _llama3,
    ),
    "steplaw": Paper(
        "Step Law (StepFun, 2025)",
        "step-law/steplaw/32a8f4cc50247695fb56cc6c9117abdf67c97763/data/dense_lr_bs_loss.csv",
        "9e46181076c04d450294d75dfe6f72adc416e231e154a07b337e378f9410002c",
        _steplaw,
    ),
}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def fetch(paper: Paper, host: str = HOST) -> str:
    """The path of the paper's table in the cache, downloaded if it is missing or damaged."""
    path = storage.join(storage.cache_folder(), "papers", f"{paper.sha256}.csv")
    if storage.exists(path) and _digest(storage.read_bytes(path)) == paper.sha256:
        return path
    url = f"{host.rstrip('/')}/{paper.path}"
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            data = response.read(_MAX_DOWNLOAD)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"cannot download {url}: {error}. Fetch it another way, and give it with --data") from error
    if _digest(data) != paper.sha256:
        raise InputError(f"{url} is not the pinned table: its SHA-256 is {_digest(data)}, not {paper.sha256}")
    storage.write_bytes(path, data)
    return path


@style()
def reproduce(name: str, out: storage.PathLike, data: storage.PathLike | None = None, host: str = HOST) -> Findings:
    """Writes the paper's figures and report. The findings' `extra["published"]` has its numbers beside ours."""
    paper = PAPERS.get(name.lower())
    if paper is None:
        raise InputError(f"no paper is named {name!r}; choose from {', '.join(PAPERS)}")
    if data is None and not paper.path:
        raise InputError(
            f"the table of {paper.title} is not published as a file. Give a copy with --data, with the columns model, "
            "params, task, metric, setting, shots and score"
        )
    path = fetch(paper, host) if data is None else os.fspath(data)
    digest = _digest(storage.read_bytes(path))
    origin = f"github.com: {paper.path}" if digest == paper.sha256 else os.path.basename(path)
    findings, plots = paper.analyse(path)
    runs = findings.law.table.frame if findings.law else pd.DataFrame()
    write_page(out, paper.title, findings, plots, runs, {"Table": origin, "SHA-256": digest})
    return findings
