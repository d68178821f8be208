"""No score replaces or hides another, only scores of the same items are compared, and caveats are said."""

import json
import shutil

import pandas as pd
import pytest
import tokenizers
import yaml

import scaling
from scaling import api
from scaling.data.tokenizer import JsonTokenizer
from scaling.errors import InputError
from scaling.evaluate import Evaluation, Protocol, load_task
from scaling.inference import LanguageModel
from scaling.report.scores import read_scores
from tests.evaluate.test_evaluation import saved_items, write_task
from tests.inference.tiny import Tiny, tiny
from tests.support import prose, run_folders, write_jsonl, write_study

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("identity")
    (folder / "task").mkdir()
    write_task(folder / "task")
    api.train(write_study(folder, tokens=2560, compare={"tasks": "task/pick.yaml"}), folder / "out")
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def accuracies(out):
    return pd.read_csv(out / "tasks.csv", dtype={"model": str}).query("metric == 'acc'")


@pytest.mark.parametrize("place", ["out", "elsewhere"])
def test_each_way_of_scoring_keeps_its_own_row(copy, place):
    task, other = copy / "task/pick.yaml", shutil.copytree(copy / "task", copy / "other")
    shutil.copy(task.with_name("validation.jsonl"), task.with_name("test.jsonl"))
    (other / "validation.jsonl").write_text((other / "validation.jsonl").read_text().replace('"q": "', '"q": "a'))
    ways = [{}, {"limit": 5}, {"split": "test"}, {"data": other}, {"dtype": "bfloat16"}, {"description": "a"}]
    ways += [{"shots": 1}, {"shots": 1, "seeds": 7}, {"shots": 1, "fixed_shots": True}]
    found = [scaling.evaluate_model(copy / "out", task, out=copy / place, **way)[0] for way in ways * 2]
    table = pd.read_csv(copy / place / "tasks.csv").query("metric == 'logprob'")
    assert sorted(table["value"]) == pytest.approx(sorted(result.metrics["logprob"] for result in found[: len(ways)]))
    shown = read_scores(copy / place / "tasks.csv").rows()[1:]
    assert sum(cell.count("±") for row in shown for cell in row) == len(ways)
    assert "bfloat16" in read_scores(copy / place / "tasks.csv").caveats[-1]


def test_a_shorter_study_does_not_hide_the_full_score(copy):
    results = scaling.sweep(copy / "study.yaml", copy / "out", settings={"compare.limit": 5})
    assert sorted(accuracies(copy / "out")["items"]) == [5, 13]
    assert results.summary.index("pick (validation, 13 items)") < results.summary.index("pick (validation, 5 items)")


def test_a_run_of_another_study_is_not_taken_for_the_one_with_its_id(copy):
    write_jsonl(copy / "corpus.jsonl", prose(seed=1))
    api.train(copy / "study.yaml", copy / "second")
    (run,) = run_folders(copy / "second")
    scaling.evaluate_model(run.path, copy / "task/pick.yaml", out=copy / "out")
    own, other = accuracies(copy / "out").to_dict("records")
    assert other["model"].startswith(f"{own['model']} (") and pd.isna(other["loss"]) and own["loss"] > 0


def test_the_report_compares_only_scores_of_the_same_items():
    rows = [("few-shot", 4, 100, 0.6), ("fine-tuned", 0, 5, 1.0)]
    table = pd.DataFrame(rows, columns=["setting", "shots", "items", "value"]).assign(model="m", params=1e6, task="t")
    assert read_scores(table).gaps.empty
    assert list(read_scores(table.assign(items=100)).gaps["value"]) == [pytest.approx(0.4)]
    tasks = pd.concat(table.assign(task=name, setting="zero-shot", shots=0) for name in "abcde")
    (line,) = read_scores(tasks).describe()
    assert line.startswith("Mean of 5 tasks") and "0.600" in line


