import os
import subprocess

import pytest
from project import REPOSITORY, until

import jobctl


def queue_own_script(slurm, project, body, *options):
    project.write("own.sh", f"#!/bin/bash\n{body}\n")
    return slurm("sbatch", "--parsable", "--open-mode=append", "-o", project.dir.parent / "own.out", *options, "own.sh")


@pytest.mark.full
def test_run_charges_its_own_steps_and_goes_on_after_a_requeue(slurm, project):
    project.dawdling_countdown("resources: {gpus_per_node: 1}")
    body = "sleep 3\njobctl run exp.yaml\necho $? >exit-code"
    job_id = queue_own_script(slurm, project, body, "--nodes=2", "--gres=gpu:2")
    (run,) = until(jobctl.status)
    project.reach_step(run, 101)
    project.write("exp.yaml", "edited: since")
    slurm("scontrol", "requeue", job_id)
    slurm.await_end(job_id)

    (only,) = jobctl.status()
    details = project.finish(only)
    assert [(attempt.job_id, attempt.gpus, attempt.resumed_from_step) for attempt in details.attempts] == [
        (job_id, 2, None),
        (job_id, 2, 100),
    ]
    steps = [row for row in slurm.rows([job_id], steps=True) if run.id in row["JobName"]]
    assert len(steps) == 2
    assert details.gpu_hours.total == pytest.approx(slurm.gpu_hours(steps), abs=1e-12)
    assert details.gpu_hours.total < slurm.gpu_hours(slurm.rows([job_id])) / 2
    assert (project.dir / "exit-code").read_text() == "0\n"


def test_cancel_leaves_the_users_allocation_alone(slurm, project):
    project.countdown("args: {steps: 9999, step-seconds: 0.1}")
    job_id = queue_own_script(slurm, project, "jobctl run exp.yaml\necho $? >exit-code", "--gres=gpu:2")
    (run,) = until(jobctl.status)
    project.reach_step(run, 1)
    jobctl.cancel(run.id)
    slurm.await_end(job_id)
    project.finish(run, "cancelled")
    assert (project.dir / "exit-code").read_text() == "1\n"
    assert slurm.rows([job_id])[0]["State"] == "COMPLETED"


def test_run_works_from_sallocs_shell_on_the_login_node(slurm, project):
    project.countdown("args: {steps: 5, step-seconds: 0}")
    command = ["salloc", "--nodes=2", "--gpus-per-node=2", "jobctl", "run", "exp.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "rank 0 of 4: the total is 15" in done.stdout


@pytest.mark.full
def test_the_example_script_trains_the_demo(slurm, project, tiny_model):
    os.chdir(REPOSITORY)
    changes = [f"model.name={tiny_model}", "training.max_steps=4"]
    job_id = slurm("sbatch", "--parsable", "-o", project.dir / "own.out", "jobs/own-allocation.sbatch", *changes)
    slurm.await_end(job_id)
    details = project.finish(jobctl.show(job_id))
    assert details.evaluations[0].state == "completed"
    assert details.evaluations[0].job_id != job_id
    assert (project.dir / "own.out").read_text().endswith("the allocation is still yours\n")
