import json
import shutil
import stat
from pathlib import Path

import pytest
from stored_runs import Record

import jobctl
from jobctl.core.store import files


def refusal(*runs):
    before = sorted(jobctl.status(all=True), key=lambda run: run.id)
    with pytest.raises(jobctl.InputError) as caught:
        jobctl.delete(runs, yes=True)
    assert all(Path(run.dir, "run.json").exists() for run in before)
    return str(caught.value)


def test_a_run_goes_with_its_scratch_and_its_bill_stays_as_it_was(project, tmp_path):
    scratch = tmp_path / "scratch/a"
    precious = project.write("precious/data.txt", "mine")
    files.write_text(scratch / "model/weights", "0" * 50_000)
    (scratch / "link").symlink_to(precious.parent)
    price = {"per_gpu_hour": 1.5, "currency": "EUR"}
    record = Record(project.home, "a", scratch=str(scratch)).launch(1, "failed", "gpu_oom", price).trained(3)
    record.dir.chmod(0o700)
    Record(project.home, "b", name="kept").trained(1)
    jobctl.tag("a", "paper")
    bills = [jobctl.usage(by=by) for by in ("run", "tag", "outcome")]

    for answer in ("", "n\n"):
        assert str(scratch) in project.cli("delete", "a", input=answer, code=1).stdout
    assert project.json("delete", "a", code=1)["deleted"] is False
    assert record.dir.exists()
    project.cli("delete", "a", input="y\n")

    assert [path.name for path in (*project.home.glob("runs/*"), *scratch.parent.iterdir())] == ["b"]
    assert precious.read_text() == "mine"
    assert [run.id for run in jobctl.status()] == ["b"]
    shutil.rmtree(project.home / "cache", ignore_errors=True)
    assert [jobctl.usage(by=by) for by in ("run", "tag", "outcome")] == bills
    assert stat.S_IMODE((project.home / "deleted/a.json").stat().st_mode) == 0o600


def test_what_is_kept_of_a_deleted_run_opens_in_later_releases(project):
    charge = {"started_at": 0, "ended_at": 3600, "elapsed_s": 3600, "gpus": 2, "billing_units": None, "price": None}
    charge |= {"is_training": True, "is_charged": False, "by_clock": True, "job_id": None, "is_whole_job": True}
    charge |= {"account": "", "partition": "", "gpu_type": "", "gpu_type_asked": "", "losses": [], "new": 1}
    entry = {"id": "a", "name": "exp", "user": "ada", "group": "", "group_name": None, "outcome": "failed", "tags": []}
    files.write_json(project.home / "deleted/a.json", entry | {"charges": [charge]})
    files.write_text(project.home / "deleted/b.json", json.dumps(entry)[:20])
    usage = jobctl.usage()
    assert (usage.gpu_hours.total, len(usage.unread)) == (2, 1)


def test_one_run_that_may_not_go_saves_them_all(project):
    Record(project.home, "mine", name="twice").trained(1)
    Record(project.home, "again", name="twice").trained(1)
    Record(project.home, "theirs", name="theirs", user="ada").trained(1)
    (Record(project.home, "damaged", name="damaged").trained(1).dir / "launches/1/spec.json").unlink()
    project.script("")
    (active,), release = project.held()
    assert "belongs to ada" in refusal("mine", "theirs")
    assert f"{active.id} is still pending" in refusal("mine", active.id)
    assert "is damaged" in refusal("mine", "damaged")
    assert "2 of your runs or sweeps are named twice" in refusal("twice")
    assert "no run was named" in refusal()
    release()


def test_a_run_whose_file_another_names_goes_only_with_that_one(project):
    parent = Record(project.home, "parent").trained(1)
    project.script("", f"args: [--init={parent.dir}/model]")
    child = project.finish(project.submit(local=True))
    assert f"the run {child.id} needs a file of parent" in refusal("parent")
    assert len(jobctl.delete(["parent", child.id], yes=True).runs) == 2
    assert jobctl.status() == []


def test_a_stage_stays_for_the_next_and_a_pipeline_goes_whole(project):
    project.script(
        "raise SystemExit('broken')", "recovery: {max_restarts: 0}\nstages: {first: {}, second: {after: first}}"
    )
    first, second = jobctl.submit("exp.yaml", local=True)
    jobctl.wait_all("exp")
    assert f"the later stage {second.id} needs {first.id}" in refusal(first.id)
    assert jobctl.delete("exp", yes=True).deleted
    assert (jobctl.status(), jobctl.group("exp")) == ([], None)
    assert [row.key for row in jobctl.usage().rows] == [first.id]


@pytest.mark.full
def test_the_rest_of_a_sweep_outlives_one_run_which_is_then_missing(project):
    project.script("", "sweep: {grid: {args.n: [1, 2]}}")
    gone, kept = jobctl.submit("exp.yaml", local=True)
    jobctl.wait_all("exp")
    jobctl.delete(gone.id, yes=True)
    assert [run.id for run in jobctl.compare("exp").runs] == [kept.id]
    assert [run.name for run in jobctl.submit("exp.yaml", local=True)] == [gone.name]


def test_a_run_that_is_resumed_while_the_question_stands_is_kept(project):
    record = Record(project.home, "a").trained(1)

    def resume_and_agree(_):
        record.launch(2).job("train-2", (2, 3, "COMPLETED"), launch=2)
        return True

    with pytest.raises(jobctl.InputError, match="has just been resumed"):
        jobctl.delete("a", confirm=resume_and_agree)
    assert record.dir.exists() and not (project.home / "deleted").exists()


def test_a_copy_of_a_run_or_a_strange_scratch_takes_nothing_along(project, tmp_path):
    scratch = tmp_path / "scratch/a"
    scratch.mkdir(parents=True)
    record = Record(project.home, "a", scratch=str(scratch)).trained(1)
    Record(project.home, "b", scratch=str(scratch.parent)).trained(1)
    assert "may be a copy" in refusal(shutil.copytree(record.dir, tmp_path / "backup"))
    assert "is a copy of" in refusal(shutil.copytree(record.dir, tmp_path / "other-home/runs/a"))
    Record(tmp_path / "disk", "c").trained(1).dir.rename(tmp_path / "disk/c")
    (project.home / "runs/c").symlink_to(tmp_path / "disk/c")
    assert "is a link to" in refusal("c")
    assert "not a folder that jobctl made" in refusal("b")
    assert scratch.exists()


def test_nothing_goes_while_slurm_cannot_say_whether_it_runs(project):
    record = Record(project.home, "a").trained(1)
    (record.dir / "jobs/train-1.final.json").unlink()
    with pytest.raises(jobctl.SchedulerError, match="cannot tell whether a still runs"):
        jobctl.delete("a", yes=True)
