import csv
import gzip
import io

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from scaling.errors import InputError
from scaling.io import tables
from scaling.io.tables import csv_bytes, read_table

CLEAN = "size,loss\n70000000,3.512\n1400000000,2.75\n"
VALUES = {"size": [7e7, 1.4e9], "loss": [3.512, 2.75]}


def read(source):
    table = read_table(source, lambda name: name.strip().lower() in VALUES)
    return {name.lower(): table.numbers(name).tolist() for name in table.cells if name.lower() in VALUES}


def saved(tmp_path, content, name="table.csv"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n\n,,\n"),
        'My runs, "March"; final\n\nexported by,me,on,Monday\n' + CLEAN,
        "sep=;\nSIZE;Loss\n70M;3,512\n1,4b;2,75\n",
        "size;loss\n70.000.000;3,512\n1.400.000.000;2,750\n",
        "size;loss\n70\u00a0000\u00a0000;3,512\n1,4E+9;2,75\n",
        'size,loss\n"70,000,000",3.512\n"1,400,000,000",2.750\n',
        ",size,loss\n0,７０M,3.512\n1,1_400_000_000,275%\n",
    ],
)
def test_text_as_people_save_it(tmp_path, text):
    assert read(saved(tmp_path, text)) == VALUES


def test_other_formats(tmp_path):
    frame = pd.DataFrame(VALUES)
    frame.to_parquet(tmp_path / "a.PARQUET")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    saved(tmp_path, gzip.compress(CLEAN.encode()), "a.csv.gz")
    book = openpyxl.Workbook()
    book.active.append(["notes", "come", "first"])
    sheet = book.create_sheet()
    for row in (["My runs"], [], [None, "Size", "Loss"], [None, "70M", 3.512], [], [None, 1.4e9, 2.75]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    for source in (frame, frame.set_index("size"), *tmp_path.iterdir()):
        assert read(source) == VALUES
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="each hold such a table"):
        read(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "title\n\nsize,loss\n1,2\n2,about 3\n", "row 5, column 'loss': 'about 3' is not a number"),
        ("a.csv", "size,loss\n1,inf\n", "row 2, column 'loss'"),
        ("a.csv", "size,loss\n1e999,1\n", "row 2, column 'size'"),
        ("a.csv", 'size,loss\n"125,000",2\n', "row 2, column 'size': '125,000' could be 125000 or 125"),
        ("a.csv", "size;loss\n125.000;2,5\n", "row 2, column 'size': '125.000' could be"),
        ("a.csv", "size;loss\n125,000;2.5\n", "row 2, column 'size': '125,000' could be"),
        ("a.csv", "size;loss\n1;2,5\n2;2.4\n", "row 3, column 'loss'.*another decimal mark"),
        ("a.csv", "size,loss\n1,2,5\n", "row 2: it has more cells"),
        ("a.csv", 'size,loss,note\n1,2,"open\n3,4,x\n', "row 2: check its quotes"),
        ("a.csv", "size,loss,loss\n1,2,3\n", "two columns are named 'loss'"),
        ("a.csv", "size,loss\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", "size,loss\né,1\n".encode("latin-1"), "line 2: the text is not UTF-8"),
        ("a.jsonl", '{"size": 1}\n{"size": \n', "line 2"),
        ("a.jsonl", '{"size": 1, "size": 2}\n', "given twice"),
        ("a.jsonl", '{"size": true}\n', "row 1, column 'size'"),
        ("a.xlsx", CLEAN, "cannot read"),
        ("a.parquet", CLEAN, "cannot read"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot read"),
        ("a.xls", CLEAN, "save it as xlsx"),
    ],
)
def test_refusals_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, content, name))


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 20), ("MAX_ROWS", 1)])
def test_limits(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(tables, limit, value)
    with pytest.raises(InputError, match="too large"):
        read(saved(tmp_path, CLEAN))


@given(st.lists(st.floats(1e-9, 1e25), min_size=1, max_size=5), st.sampled_from([",.", ";,", ";.", "\t."]))
def test_any_number_survives_any_convention(tmp_path_factory, values, marks):
    text = pd.DataFrame({"size": 0.5, "loss": values}).to_csv(sep=marks[0], decimal=marks[1], index=False)
    assert read(saved(tmp_path_factory.getbasetemp(), text))["loss"] == values


@given(st.lists(st.text("=+-@\t\r\n ,\"'a1$", min_size=1), min_size=1, max_size=4))
def test_written_text_is_never_a_formula(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(csv_bytes(pd.DataFrame({"=name": texts, "value": -1 / 3})))
    header, *rows = csv.reader(io.StringIO(path.read_bytes().decode(), newline=""))
    assert header == ["'=name", "value"]
    for text, (cell, value) in zip(texts, rows, strict=True):
        assert cell in (text, f"'{text}")
        assert not cell.lstrip().startswith(tuple("=+-@"))
        assert float(value) == -1 / 3


def texts_in(path):
    return read_table(path, lambda name: name in ("text", "label")).cells["text"].tolist()


@given(
    st.lists(st.text(' "ab,;\t\n', min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@example(["    return x", "w " * 70_000], ",", csv.QUOTE_MINIMAL)
def test_text_arrives_as_it_was_written(tmp_path_factory, texts, separator, quoting):
    content = pd.DataFrame({"text": texts, "label": 1}).to_csv(sep=separator, quoting=quoting, index=False)
    try:
        assert texts_in(saved(tmp_path_factory.getbasetemp(), content)) == texts
    except InputError as error:
        assert separator == "\t" and "may be text" in str(error)


@pytest.mark.parametrize(
    "texts",
    [['"Opened', "between", 'closed"'], ['"Whole"', "plain"], ['"Yes," he said', 'a 5" nail'], ['"Never closed', "a"]],
)
def test_quotation_marks_in_a_plain_tsv_are_text(tmp_path, texts):
    assert texts_in(saved(tmp_path, "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "a.tsv")) == texts


def test_a_plain_tsv_with_spare_tabs(tmp_path):
    assert texts_in(saved(tmp_path, 'text\tlabel\n"a\t1\t\nb"\t1\t\n', "a.tsv")) == ['"a', 'b"']


@pytest.mark.parametrize("texts", [["Prices\ntea\t3", 'She said "hi"'], ["def f():\n\treturn 1"]])
def test_a_tsv_that_pandas_quoted(tmp_path, texts):
    assert texts_in(saved(tmp_path, pd.DataFrame({"id": 1, "text": texts}).to_csv(sep="\t", index=False))) == texts


@pytest.mark.parametrize("content", ["text, label\n  a, 1\n", '"notes, if any",text\n,  a\n'])
def test_indentation_is_text_where_it_follows_no_spaced_separator(tmp_path, content):
    assert texts_in(saved(tmp_path, content)) == ["  a"]


def test_a_tsv_of_one_column(tmp_path):
    assert texts_in(saved(tmp_path, "text\nyes, please\n", "a.tsv")) == ["yes, please"]
    with pytest.raises(InputError, match="may join several lines"):
        texts_in(saved(tmp_path, 'text\n"one\ntwo"\n', "a.tsv"))


def test_a_hidden_sheet_is_not_read(tmp_path):
    book = openpyxl.Workbook()
    for sheet, text in ((book.create_sheet(index=0), "old"), (book.worksheets[1], "new")):
        sheet.append(["text", "label"] if text == "old" else ["text"])
        sheet.append([text])
        sheet.sheet_state = "hidden" if text == "old" else "visible"
    book.save(tmp_path / "a.xlsx")
    assert texts_in(tmp_path / "a.xlsx") == ["new"]
