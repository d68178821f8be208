import dataclasses
import functools
import hashlib
import http.server
import threading

import pandas as pd
import pytest

from scaling.errors import InputError
from scaling.report import reproduce as papers
from tests.laws.sweeps import sweep, tuning_grid


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a folder on the loopback address, with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()

        def publish(paper, data):
            path = tmp_path / "served" / paper.path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            return path

        yield f"http://127.0.0.1:{running.server_port}", publish
        running.shutdown()


def ours(findings):
    return {row["quantity"]: row["ours"] for row in findings.extra["published"]}


def test_a_download_is_checked_and_cached(server, tmp_path):
    host, publish = server
    paper = dataclasses.replace(papers.PAPERS["llama3"], sha256=hashlib.sha256(b"table").hexdigest())
    with pytest.raises(InputError, match=r"404.*--data"):
        papers.fetch(paper, host)
    publish(paper, b"tabl")
    with pytest.raises(InputError, match="not the pinned table"):
        papers.fetch(paper, host)
    assert not list(tmp_path.glob("cache/**/*.csv"))
    publish(paper, b"table")
    cached = tmp_path / papers.fetch(paper, host)
    cached.write_bytes(b"damaged")
    assert (tmp_path / papers.fetch(paper, host)).read_bytes() == b"table"
    publish(paper, b"").unlink()
    assert papers.fetch(paper, host) == str(cached)


@pytest.mark.parametrize(
    ("name", "table", "expected"),
    [
        ("chinchilla", sweep([1e19, 1e20, 1e21]), {"a, parametric (Hoffmann et al.)": 0.37 / 0.72}),
        ("llama3", sweep(), {"b": 0.35 / 0.72}),
        ("steplaw", tuning_grid().eval("bs = bs / 2048"), {"batch for 100B tokens": 0.58 * 1e11**0.571}),
    ],
)
def test_our_numbers_come_from_the_given_table(tmp_path, name, table, expected):
    table.to_csv(tmp_path / "table.csv")
    found = ours(papers.reproduce(name, tmp_path / "out", tmp_path / "table.csv"))
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=0.05)
    assert "Published numbers and ours" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("name", "expected", "tolerance"),
    [
        ("chinchilla", {"E (Besiroglu et al.'s method)": 1.8172, "beta (Besiroglu et al.'s method)": 0.3672}, 2e-4),
        ("llama3", {"b": 0.537, "tokens at 3.8e25 FLOPs": 16.1e12}, 1e-3),
        ("steplaw", {"rate for 1B on 100B tokens": 1.63e-3, "batch for 100B tokens": 1.108e6}, 0.12),
    ],
)
def test_the_authors_own_files(shared_data, server, tmp_path, name, expected, tolerance):
    (host, publish), paper = server, papers.PAPERS[name]
    publish(paper, (shared_data / "laws/upstream" / paper.path.rsplit("/", 1)[1]).read_bytes())
    found = ours(papers.reproduce(name, tmp_path / "out", host=host))
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=tolerance)


def test_gpt3s_aggregate_figure(shared_data, tmp_path):
    findings = papers.reproduce("gpt3", tmp_path, shared_data / "laws/gpt3_table_h1.csv")
    ends = pd.read_csv(tmp_path / "figures/scores.csv").query("x == 175e9")
    assert ends["y"].round(1).tolist() == [42.4, 50.8, 57.2] and set(ends["task"]) == {"Mean of 41 tasks"}
    assert list(ours(findings).values()) == pytest.approx(ends["y"].tolist())


def test_gpt3_needs_its_own_table(tmp_path):
    (tmp_path / "other.csv").write_text("model,params,task,shots,score\na,1M,b,0,0.5\n")
    for data, message in ((None, "Give a copy with --data"), (tmp_path / "other.csv", "is not GPT-3's table")):
        with pytest.raises(InputError, match=message):
            papers.reproduce("gpt3", tmp_path, data)
