import json
import shutil
from pathlib import Path

import pytest
from project import REPOSITORY

import jobctl
from jobctl.core.store import curves, facts
from jobctl.core.store.run import Run
from jobctl.login.report.curves import Losses, Point, read_all, thinned
from jobctl.ranks.session.journal import Journal


def curves_of(folder):
    return read_all(facts.read(Run.open(Path(folder))))


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(next((REPOSITORY / "tests/core/store/format-1").iterdir()), tmp_path / "stored")


def test_a_restart_leaves_one_curve_without_the_steps_that_were_redone(project):
    project.script(
        """
        import os, jobctl
        job, attempt = jobctl.join(), int(os.environ["JOBCTL_ATTEMPT"])
        for step in range(job.step + 1, 10):
            job.should_save(step, loss=None if step == 2 else 100 * attempt + step)
            if step == 4:
                with job.checkpoint(step):
                    pass
            if (attempt, step) == (1, 8):
                raise RuntimeError("NCCL error: connection reset")
            if (attempt, step) == (2, 6):
                break
        """
    )
    run = project.finish(project.submit(local=True))
    assert [event["step"] for event in curves.read(Path(run.dir, "attempts/1", curves.CURVES))] == [1, 3, 4, 5, 6, 7, 8]
    assert next(jobctl.watch(run.id))[0].loss_curve == [(1, 101), (3, 103), (4, 104), (5, 205), (6, 206)]


def test_each_logged_number_gets_a_curve_without_nan(stored):
    journal = Journal(stored / "beat", stored / "attempts/1", 0, None)
    journal.begin_training()
    for step, loss in ((10, 4.0), (20, float("nan")), (30, 2.0)):
        journal.reach(step)
        journal.log(step, {"loss": loss})
    journal.log(40, {"loss": 1.0, "reward": 0.5})
    journal.write_progress()
    assert curves_of(stored) == {"loss": [(10, 4), (30, 2), (40, 1)], "reward": [(40, 0.5)]}


def test_a_long_run_stores_means_and_keeps_its_last_step(tmp_path):
    recorder = curves.Recorder(tmp_path, 0)
    for step in range(1, 300_002):
        recorder.add(step, {"loss": step % 2})
    recorder.close_window()
    recorder.flush()
    events = list(curves.read(tmp_path / curves.CURVES))
    assert [event["step"] for event in events[:1000]] == list(range(1, 1001))
    assert len(events) < 8000
    assert events[-1]["step"] == 300_001
    assert events[-2]["loss"] == pytest.approx(0.5, abs=0.01)


def test_a_run_of_format_1_has_its_curves_from_its_log(stored):
    by_name = curves_of(stored)
    assert (by_name["loss"], by_name["grad_norm"]) == ([(10, 4.765), (12, 3.905)], [(10, 2.711), (12, 2.685)])


def test_a_huge_log_is_sampled_from_end_to_end(stored):
    (stored / "attempts/1/rank-0.log").write_text("".join(f"step {n}/400000  loss {n}\n" for n in range(1, 400_001)))
    loss = curves_of(stored)["loss"]
    assert (loss[0].step, loss[-1].step) == (1, 400_000)
    assert len(loss) < 50_000
    assert all(step == value for step, value in loss)


def test_torn_lines_are_passed_over_and_growth_is_seen(stored):
    path = stored / "attempts/1" / curves.CURVES
    history = Losses(10)
    known = facts.read(Run.open(stored))
    path.write_text('{"loss": 3, "step": 1}\n{"loss": 2, "st')
    assert history.curve(known) == [(1, 3)]
    path.write_text(path.read_text() + "".join(json.dumps({"loss": 1, "step": step}) + "\n" for step in (3, 4)))
    assert history.curve(known) == [(1, 3), (4, 1)]


def test_thinning_averages_over_equal_stretches():
    assert thinned([Point(step, step) for step in range(1, 7)], 2) == [(3, 2), (6, 5)]
