import bz2
import csv
import gzip
import io
import itertools
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jobctl import InputError
from jobctl.core.data import compression
from jobctl.core.data.formats import Reader

ROWS = [{"prompt": f'Café {n}; "a, b"\tc', "completion": f"line\n{n}"} for n in range(7)]
FORMS = [("prompt", "completion")]


def table(rows, delimiter, ending="\n", header=True):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending)
    if header:
        writer.writerow(rows[0].keys())
    writer.writerows(row.values() for row in rows)
    return text.getvalue()


def parquet(rows):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink, row_group_size=3)
    return sink.getvalue()


LINES = "\n".join(map(json.dumps, ROWS))
SAVED = {
    "a.jsonl": LINES.encode(),
    "bom.jsonl": ("\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n")).encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.csv.xz": lzma.compress(table(ROWS, ",").encode()),
    "a.jsonl.zst": compression.library_for("a.zst").compress(LINES.encode()),
    "array.json.zst": compression.library_for("a.zst").compress(json.dumps({"data": ROWS}, indent=1).encode()),
    "sep.csv": ("sep=|\r\n" + table(ROWS, "|", "\r\n")).encode("utf-8-sig"),
    "title.csv": ("Questions, 2026;\n\nfrom the lab;\n" + table(ROWS, ";")).encode(),
    "title.tsv": ('The 5" set\n' + table(ROWS, "\t")).encode(),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
    "a.csv": table(ROWS, ",").encode(),
    "EXCEL.CSV": ("\r\n" + table(ROWS, ";", "\r\n").replace("prompt", "Prompt ") + ";\r\n").encode("utf-8-sig"),
    "a.tsv": table(ROWS, "\t").encode(),
    "bare.tsv": table(ROWS, "\t", header=False).encode(),
    "a.parquet": parquet(ROWS),
}


def reader(tmp_path, name, content, start=(0, 0), **options):
    (tmp_path / name).write_bytes(content)
    return Reader(str(tmp_path / name), name, options, FORMS, start, FORMS)


@pytest.mark.parametrize("name", SAVED)
def test_every_format_reads_the_same_and_goes_on_from_any_mark(tmp_path, name):
    whole = list(reader(tmp_path, name, SAVED[name]))
    assert [record for _, record in whole] == ROWS
    for count in range(1, len(ROWS) + 1):
        first = reader(tmp_path, name, SAVED[name])
        rows = iter(first)
        list(itertools.islice(rows, count))
        assert list(reader(tmp_path, name, SAVED[name], first.mark)) == whole[count:]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(*[st.text(st.characters(codec="utf-8", exclude_characters="\0"))] * 2), min_size=1),
    st.sampled_from(",;\t"),
)
def test_whatever_a_spreadsheet_writes_reads_back(tmp_path, pairs, delimiter):
    rows = [{"prompt": f"p{prompt}", "completion": completion} for prompt, completion in pairs]
    assert [row for _, row in reader(tmp_path, "a.csv", table(rows, delimiter, "\r\n").encode())] == rows


@pytest.mark.parametrize(
    ("name", "content", "where", "words"),
    [
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "a.csv:4", "3 values"),
        ("a.csv", b"prompt,completion\na\n", "a.csv:2", "1 values"),
        ("a.tsv", b'prompt\tcompletion\n"Hi" she said\tb\n', "a.tsv:2", "quoted: false"),
        ("a.csv", "prompt,completion\né,b".encode("cp1252"), "a.csv:2", "UTF-8"),
        ("a.csv", "prompt,completion\na,b".encode("utf-16"), "a.csv:1", "UTF-8"),
        ("a.json", b'[\n{"a": 1},\n{"a": }\n]', "a.json:3", "not JSON"),
        ("a.json", b'[\n{"a": 1},\n\n7]', "a.json:4", "not a JSON object"),
        ("a.json", b'{"data": [\n{"a": 1}]}\n{"data": [{"a": 2}]}', "a.json:2", "more after the array"),
        ("a.json", b'[{"a": 1},\n{"a": "\xe9"}]', "a.json:2", "UTF-8"),
        ("a.json", b'[{"a": 1},\n', "a.json:2", "not JSON"),
        *[(name, SAVED[name][:-9], name, "not a whole") for name in SAVED if compression.suffix_of(name)],
        *[(name, LINES.encode(), name, "not a whole") for name in SAVED if compression.suffix_of(name)],
        ("a.parquet", parquet(ROWS)[:-9], "a.parquet", "not a whole parquet"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, name, content, where, words):
    with pytest.raises(InputError) as caught:
        list(reader(tmp_path, name, content))
    assert caught.value.problems[0].where == where
    assert words in str(caught.value)


def test_lines_that_each_begin_like_a_wrapped_array_are_all_read(tmp_path):
    rows = [{"data": [{"text": "inner"}], "text": "First."}, {"data": [2], "text": "Second."}]
    assert [row for _, row in reader(tmp_path, "a.json", "\n".join(map(json.dumps, rows)).encode())] == rows


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(st.lists(st.text(st.characters(codec="utf-8")) | st.none() | st.floats(0, 1), max_size=30), st.integers(12, 40))
def test_an_array_reads_the_same_wherever_its_blocks_end(tmp_path, monkeypatch, values, block):
    monkeypatch.setattr("jobctl.core.data.json_arrays._BLOCK_CHARACTERS", block)
    rows = [{"value": value} for value in values]
    read = list(reader(tmp_path, "a.json", json.dumps({"data": rows, "more": [1]}, indent=0).encode()))
    assert read == [(f"a.json:{3 + 3 * number}", row) for number, row in enumerate(rows)]


def test_a_table_may_have_plain_quotes_and_its_columns_named_from_outside(tmp_path):
    rows = reader(tmp_path, "a.tsv", b'"Hi" she said\t1\n', quoted=False, header=["text", "label"])
    assert list(rows) == [("a.tsv:1", {"text": '"Hi" she said', "label": "1"})]


def test_a_saved_dataset_is_read_by_split_with_its_class_names(project):
    import datasets

    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features)
    datasets.DatasetDict({"train": rows, "test": rows}).save_to_disk("saved")
    (path,) = (project.dir / "saved/train").glob("*.arrow")
    assert [row["label"] for _, row in Reader(str(path), "saved", {})] == ["yes", "no"]

    project.sft(settings="task: classification\ndata: {train: saved, eval: {name: saved, split: tests}}")
    assert "did you mean test?" in project.problems()[0]
    assert project.plan("data.eval.split=test").experiment["data"]["eval"]["split"] == "test"


@pytest.mark.parametrize(("header", "completion"), [("prompt, completion", "b"), ("prompt,completion", " b")])
def test_a_space_after_the_separator_is_dropped_only_if_the_header_has_it_too(tmp_path, header, completion):
    (tmp_path / "a.csv").write_text(f"{header}\na, b\n")
    assert [row for _, row in Reader(str(tmp_path / "a.csv"), "a.csv", {}, FORMS)] == [
        {"prompt": "a", "completion": completion}
    ]
