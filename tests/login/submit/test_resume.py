from pathlib import Path

import pytest
from project import until

import jobctl
from jobctl.core.store import requests
from jobctl.core.store.run import Run


def test_a_stop_saves_a_first_step_whose_beat_has_not_arrived(project):
    project.script(
        """
        import os, signal, time, jobctl
        job = jobctl.join()
        time.sleep(1)
        os.kill(os.getppid(), signal.SIGSTOP)  # the rank starter, which relays the beats
        job.should_save(1)
        while not os.path.exists("go"):
            time.sleep(0.05)
        os.kill(os.getppid(), signal.SIGCONT)
        time.sleep(1)
        if job.should_save(2):
            with job.checkpoint(2) as folder:
                (folder / "state").touch()
        """,
        "resources: {gpus: 1}",
    )
    run = project.submit(local=True)
    project.reach_step(run, 1)
    requests.post(Run.open(Path(run.dir)), requests.stop(1))
    until(lambda: "asked to save and stop" in Path(run.dir, "jobs/train-1.log").read_text())
    project.write("go", "")
    assert [each.step for each in project.finish(run, "stopped").checkpoints] == [2]


def test_save_stop_and_resume_lose_no_step(project):
    project.countdown("args: {steps: 80, step-seconds: 0.3}\nresources: {gpus: 2}")
    run = project.submit(local=True)
    project.reach_step(run, 1)
    with pytest.raises(jobctl.InputError, match="still running"):
        jobctl.resume(run.id)
    saved = project.json("save")
    assert (saved["state"], len(saved["checkpoints"])) == ("running", 1)
    stopped = project.json("save", "--stop")
    assert stopped["state"] == "stopped"
    project.cli("wait", code=1)

    assert project.json("resume", "args.step-seconds=0", "--wait")["runs"][0]["state"] == "completed"
    assert jobctl.show().attempts[1].resumed_from_step == stopped["checkpoints"][-1]["step"] == stopped["step"]
    assert f"the total is {sum(range(81))}" in project.output(run, rank=1)


def test_going_back_keeps_the_later_checkpoints_aside(project):
    project.countdown("args: {steps: 300, step-seconds: 0}")
    run = project.submit(local=True)
    project.finish(run)
    with pytest.raises(jobctl.InputError, match="choose from: 0, 100, 200, 300"):
        jobctl.resume(run.id, from_step=150)
    details = project.finish(jobctl.resume(run.id, ["args.steps=200"], from_step=100)[0])
    assert [each.step for each in details.checkpoints] == [100, 200]
    assert Path(run.dir, "superseded/before-launch-2/checkpoint-300/total-0").exists()


def test_a_damaged_checkpoint_is_passed_over(project):
    project.countdown("args: {steps: 200, step-seconds: 0}")
    run = project.submit(local=True)
    Path(project.finish(run).checkpoints[-1].path, "total-0").write_text("")
    assert project.finish(jobctl.resume(run.id)[0]).attempts[1].resumed_from_step == 100


def test_mended_code_is_used_only_when_asked_for(project):
    project.script("raise ValueError('a bug')")
    run = project.submit(local=True)
    project.finish(run, "failed")
    project.write("main.py", "print('mended')")
    project.finish(jobctl.resume(run.id)[0], "failed")
    details = project.finish(jobctl.resume(run.id, new_code=True)[0])
    assert details.launches[-1]["command"] == f"jobctl resume {run.id} --new-code"


def test_a_new_submission_never_resumes_an_old_run(project):
    project.countdown("args: {steps: 100, step-seconds: 0}")
    both = [project.finish(project.submit(local=True)) for _ in range(2)]
    assert [details.attempts[0].resumed_from_step for details in both] == [None, None]


def test_a_refused_resume_changes_nothing(project, monkeypatch):
    project.countdown("args: {steps: 200, step-seconds: 0}")
    before = project.finish(project.submit(local=True))
    project.wrap(monkeypatch, "sbatch", "echo 'sbatch: error: invalid partition specified: x' >&2; exit 1")
    with pytest.raises(jobctl.SchedulerError, match="invalid partition"):
        jobctl.resume(before.id, ["backend=sbatch"], from_step=100)
    assert jobctl.show(before.id) == before
