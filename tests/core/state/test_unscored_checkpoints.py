"""No checkpoint is lost, and no score is given to other weights."""

import os
import shutil
import time
from pathlib import Path

import pytest
from project import until

import jobctl
from jobctl.login.cleanup import clean
from jobctl.login.snapshot import archives
from jobctl.login.snapshot.archives import Member

pytestmark = pytest.mark.usefixtures("scored_script")


@pytest.fixture
def scored_script(project):
    """Its weights are the number of its attempt, and its score is read from them."""
    code = """
        import os, time, jobctl
        job = jobctl.join()
        for step in range(job.step + 1, 4):
            job.should_save(step)
            with job.checkpoint(step) as folder:
                (folder / "weights").write_text(os.environ["JOBCTL_ATTEMPT"])
                (folder / "trainer_state.json").write_text("{}")
                (folder / "optimizer.pt").write_text("")
        while os.environ.get("LINGER") == os.environ["JOBCTL_ATTEMPT"]:
            time.sleep(0.1)
    """
    settings = """
        evaluation:
          commands: {score: 'test ! -e $BROKEN-{step} && echo "{\\"score\\": $(cat {checkpoint}/weights)}"'}
        env: {BROKEN: BROKEN_AT}
    """
    project.script(code, settings.replace("BROKEN_AT", str(project.dir.parent / "broken")))


def steps_of(run):
    return [each.step for each in jobctl.show(run.id).checkpoints]


@pytest.mark.full
def test_a_checkpoint_whose_evaluation_failed_stays_until_it_is_scored(project, tmp_path):
    (tmp_path / "broken-2").touch()
    run = project.finish(project.submit("checkpoints.limit=1", local=True))
    assert steps_of(run) == [1, 2, 3]
    assert jobctl.compare(run.id).runs[0].missing_scores == [2]
    assert f"* {run.id} lacks 1 score" in project.cli("compare", run.id).stdout
    (tmp_path / "broken-2").unlink()
    assert [each.step for each in jobctl.evaluate(run.id)] == [2]
    project.finish(run)
    assert steps_of(run) == [1, 3]


@pytest.mark.full
def test_after_a_purge_the_steps_that_are_trained_again_are_scored_again(project):
    run = project.submit("env.LINGER=1", local=True)
    until(lambda: [each.state for each in jobctl.show(run.id).evaluations] == ["completed"] * 3)
    for step in (2, 3):
        shutil.rmtree(Path(run.dir, f"checkpoints/checkpoint-{step}"))
    os.kill(project.rank_process(run, 0), 9)
    assert [list(each.metrics.values()) for each in project.finish(run).evaluations] == [[1], [2], [2]]
    assert sorted(os.listdir(Path(run.dir, "superseded/before-attempt-2/evals"))) == ["2", "3"]


def test_clean_leaves_a_run_that_is_resumed_between_its_look_and_its_work(project, monkeypatch):
    run = project.finish(project.submit("evaluation=null", local=True))
    measure = clean.freed_bytes

    def resuming_meanwhile(waste):
        monkeypatch.setattr(clean, "freed_bytes", measure)
        jobctl.resume(run.id, ["env.LINGER=2"])
        return measure(waste)

    monkeypatch.setattr(clean, "freed_bytes", resuming_meanwhile)
    done = jobctl.clean(yes=True)
    assert (done.items, {each.reason for each in done.kept}) == ([], {"it has just come into use"})
    assert [each.resumable for each in jobctl.show(run.id).checkpoints] == [True] * 3


def test_clean_leaves_a_snapshot_that_a_submission_has_just_reused(project, monkeypatch):
    archive = archives.named_by_content("code", [Member("a", b"")])
    archive.store(project.home)
    path = project.home / "snapshots" / archive.name
    os.utime(path, (time.time() - 3 * 86400,) * 2)
    measure = clean.freed_bytes
    monkeypatch.setattr(clean, "freed_bytes", lambda waste: archive.store(project.home) or measure(waste))
    assert [each.path for each in jobctl.clean(yes=True).kept] == [str(path)]
    assert path.exists()
