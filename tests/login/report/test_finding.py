import shutil
from pathlib import Path

import pytest
from stored_runs import Record

import jobctl
from jobctl.core.store import files


def with_experiment(record, **keys):
    path = record.dir / "launches/1/launch.json"
    launch = files.read_json(path)
    files.write_json(path, launch | {"experiment": launch["experiment"] | keys})
    return record


@pytest.fixture
def runs(project):
    """The oldest four, behind 20 that fill a plain `status`."""
    home = project.home
    llama = {"model": {"name": "meta/Llama-3-8B"}}
    records = [
        with_experiment(Record(home, "a", name="lr-1", created_at=1e9), tags=["paper", "best"], **llama),
        with_experiment(Record(home, "b", name="lr-2", state="failed"), tags=["paper"]),
        with_experiment(Record(home, "c", name="other-lr", state="cancelled"), **llama),
        with_experiment(Record(home, "d", name="lr-3", state="failed", user="ada"), tags=["paper"]),
        *(Record(home, f"z{number}") for number in range(20)),
    ]
    return [record.trained(1).age() for record in records]


def found(*named, **filters):
    return "".join(run.id for run in jobctl.status(named, **filters))


def test_each_filter_finds_old_runs_with_and_without_the_index(runs):
    for _ in range(2):
        assert found(state="failed") == "b"
        assert found(state="failed,cancelled", all=True) == "dcb"
        assert found(tag="paper") == "ba"
        assert found(tag=["paper", "best"]) == "a"
        assert (found(name="LR-"), found(name="lr"), found(name="lr*")) == ("ba", "cba", "ba")
        assert found(model="llama") == "ca"
        assert found(model="llama", since="2002-01") == "c"
        assert found("a", "b", "c", state="completed") == "a"
    with pytest.raises(jobctl.InputError, match="did you mean cancelled"):
        found(state="canceled")


def test_the_index_spares_the_runs_that_do_not_pass_and_follows_those_that_change(runs):
    assert found(state="failed") == "b"
    assert jobctl.usage(by="tag").rows[1].key == "best"
    shutil.copy(runs[1].dir / "launches/1/outcome.json", runs[5].dir / "launches/1/outcome.json")
    assert found(state="failed") == "b"

    runs[0].launch(2, "failed").job("train-2", (2, 3, "FAILED"), launch=2)
    jobctl.tag("c", "late")
    assert (found(state="failed"), found(tag="late")) == ("ba", "c")
    assert "late" in [row.key for row in jobctl.usage(by="tag").rows]


def test_a_run_counts_under_each_of_its_tags_and_once_in_the_total(runs, project):
    usage = jobctl.usage(by="tag")
    assert {row.key: row.gpu_hours.total for row in usage.rows} == {"": 42, "best": 2, "paper": 6}
    assert usage.gpu_hours.total == 48
    assert "once in the total" in project.cli("usage", "--by", "tag").stderr


def test_tags_come_from_the_experiment_and_are_changed_by_the_command(project):
    project.script("", "tags: baseline")
    assert "is not a tag" in project.problems("tags=['two words']", local=True)[0]
    run = project.finish(project.submit(local=True))
    assert run.tags == ["baseline"]
    assert "completed this same experiment" in " ".join(project.plan("tags=[other]", local=True).notes)

    project.cli("tag", run.id, "v2", "lr=3e-4", "--note", "see \x1b[31mstep 400")
    project.cli("tag", run.id, "baseline", "v2", "--remove")
    shown = project.cli("status", "--tag", "lr=3e-4").stdout
    assert "exp #lr=3e-4" in shown and r"note: see \x1b[31mstep 400" in shown
    (tagged,) = jobctl.tag(Path(run.dir), "baseline", note="")
    assert (tagged.tags, tagged.note) == (["baseline", "lr=3e-4"], None)


def test_bad_tags_and_a_colleagues_run_are_refused(runs):
    for run, options, words in [
        ("a", {"tags": "a,b"}, "cannot be a tag"),
        ("a", {"remove": True}, "needs the tags"),
        ("d", {"tags": "mine"}, "belongs to ada"),
    ]:
        with pytest.raises(jobctl.InputError, match=words):
            jobctl.tag(run, **options)
    assert jobctl.tag("d")[0].tags == ["paper"]


def test_a_filter_does_without_pydantic_and_the_table_has_dates(runs, project, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = project.cli("status", "--state", "completed", "--model", "llama", "--since", "2001-01")
    assert "pydantic" not in done.stderr
    assert "2001-09-0" in done.stdout and max(map(len, done.stdout.splitlines())) <= 80