def test_shots_that_never_fit_give_no_few_shot_score(copy):
    rows = [{"q": text, "a": "a", "b": "b", "label": 0} for text in prose(9, words=30)]
    (copy / "task/validation.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    results = scaling.sweep(copy / "study.yaml", copy / "out", settings={"compare.shots": [0, 8]})
    assert set(results.tasks["setting"]) == {"zero-shot"} and "few-shot" not in results.summary
    for text in (results.summary, (copy / "out/report.html").read_text()):
        assert "none of the shots fit the context" in text and "9 of 9 items were truncated" in text


def write(folder, rows, **task):
    pd.DataFrame(rows).to_json(folder / "validation.jsonl", orient="records", lines=True)
    (folder / "own.yaml").write_text(yaml.safe_dump({"data": ".", "prompt": "{{q}}:"} | task))
    return folder / "own.yaml"


@pytest.mark.parametrize("label", [0, 1])
def test_a_tie_counts_as_a_guess_in_either_order(tmp_path, caplog, label):
    uniform = Tiny("modern")
    uniform.params["head"] = uniform.params["head"] * 0
    task = write(
        tmp_path,
        {"q": ["a", "b"]},
        choices=["1", "2"],
        labels=["x", "y"],
        label="xy"[label],
        metrics=["acc", "acc_norm", "mcc"],
    )
    (result,) = scaling.evaluate_model(uniform.on(None), task)
    assert ([result.metrics[name] for name in ("acc", "acc_norm", "mcc")], result.ties) == ([0.5, 0.5, 0], 2)
    assert "2 of 2 items have choices that tie" in caplog.text


def test_answers_that_generation_can_never_give(tmp_path, caplog):
    model, long = tiny("modern").model, "1234567"
    with pytest.raises(InputError, match=r"row 2: the answer .* holds '\\n'"):
        scaling.evaluate_model(model, write(tmp_path, {"q": "a", "a": ["1", "1\n2"]}, target="{{a}}"))
    with pytest.raises(InputError, match="can generate none of the correct answers"):
        scaling.evaluate_model(model, write(tmp_path, {"q": "a", "a": [long]}, target="{{a}}", max_tokens=4))
    (result,) = scaling.evaluate_model(
        model, write(tmp_path, {"q": "a", "a": ["1", long]}, target="{{a}}", max_tokens=4)
    )
    assert result.unreachable == 1 and "1 of 2 items have no correct answer" in caplog.text


def test_an_answer_for_which_a_long_prompt_leaves_no_room(tmp_path):
    task = write(tmp_path, {"q": ["1" * 200], "a": ["2" * 60]}, target="{{a}}")
    with pytest.raises(InputError, match=r"after their prompt, in its context \(96\)"):
        scaling.evaluate_model(tiny("modern").model, task)


def test_the_unknown_token_is_never_a_right_answer(tmp_path, caplog):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "a": 1, "</s>": 2}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    flat = Tiny("modern", vocab=3)
    flat.params["head"] = flat.params["head"] * 0  # so the greedy token is the first, the unknown one
    model = LanguageModel.from_params(
        flat.config, flat.params, JsonTokenizer(words.to_str().encode(), settings={"eos_token": "</s>"})
    )
    task = write(tmp_path, {"q": "a", "a": ["猫", "a", "a"]}, target="{{a}}", metrics="acc")
    (result,) = scaling.evaluate_model(model, task)
    assert (result.metrics["acc"], result.unknown) == (0, 1) and "its unknown token" in caplog.text
    with pytest.raises(InputError, match="no tokens for most of the text"):
        scaling.evaluate_model(model, write(tmp_path, {"q": "a", "a": ["猫"]}, target="{{a}}", metrics="acc"))


def test_a_name_never_passes_to_another_model(tmp_path):
    task = write_task(tmp_path)[0]
    for preset in ("modern", "gpt1"):
        scaling.evaluate_model(tiny(preset).model, task, out=tmp_path / "out")
    names = set(accuracies(tmp_path / "out")["model"])
    assert len(names) == 2 and all(name.startswith("model (") for name in names)


def test_a_description_is_filled_in_from_the_item(tmp_path):
    task = write(tmp_path, {"q": ["a", "b"], "subject": ["law", "art"]}, target="1", description="About {{subject}}.")
    (result,) = scaling.evaluate_model(tiny("modern").model, task, shots=1)
    assert [item["prompt"] for item in saved_items(result.saved[0])] == [
        "About law.\n\nb: 1\n\na:",
        "About art.\n\na: 1\n\nb:",
    ]


@pytest.mark.parametrize(
    "prompt",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% set long = q * 99999 %}{% for i in long %}{% for j in long %}{% endfor %}{% endfor %}",
        "{% macro twice(n) %}{% if n %}{{ twice(n - 1) }}{{ twice(n - 1) }}{% endif %}{% endmacro %}{{ twice(60) }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ q * 99999999999 }}",
    ],
    ids=["ranges", "texts", "macro", "power", "product"],
)
def test_a_template_that_would_not_end_is_refused(tmp_path, prompt):
    with pytest.raises(InputError, match="limit of 100,000 steps"):
        Evaluation(load_task(write(tmp_path, {"q": ["a"]}, target="1", prompt=prompt)), Protocol())


def test_a_split_must_be_whole_and_of_one_version(tmp_path):
    task = load_task(write(tmp_path, {"q": ["a"]}, target="1"))
    part = (tmp_path / "validation.jsonl").rename(tmp_path / "validation-00000-of-00002.jsonl")
    with pytest.raises(InputError, match="lacks 1 of the 2 parts"):
        Evaluation(task, Protocol())
    shutil.copy(part, tmp_path / "validation-00001-of-00002.jsonl")
    assert len(Evaluation(task, Protocol()).items) == 2
    for name in ("validation-00000-of-00001.jsonl", "validation-00001-of-00002-ab12.jsonl"):
        shutil.copy(part, tmp_path / name)
        with pytest.raises(InputError, match="two versions"):
            Evaluation(task, Protocol())
        (tmp_path / name).unlink()
    (tmp_path / "own").mkdir()
    with pytest.raises(InputError, match="could be the data of own"):
        Evaluation(task, Protocol())


@pytest.mark.parametrize(
    "keys",
    [
        {"prompt": "{{q}} is ", "before_answer": ""},
        {"before_answer": "\n"},
        {"before_answer": " = "},
        {"stop": [" ", "\n"]},
        {"prompt": "{{q}} s", "before_answer": ""},
    ],
    ids=["space", "line end", "sign", "one word", "within a word"],
)
def test_a_fine_tune_writes_what_it_learnt_however_prompt_and_answer_are_joined(finished, tmp_path, keys):
    answers = {"1": "tu", "2": "ab"}
    task = write(
        tmp_path,
        {"q": list(answers), "a": list(answers.values())},
        target="{{a}}",
        metrics=["exact_match", "acc"],
        **keys,
    )
    (tmp_path / "train.jsonl").write_text((tmp_path / "validation.jsonl").read_text() * 160)
    (run,) = run_folders(finished / "out")
    result = scaling.finetune(run.path, task, tmp_path / "tuned", settings={"precision": "float32"})
    assert (result.metrics["exact_match"], result.metrics["acc"]) == (1, 1)
    assert list(scaling.load_tuned(tmp_path / "tuned").predict({"q": list(answers)})["prediction"]) == ["tu", "ab"]
