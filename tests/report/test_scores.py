import numpy as np
import pandas as pd
import pytest

from scaling.errors import InputError
from scaling.report import score_figures, write_task_report
from scaling.report.scores import read_scores
from tests.laws.sweeps import grid
from tests.report.pages import MARKUP, Page

SIZES = {"tiny": 1e6, "small": 1e7, "large": 1e8}


def scores(tasks=("a",)):
    """Each tenfold in size adds 0.1, each shot 0.01 and each task 0.001. Fine-tuning adds 0.2 at most."""
    table = grid(task=tasks, model=list(SIZES), shots=[0, 2, 8, -1], metric=["exact_match", "logprob"])
    table["params"] = table["model"].map(SIZES)
    table["setting"] = np.select([table["shots"] < 0, table["shots"] > 0], ["fine-tuned", "few-shot"], "zero-shot")
    tuned, size = table["shots"] < 0, np.log10(table["params"]) - 6
    table["shots"] = table["shots"].clip(0)
    table["value"] = 0.3 + 0.1 * size + 0.01 * table["shots"] + tuned * (0.2 - 0.05 * size)
    table["value"] += 0.001 * table["task"].map(list(tasks).index) - 2 * (table["metric"] == "logprob")
    return table.assign(stderr=0.01, chance=0.25)


def test_a_table_gives_a_page_on_which_text_stays_text(tmp_path):
    table = scores([MARKUP]).replace({"model": {"tiny": "_$x^$\a"}})
    table["note"] = np.where(table["model"] == "large", "distilled", "")
    answer = write_task_report(tmp_path, table, title=MARKUP)
    assert "exact_match of small (10M): zero-shot 0.400 ± 0.010, few-shot 0.480 ± 0.010, fine-tuned 0.550" in answer
    assert "by 0.120 ± 0.014 at 1M and by 0.070 ± 0.014 at 10M; its lead shrinks" in answer
    page = Page(tmp_path / "report.html")
    assert page.tags.count("img") == 4 and "script" not in page.tags
    assert {"2-shot", "8-shot", "large (distilled)", "0.580 ± 0.010"} <= set(page.texts)
    assert {MARKUP, "_$x^$  (1M)", "Chance"} <= set(Page(tmp_path / "figures/shots.svg").texts)
    gap = pd.read_csv(tmp_path / "figures/gap.csv").sort_values("x")
    assert gap["y"].tolist() == pytest.approx([0.12, 0.07, 0.02])
    assert set(pd.read_csv(tmp_path / "figures/companions.csv")["y_is"]) == {"exact_match", "logprob"}


def test_the_line_joins_the_best_trained_model_of_each_size_and_no_marked_one():
    table = scores().query("setting == 'zero-shot'").assign(loss=3.0, note="")
    rivals = [table.assign(model=table["model"] + " short", loss=4.0, value=0.9)]
    rivals.append(table.head(1).assign(model="student", params=3e6, loss=2.0, note="distilled"))
    line = score_figures.by_scale(read_scores(pd.concat([*rivals, table]))).figure.axes[0].lines[1]
    assert line.get_xydata() == pytest.approx(np.array([[1e6, 0.3], [1e7, 0.4], [1e8, 0.5]]))


def test_a_mean_is_over_the_same_tasks_everywhere_and_over_one_metric():
    table = scores(list("abcdefg")).query("not (task == 'f' and model == 'tiny' and setting == 'few-shot')")
    table.loc[table["task"] == "g", ["metric", "value"]] = table[["metric", "value"]].replace("exact_match", "bleu")
    means = score_figures.by_scale(read_scores(table)).numbers.query("series == 'zero-shot'")
    assert set(means["task"]) == {"Mean of 5 tasks"} and means["y"].tolist() == pytest.approx([0.302, 0.402, 0.502])
    assert (means["high"] - means["y"]).tolist() == pytest.approx([0.01 / 5**0.5] * 3)


def test_a_missing_score_leaves_the_main_metric_as_it_is():
    table = scores()
    table.loc[0, "value"] = np.nan
    assert set(read_scores(table).main["metric"]) == {"exact_match"}


def test_checkpoints_lie_along_compute_and_only_the_last_along_size():
    table = scores().query("setting == 'zero-shot'")
    steps = pd.concat([table.assign(step=9, tokens=9e9), table.assign(step=1, tokens=1e9, value=0.0)])
    points = score_figures.by_scale(read_scores(steps)).numbers
    assert points.query("x_is == 'Parameters'")["y"].tolist() == pytest.approx([0.3, 0.4, 0.5])
    assert sorted(points.query("x_is == 'Training FLOPs' and y == 0")["x"]) == [6e15, 6e16, 6e17]


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    (tmp_path / "my scores.csv").write_text(
        "\ufeffResults\r\n\r\nModel;Params (M);Benchmark;Setting;Score (%)\r\n"
        "GPT;125;PIQA;Zero Shot;62,5\r\ngpt;125;piqa;5-shot;64,0\r\nGPT;125;PIQA;Finetuned;n/a\r\nAverage;;;;63,25\r\n",
        encoding="utf-8",
    )
    frame = read_scores(tmp_path / "my scores.csv").frame[["model", "params", "task", "setting", "shots", "value"]]
    assert frame.to_numpy().tolist() == [
        ["GPT", 125e6, "PIQA", "zero-shot", 0, 0.625],
        ["GPT", 125e6, "PIQA", "few-shot", 5, 0.64],
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(columns="params"), "no column 'params'"),
        (lambda table: table.drop(columns=["setting", "shots"]), "no column 'setting'"),
        (lambda table: table.drop(columns="metric"), "rows 1 and 2 give different scores"),
        (lambda table: table.assign(setting="prompted"), "row 1, column 'setting': 'prompted' is not zero-shot"),
        (lambda table: table.assign(shots=3), "'zero-shot' does not go with 3 shots"),
        (lambda table: table.assign(stderr=-1), "row 1, column 'stderr': -1 must be at least 0"),
        (lambda table: table.assign(params=np.arange(24) + 1), "has another size"),
        (lambda table: table.assign(value=None), "no score"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(InputError, match=message):
        read_scores(change(scores()))


def test_fine_tuning_that_is_behind_is_said_to_trail():
    rows = [
        ("a", 1e6, "5-shot", 0.8),
        ("a", 1e6, "fine-tuned", 0.5),
        ("b", 1e7, "5-shot", 0.9),
        ("b", 1e7, "fine-tuned", 0.8),
    ]
    table = pd.DataFrame(rows, columns=["model", "params", "setting", "value"]).assign(task="t", stderr=0.01)
    assert read_scores(table).describe()[-1] == (
        "t: fine-tuning trails few-shot by 0.300 ± 0.014 at 1M and by 0.100 ± 0.014 at 10M; the gap shrinks with size."
    )
