"""Task files, and the rows that they read."""

import gzip
import importlib
import json

import numpy as np
import pandas as pd
import pytest

from scaling.errors import InputError
from scaling.evaluate import Evaluation, Protocol, built_in_tasks, load_task
from scaling.evaluate.items import Item

TASK = 'data: .\nprompt: "{{review_text}} is"\nchoices: [bad, good]\nlabel: "{{label}}"\n'
CLEAN = [("dull, long", 0), ('a "joy" 三国', 1), ("NA", 1)]


def items_of(folder, task=TASK, **files):
    (folder / "task.yaml").write_text(task)
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_bytes(text.encode())
    return Evaluation(load_task(folder / "task.yaml"), Protocol()).items


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "files",
    [
        {"validation_csv": 'review_text,label\n"dull, long",0\n"a ""joy"" 三国",1\nNA,1\n'},
        {"Validation_CSV": '\ufeffMine\r\nLabel;Review Text\r\n0;dull, long\r\n;\r\n1,0;a "joy" 三国\r\n1E+00;NA\r\n'},
        {"validation_txt": 'review_text\tlabel\ndull, long\tBad\na "joy" 三国\t good \nNA\tGOOD\n'},
        {"validation_jsonl": jsonl(*({"Review_Text": text, "label": float(label)} for text, label in CLEAN))},
    ],
)
def test_files_as_people_save_them(files, tmp_path):
    expected = [([f"{text} is"] * 2, ["bad", "good"], label) for text, label in CLEAN]
    assert [item[1:4] for item in items_of(tmp_path, **files)] == expected


def test_parquet_in_shards_with_nested_fields(tmp_path):
    row = {"question": "Q", "choices": {"text": ["2", "0", "1"], "label": ["1", "2", "3"]}}
    for shard, key in enumerate("13"):
        pd.DataFrame([row | {"answerKey": key}]).to_parquet(tmp_path / f"test-0000{shard}-of-00002.parquet")
    assert [item.label for item in Evaluation(load_task("arc_easy"), Protocol(), str(tmp_path)).items] == [0, 2]


@pytest.mark.parametrize(
    ("task", "rows", "message"),
    [
        (TASK, "review_text,label\na,0\n\nb,2\n", r"validation.csv, row 4: the label '2' is outside the choices"),
        (TASK, "review_text,label\na,0\nb,-1\n", r"row 3: the label '-1' is outside"),
        (TASK, "review_text,label\na,0\nb,0.5\n", r"row 3: the label '0.5' is outside"),
        (TASK, "review_text,label\na,0\n,1\n", r"validation.csv, row 3: the field 'review_text' is missing or empty"),
        (TASK, "text,label\na,0\n", r"row 2: the field 'review_text' is missing or empty; the row has text, label"),
        (TASK, "review_text,label,Label\na,0,1\n", "more than one column is named 'label'"),
        (TASK + "labels: [1, 2]", "review_text,label\na,0\n", r"row 2: the label '0' is outside the choices \(1, 2\)"),
        (TASK.replace("bad, good", "1, 2"), "review_text,label\na,1\n", "row 2: the label '1' could be"),
        (TASK.replace("[bad, good]", '"{{label}}"'), "review_text,label\na,0\n", "row 2: `choices` must give a list"),
        (TASK.replace("_text", "_text.__class__.__mro__"), "review_text,label\na,0\n", "row 2: .*unsafe"),
        (TASK.replace("_text", "_text.title"), "review_text,label\na,0\n", "row 2: .*expected text"),
        (TASK.replace("{{review_text}}", "{review_text}"), "", "task.yaml: prompt: .* write {{review_text}}"),
        (TASK.replace("{{review_text}} is", "review_text"), "review_text,label\na,0\n", "write {{review_text}}"),
        (TASK + "split: test", "review_text,label\na,0\n", "no file of the split 'test'"),
        (TASK + "metric: acc", "", "task.yaml: unknown key 'metric'; did you mean 'metrics'"),
        (TASK + "metrics: bleu", "", "task.yaml: a task with `choices` has no metric 'bleu'"),
        (TASK + "label: x", "", "task.yaml: line 5: the key 'label' is given twice"),
        (TASK + "target: x", "", "task.yaml: with `choices`, give one `target`"),
        (TASK + "ignore: (", "", "task.yaml: ignore.0: '\\(' is not a regular expression"),
        (TASK + "replace: [[a, '\\1']]", "", "task.yaml: replace"),
        (TASK.replace("}} is", "} is"), "", "task.yaml: prompt: the template .* is malformed"),
        (TASK.replace('"{{label}}"', "{{label}}"), "", "task.yaml: line 4"),
        (TASK.replace("label:", "#"), "", "`choices` and `label` go together"),
        ("prompt: [a", "", "task.yaml.*\n.*line 1"),
    ],
)
def test_faults_are_refused_with_their_file_and_row(task, rows, message, tmp_path):
    with pytest.raises(InputError, match=message):
        items_of(tmp_path, task, validation_csv=rows)


