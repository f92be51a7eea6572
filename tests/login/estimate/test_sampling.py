import csv
import gzip
import json
import random
import re

import pytest

from jobctl.login.estimate.sampling import bytes_per_token

COUNT = 8000  # which makes files too large to be read whole


def rows_and_tokens(result):
    rows, tokens = re.search(r"([\d,]+) rows of about ([\d,]+) tokens", " ".join(result["assumptions"])).groups()
    return int(rows.replace(",", "")), int(tokens.replace(",", ""))


def write(path, rows):
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return
    open_file = gzip.open if path.suffix == ".gz" else open
    with open_file(path, "wt") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([["text"], *([row["text"]] for row in rows)])
        elif path.suffix == ".json":
            json.dump(rows, file, indent=1)
        elif path.suffix == ".txt":
            file.writelines(row["text"] + "\n" for row in rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


@pytest.fixture(scope="module")
def rows():
    draw = random.Random(0)
    return [{"text": draw.randbytes(int(draw.lognormvariate(5, 0.5))).hex()} for _ in range(COUNT)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.txt", "a.parquet", "sorted.jsonl"])
def test_large_file_is_judged_by_a_sample(estimate, project, rows, name):
    if "sorted" in name:
        rows = sorted(rows, key=lambda row: len(row["text"]))
    write(project.dir / name, rows)
    tokens = sum(len(row["text"]) for row in rows) / COUNT / bytes_per_token(32000)
    assert rows_and_tokens(estimate(f"data.train={name}")) == pytest.approx((COUNT, tokens), rel=0.15)


def test_only_some_files_of_many_are_read(estimate, project, rows):
    (project.dir / "parts").mkdir()
    for number in range(40):
        write(project.dir / f"parts/{number:02}.jsonl", rows[number::40])
    broken = project.dir / "parts/01.jsonl"
    broken.write_text("?" * broken.stat().st_size)
    assert rows_and_tokens(estimate("data.train=parts"))[0] == pytest.approx(COUNT, rel=0.15)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.parquet"])
def test_small_file_is_counted(estimate, project, rows, name):
    write(project.dir / name, rows[:123])
    assert rows_and_tokens(estimate(f"data.train={name}"))[0] == 123


def test_one_long_row_in_a_small_file_decides_the_memory(estimate, project, rows):
    write(project.dir / "a.jsonl", rows[:2000])
    write(project.dir / "b.jsonl", [*rows[:1001], {"text": "long " * 5000}, *rows[1002:2000]])
    usual, long = (estimate(f"data.train={name}.jsonl", "training.max_length=4096") for name in "ab")
    assert long["gpu_memory_gib"] > usual["gpu_memory_gib"] + 1
    assert long["steps"] == usual["steps"] == 63


def test_short_rows_need_less_memory_than_max_length_allows(estimate, project):
    project.write("short.jsonl", json.dumps({"text": "A few words.", "unused": "x" * 50_000}) + "\n")
    needs = [
        estimate("data.train=short.jsonl", f"training.max_length={most}")["gpu_memory_gib"] for most in (128, 8192)
    ]
    assert needs[0] == needs[1]


def test_unreadable_data_is_of_unknown_size(estimate, project):
    project.write("bad.jsonl", "not JSON\n")
    assert estimate("data.train=bad.jsonl")["steps"] is None


def test_hub_dataset_is_sized_by_its_card(estimate, hub):
    card = """---
dataset_info:
- config_name: small
  splits: [{name: train, num_bytes: 1000, num_examples: 10}]
- config_name: large
  splits: [{name: train, num_bytes: 64000000, num_examples: 64000}]
license: mit
---
"""
    hub.add("org/data", {"README.md": card})
    result = estimate("data.train={name: org/data, config: large}")
    assert result["steps"] == 2000
    assert rows_and_tokens(result)[1] == pytest.approx(1000 / bytes_per_token(32000), rel=0.05)
    assert estimate("data.train={name: org/data, config: large, split: 'train[:10%]'}")["steps"] == 200
    assert estimate("data.train=org/data")["steps"] is None
