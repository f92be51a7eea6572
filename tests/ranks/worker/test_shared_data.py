"""Data that is prepared in parts, by many processes, and once for all the runs that want the same."""

import csv
import gzip
import json
import multiprocessing
import os
import random
import shutil
import signal
import stat
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from data_stores import store_of
from project import until

import jobctl
from jobctl.core.errors import InputError
from jobctl.core.store import shelf
from jobctl.core.store.spec import DataFile, DataSource

TEXTS = [f"row {number} é{'x' * (number % 37)}" for number in range(600)]
FUNCTIONS = """
import os, signal

seen = set()

def first_of_its_length(record):
    is_new = len(record["text"]) not in seen
    seen.add(len(record["text"]))
    return record if is_new else None

def noted(record):
    with open(os.environ["NOTES"], "a") as notes:
        notes.write(f"{os.getpid()} {record['text']}\\n")
    if record["text"].startswith("row 300 ") and os.environ.get("SIGNAL"):
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    return record
"""
NOTED = {"preprocess": ["own_steps:noted"], "parallel_preprocess": True}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Makes a run's store, whose parts are tiny."""
    from jobctl.core.data import recipe
    from jobctl.ranks.worker import ranks
    from jobctl.ranks.worker.data import pieces, workshop

    monkeypatch.setattr(workshop, "_LEAST_PART_BYTES", 1000)
    monkeypatch.setattr(pieces, "_COARSEST_DATE_S", 0.02)
    (tmp_path / "own_steps.py").write_text(FUNCTIONS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NOTES", str(tmp_path / "notes"))

    def make(paths, run_id="run", data=None, **fields):
        sys.modules.pop("own_steps", None)  # as in a new process
        recipe._function.cache_clear()
        sources = [DataSource(str(path), [DataFile.at(str(path))]) for path in paths]
        return store_of(tmp_path, sources, data or {}, run_id=run_id, **fields)

    with ranks.alone():
        yield make


def jsonl(path, texts=TEXTS):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def texts_of(data_store):
    return data_store.training_rows()["text"][:]


def rows_inode(data_store):
    data_store.training_rows()
    (path,) = data_store.context.run.data_dir.glob("rows-*.arrow")
    return path.stat().st_ino


def noted(tmp_path):
    return [line.split(" ", 1) for line in (tmp_path / "notes").read_text().splitlines()]


def write_rows(path):
    records = [{"text": text} for text in TEXTS]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    if path.suffix == ".jsonl":  # with every kind of line end, blank lines, and a mark of UTF-8
        ends = random.Random(0).choices(["\n", "\r\n", "\r", "\n\n", "\r\n \r\n"], k=len(lines))
        path.write_bytes(("\ufeff" + "".join(map(str.__add__, lines, ends))).rstrip().encode())
    elif path.suffix == ".txt":
        path.write_text("\n".join(TEXTS))
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress("\n".join(lines).encode()))
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["text", "note"], *([text, "two\nlines"] for text in TEXTS)])
    else:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=250)
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.jsonl.gz", "a.json", "a.csv", "a.parquet"])
def test_the_parts_of_any_format_give_the_rows_in_order(store, tmp_path, name):
    assert texts_of(store([write_rows(tmp_path / name)], data=NOTED)) == TEXTS


def test_an_error_in_a_late_part_names_its_line_and_the_form_that_the_source_began_with(store, tmp_path):
    path = tmp_path / "rows.jsonl"
    lines = [json.dumps({"text": text}) for text in TEXTS[:400]] + ['{"prompt": "a", "completion": "b"}'] * 200
    path.write_bytes("\r\n\r".join(lines).encode())
    with pytest.raises(InputError, match=r"rows.jsonl:801: this record has prompt .* began with text"):
        store([path], cpus=1).training_rows()
    with pytest.raises(InputError, match=r"this record has prompt .* began with text"):
        store([path], "other").training_rows()


def test_a_function_that_remembers_sees_every_row_in_order_even_where_another_run_made_a_table(store, tmp_path):
    first = jsonl(tmp_path / "first.jsonl", TEXTS[:20])
    second = jsonl(tmp_path / "second.jsonl")
    data = {"preprocess": ["own_steps:first_of_its_length"]}
    by_length = {}
    for text in TEXTS:
        by_length.setdefault(len(text), text)
    assert texts_of(store([first], "one", data, group="sweep")) == TEXTS[:20]
    assert texts_of(store([first, second], "two", data, group="sweep")) == list(by_length.values())
    assert texts_of(store([second], "three", data, group="sweep")) == list(by_length.values())


