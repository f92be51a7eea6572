import re

import pytest
from project import until

import jobctl

NOTIFY = """notify: {mail: me@example.invalid, command: 'echo "$JOBCTL_STATE: $JOBCTL_MESSAGE" >> told'}\n"""
SCORED = """evaluation: {commands: {n: 'echo "{\\"n\\": 1}"'}}\n"""


def messages(project):
    return (project.dir / "told").read_text().splitlines()


def mailed(slurm, job_ids):
    """The jobs for whose end SLURM sends a mail."""
    return [job_id for job_id in job_ids if sends_mail(slurm("scontrol", "show", "job", job_id))]


def sends_mail(job_description):
    mail_types = re.search(r"MailUser=me@example.invalid MailType=(\S+)", job_description)
    if mail_types is None:
        return False
    if "JobState=FAILED" in job_description:
        return "FAIL" in mail_types[1]
    return "END" in mail_types[1]


def test_the_end_is_told_once_after_the_last_evaluation(project, slurm):
    project.countdown(NOTIFY + SCORED + "args: {steps: 200, step-seconds: 0.005}")
    run = project.finish(project.submit())
    job_ids = [allocation["job_id"] for allocation in run.allocations]
    assert len(job_ids) == 3
    (message,) = messages(project)
    assert message.startswith(f"completed: exp (run {run.id}) completed after")
    assert len(mailed(slurm, job_ids)) == 1


@pytest.mark.full
def test_a_job_that_hands_over_is_not_told_of_and_a_budget_stop_is(project, slurm):
    project.write("site.yaml", "device: cpu\nrequeue: false")
    project.countdown(
        NOTIFY
        + "args: {steps: 9000, step-seconds: 0.05}\nresources: {partition: scavenger}\nbudget: {gpu_hours: 0.008}"
    )
    run = project.submit(cluster="site.yaml")
    project.reach_step(run, 1)
    slurm.preempt(jobctl.show().attempts[0].nodes[0])
    first, second = (attempt.job_id for attempt in project.finish(run, "stopped").attempts)
    (message,) = messages(project)
    assert message.endswith("the budget of 0.008 GPU-hours is used up")
    assert mailed(slurm, [first, second]) == [second]


def test_a_failure_is_told_and_a_sweep_once_for_all_its_runs(project, slurm):
    project.script("import sys; assert sys.argv[1:] == ['--seed', '1']", NOTIFY)
    project.finish(project.submit(), "failed")
    jobctl.wait_all(jobctl.submit("exp.yaml", ["sweep.seeds=3"]).group.id)
    until(lambda: len(messages(project)) == 2)
    assert "AssertionError" in messages(project)[0]
    assert messages(project)[1].endswith("has ended: 1 completed, 2 failed")