def test_a_fault_past_the_limit_or_among_the_shots_is_found_too(tmp_path):
    good, bad = "review_text,label\na,0\nb,1\n", "review_text,label\na,0\nb,1\nc,7\n"
    items_of(tmp_path, validation_csv=good, train_csv=bad, test_csv=bad)
    for protocol, name in ((Protocol(shots=1), "train"), (Protocol(limit=1, split="test"), "test")):
        with pytest.raises(InputError, match=f"{name}.csv, row 4"):
            Evaluation(load_task(tmp_path / "task.yaml"), protocol)
    with pytest.raises(InputError, match="each hold validation"):
        items_of(tmp_path, validation_tsv=good)


def test_wikitext_is_scored_by_article_and_counted_before_it_is_cleaned(tmp_path):
    lines = [
        "",
        " = One = \n",
        "",
        " A 1 @,@ 000 ( or so ) , it 's . \n",
        "",
        " = = Part = = \n",
        "",
        " = Two = \n",
        "x\n",
    ]
    (tmp_path / "test.jsonl.gz").write_bytes(gzip.compress(jsonl(*({"text": line} for line in lines)).encode()))
    first, second = Evaluation(load_task("wikitext"), Protocol(), str(tmp_path)).documents
    assert first.text == " = One =\n\nA 1,000 (or so), it's.\n\n== Part ==\n"
    assert first.bytes == len(" = One = \n \n A 1 @,@ 000 ( or so ) , it 's . \n \n = = Part = = \n ")
    assert second.text == " = Two =\nx"


# For each task: an example as its TFDS builder yields it, the same as a row of a file, and the item's label.
NLI, PAIR = {"premise": "P.", "hypothesis": "H"}, {"sentence1": "A", "sentence2": "B"}
BLANK, SCENE = (
    {"sentence": "So _ won.", "option1": "A", "option2": "B"},
    {"activity_label": "Cook", "endings": ["x ", "y"]},
)
SUM, ARC = {"context": "\n\nQ: 1 plus 2?\n\nA:", "completion": " 3"}, {"text": ["x", "y"], "label": ["A", "B"]}
EXAMPLES = {
    "arc_easy": ({"question": "Q", "choices": ARC, "answerKey": "B"}, None, 1),
    "piqa": ({"goal": "G", "sol1": "1", "sol2": "0", "label": 1}, None, 1),
    "winogrande": (BLANK | {"label": "2"}, BLANK | {"answer": "2"}, 1),
    "hellaswag": (
        SCENE | {"context": "A pan. a man", "source_id": "activitynet~v", "label": 1},
        SCENE | {"ctx_a": "A pan.", "ctx_b": "a man", "label": "1"},
        1,
    ),
    "copa": ({"premise": "P.", "choice1": "X", "choice2": "Y", "question": "cause", "label": "choice2"}, None, 1),
    "boolq": ({"passage": "P", "question": "q", "label": "True"}, None, 1),
    "cb": (NLI | {"label": "neutral"}, None, 2),
    "sst2": ({"sentence": "S", "label": "positive"}, None, 1),
    "cola": ({"sentence": "S", "label": "acceptable"}, None, 1),
    "rte": (PAIR | {"label": "not_entailment"}, None, 1),
    "stsb": (PAIR | {"label": 3.75}, None, 4),
    "mrpc": (PAIR | {"label": "equivalent"}, None, 1),
    "nq_open": ({"question": "q", "answer": ["x", "y"]}, None, None),
    "lambada_standard": ({"passage": "a b c\n"}, {"text": "a b c"}, None),
} | dict.fromkeys(
    ("arithmetic_2da", "arithmetic_3da", "arithmetic_2dm", "cycle_letters", "reversed_words"), (SUM, None, None)
)


def test_built_in_tasks_read_the_fields_of_their_tfds_builders(tmp_path, monkeypatch):
    """The builders encode the examples with their own features. Nothing is downloaded."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    from scaling.data.tfds import tfds

    importlib.import_module("tensorflow_datasets.text")
    monkeypatch.setattr("tensorflow_datasets.text.super_glue.tf", np)  # all that it takes from TensorFlow is int32

    class OneExample(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {task.data.tfds_splits.get(task.split, task.split): self._generate_examples()}

        def _generate_examples(self):
            assert set(example) <= set(features)
            yield (
                0,
                {
                    name: example.get(name, "" if isinstance(features[name], tfds.features.Text) else 0)
                    for name in features
                },
            )

    assert set(EXAMPLES) == {name for name in built_in_tasks() if load_task(name).data.tfds}
    for name, (example, row, label) in EXAMPLES.items():
        task = load_task(name)
        features = tfds.builder(task.data.tfds).info.features
        builder = OneExample(data_dir=str(tmp_path / name))
        builder.download_and_prepare(file_format="array_record")
        (tmp_path / f"{name}.jsonl").write_text(jsonl(row or example))
        from_tfds, from_file = (
            Evaluation(task, Protocol(), data).items for data in (builder.data_dir, f"{tmp_path}/{name}.jsonl")
        )
        assert from_tfds == from_file == [Item(1, *from_file[0][1:3], label, 3.75 if task.values else None)], name


def test_a_task_that_tfds_lacks_says_where_its_data_is():
    with pytest.raises(InputError, match=r"needs --data: .*multi30k/dataset"):
        Evaluation(load_task("multi30k"), Protocol())