def in_a_process(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_only_the_part_in_progress_is_lost_with_its_holder(store, tmp_path, monkeypatch, number):
    path = jsonl(tmp_path / "rows.jsonl")
    monkeypatch.setenv("SIGNAL", str(int(number)))
    holder = in_a_process(store([path], data=NOTED, cpus=1).training_rows)
    until(lambda: (tmp_path / "notes").exists() and "row 300 " in (tmp_path / "notes").read_text())
    monkeypatch.delenv("SIGNAL")
    if number == signal.SIGSTOP:
        monkeypatch.setattr(shelf, "_ABANDONED_AFTER_S", 1)
    try:
        assert texts_of(store([path], data=NOTED, cpus=1)) == TEXTS
    finally:
        holder.kill()
        holder.join()
    assert len(noted(tmp_path)) < len(TEXTS) + 40


def test_sixteen_runs_that_start_at_once_share_the_work_and_its_result(store, tmp_path):
    path = jsonl(tmp_path / "rows.jsonl")
    stores = [store([path], f"run{number}", NOTED, group="sweep") for number in range(16)]
    processes = [in_a_process(each.training_rows) for each in stores]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 16
    later_rows = [text for _, text in noted(tmp_path) if text != TEXTS[0]]  # each process looks at the first
    assert sorted(later_rows) == sorted(TEXTS[1:])
    assert len({rows_inode(each) for each in stores}) == 1
    assert texts_of(stores[-1]) == TEXTS
    assert not list(shelf.shared_folder(stores[0].context.run).glob("*.parts"))


def test_rows_are_shared_by_content_and_never_by_name_or_date(store, tmp_path):
    path = jsonl(tmp_path / "rows.jsonl")
    original = rows_inode(store([path], "original"))
    assert rows_inode(store([shutil.copy(path, tmp_path / "copy.jsonl")], "copy")) == original
    assert rows_inode(store([path], "upgraded", runtime="another jobctl")) != original
    assert texts_of(store([path], "lower", {"preprocess": [{"text": "truncate(text, 3)"}]})) == ["row"] * len(TEXTS)

    dates = path.stat()
    jsonl(path, TEXTS[::-1])
    os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert texts_of(store([path], "edited")) == TEXTS[::-1]


def test_the_rows_of_a_users_function_are_shared_only_within_one_submission(store, tmp_path):
    path = jsonl(tmp_path / "rows.jsonl")
    first = store([path], "first", NOTED, group="sweep")
    code = first.spec.code
    original = rows_inode(first)
    assert rows_inode(store([path], "second", NOTED, group="sweep")) == original
    assert rows_inode(store([path], "alone", NOTED)) != original
    assert rows_inode(store([path], "later", NOTED, group="sweep", code=replace(code, taken_at=1))) != original
    other_variables = replace(first.spec.train, env={"LIMIT": "3"})
    assert rows_inode(store([path], "varied", NOTED, group="sweep", train=other_variables)) != original


def test_a_file_that_changes_while_it_is_read_leaves_nothing_under_its_old_hash(store, tmp_path):
    from jobctl.ranks.failure import Failure

    path = jsonl(tmp_path / "rows.jsonl")
    reading = store([path])
    reading._survey(reading.spec.train_data[0])
    jsonl(path, [text.upper().replace("É", "é") for text in TEXTS])
    with pytest.raises(Failure, match="has changed while it was read"):
        reading.training_rows()
    assert texts_of(store([jsonl(path)], "next")) == TEXTS


def test_the_shelf_is_the_users_alone_and_one_that_is_not_is_left_unused(store, tmp_path, capsys):
    path = jsonl(tmp_path / "rows.jsonl")
    first = store([path], "first")
    original = rows_inode(first)
    folder = shelf.shared_folder(first.context.run)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    entries = sorted(folder.iterdir())
    folder.chmod(0o777)
    assert rows_inode(store([jsonl(tmp_path / "other.jsonl", TEXTS[:9])], "second")) != original
    assert sorted(folder.iterdir()) == entries
    assert "is not yours alone" in capsys.readouterr().out


def test_a_purged_entry_is_made_anew_and_a_file_system_without_links_gets_copies(store, tmp_path, monkeypatch):
    path = jsonl(tmp_path / "rows.jsonl")
    first = store([path], "first")
    first.training_rows()
    for table in shelf.shared_folder(first.context.run).glob("*/table.arrow"):
        table.unlink()

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    assert texts_of(store([path], "second")) == TEXTS


def test_a_tokenizers_fingerprint_goes_by_what_it_does_and_not_by_its_place_or_last_call(tiny_model, tmp_path):
    from transformers import AutoTokenizer

    from jobctl.ranks.worker.tokenizing import fingerprint

    def after(change, folder=tiny_model):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        change(tokenizer)
        return fingerprint(tokenizer)

    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    original = after(lambda _: None)
    assert after(lambda tokenizer: tokenizer("a boat", truncation=True, max_length=2), moved) == original
    changed = [
        after(lambda tokenizer: tokenizer.add_tokens(["boat"])),
        after(lambda tokenizer: setattr(tokenizer, "eos_token", "<pad>")),
        after(lambda tokenizer: setattr(tokenizer, "chat_template", "{{ messages }}")),
        after(lambda tokenizer: setattr(tokenizer, "truncation_side", "left")),
    ]
    stored = json.loads((moved / "tokenizer.json").read_text())
    stored["model"]["merges"].pop()
    (moved / "tokenizer.json").write_text(json.dumps(stored))
    assert len({original, *changed, after(lambda _: None, moved)}) == 6


def tokens_file(run):
    (path,) = Path(run.dir, "data").glob("tokens-*.arrow")
    return path


def write_large_data(project):
    """2,500 rows, in several parts, of which the last is short."""
    chance = random.Random(0)
    words = ["boat", "tailor", "yellow", "the", "colour", "drum"]
    texts = [" ".join(chance.choices(words, k=chance.randint(5, 200))) for _ in range(2500)]
    return jsonl(project.dir / "large.jsonl", texts), texts


@pytest.mark.full
@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_two_ranks_pack_the_examples_that_trl_packs_alone(project, train, tiny_model, tmp_path, strategy):
    import datasets
    from trl import SFTConfig, SFTTrainer

    path, texts = write_large_data(project)
    project.sft(tiny_model, "training: {max_steps: 1, max_length: 128, packing: true}\nresources: {gpus: 2}")
    run = train(f"data.train={path}", "data.eval=null", f"training.packing_strategy={strategy}")
    settings = {"max_length": 128, "packing": True, "packing_strategy": strategy, "use_cpu": True, "bf16": False}
    rows = datasets.Dataset.from_dict({"text": texts})
    trainer = SFTTrainer(str(tiny_model), SFTConfig(str(tmp_path / "out"), **settings), train_dataset=rows)
    assert datasets.Dataset.from_file(str(tokens_file(run))).to_dict() == trainer.train_dataset.to_dict()


@pytest.mark.full
def test_runs_share_tokens_unless_a_setting_shapes_them_and_clean_frees_what_no_run_holds(project, train, tiny_model):
    project.sft(tiny_model, "training: {max_steps: 2, save_steps: 1}")
    first = train("data.eval=null")
    same = train("data.eval=null", "training.seed=1", "training.learning_rate=0.1", "model.lora.r=2")
    shorter = train("data.eval=null", "training.max_length=16")
    shuffled = [train("data.eval=null", "training.shuffle_dataset=true", f"training.seed={seed}") for seed in (1, 2)]
    assert tokens_file(same).samefile(tokens_file(first))
    assert len({tokens_file(run).read_bytes() for run in (first, shorter, *shuffled)}) == 4

    def shared_by(*runs):
        return [item for item in jobctl.clean([run.id for run in runs], yes=True).items if item.kind == "shared_data"]

    size_bytes = tokens_file(shorter).stat().st_size
    assert shared_by(first) == []
    (its_tokens,) = shared_by(shorter)
    assert its_tokens.freed_bytes >= size_bytes
    project.finish(jobctl.resume(same.id, from_step=1)[0])
    assert "tokenizing" not in Path(same.dir, "attempts/2/rank-0.log").read_text()
    shared_by()
    assert not any(Path(its_tokens.path).parent.iterdir())
