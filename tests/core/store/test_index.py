"""One index serves every command, and a stale one never gives a wrong answer."""

import os

import pytest

from jobctl.core.store import index as indexes
from jobctl.core.store.index import Index, Table

FIXED = Table("fixed", "1", int)
POOLED = Table("pooled", "1", int, is_pooled=True)
WATCHING = Table("watching", "1", int, watches=("jobs",))


@pytest.fixture
def home(tmp_path):
    """A home with the runs a and b, which last changed long ago."""
    (tmp_path / "cache").mkdir()
    for run_id in ("a", "b"):
        (tmp_path / "runs" / run_id / "jobs").mkdir(parents=True)
        os.utime(tmp_path / "runs" / run_id / "jobs", (0, 0))
    return tmp_path


def store(table, home, **values):
    index = Index(table, home)
    for run_id, value in values.items():
        if not index.holds(run_id):
            index.put(run_id, value)
    index.save()


def known(table, home):
    index = Index(table, home)
    return {run_id: index.value(run_id) for run_id in index.run_ids() if index.holds(run_id)}


def test_a_line_holds_until_a_watched_folder_changes(home):
    store(WATCHING, home, a=1, b=2)
    assert known(WATCHING, home) == {"a": 1, "b": 2}
    (home / "runs/b/jobs/train-2.json").touch()
    assert known(WATCHING, home) == {"a": 1}


def test_a_value_is_not_trusted_if_the_run_changed_while_it_was_read(home):
    index = Index(WATCHING, home)
    assert not index.holds("a")
    (home / "runs/a/jobs/train-2.json").touch()
    index.put("a", 1)
    index.save()
    assert known(WATCHING, home) == {}


def test_a_table_that_watches_nothing_never_looks_at_a_run(home):
    store(FIXED, home, absent=1)
    assert known(FIXED, home) == {"absent": 1}


def test_a_run_that_nobody_asked_about_is_dropped(home):
    store(FIXED, home, a=1, b=2)
    store(FIXED, home, b=2)
    assert known(FIXED, home) == {"b": 2}


def test_lines_of_another_version_are_passed_over(home):
    store(FIXED, home, a=1)
    assert known(Table(FIXED.name, "2", int), home) == {}


@pytest.mark.parametrize("line", ['["1","b",[],nu', "7", '["1",7,[],null,2]', '["1","b",[],"soon",2]', "\0\0"])
def test_a_damaged_line_spoils_no_other(home, line):
    FIXED.path(home).write_text(line + "\n")
    FIXED.append(home, "a", 1)
    assert known(FIXED, home) == {"a": 1}


def test_only_a_pooled_table_is_read_from_a_colleagues_file(home, monkeypatch):
    with monkeypatch.context() as as_colleague:
        as_colleague.setattr(indexes, "current_user", lambda: "ada")
        store(FIXED, home, a=1)
        store(POOLED, home, a=1)
    POOLED.append(home, "b", 2)
    assert known(FIXED, home) == {}
    assert known(POOLED, home) == {"a": 1, "b": 2}


def test_someone_who_cannot_write_starts_from_a_colleagues_file(home, monkeypatch):
    store(FIXED, home, a=1)
    monkeypatch.setattr(indexes, "current_user", lambda: "ada")
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert known(FIXED, home) == {"a": 1}
