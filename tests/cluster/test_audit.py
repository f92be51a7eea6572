"""`audit` over jobs that plain sbatch submitted."""

import csv
import io
import os
import subprocess
import time
from datetime import datetime

import pytest
from project import until

import jobctl
from jobctl.core.backends import history

HOUR_S = 3600
NO_MODULE = "python -c 'import time; time.sleep(1); import no_such_module'"
OUT_OF_MEMORY = "sleep 1; echo 'RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB' >&2; exit 1"


class Sbatch:
    """Submits scripts to one account, and remembers their jobs."""

    def __init__(self, slurm, account, project):
        self.slurm = slurm
        self.account = account
        self.project = project
        self.job_ids = []

    def __call__(self, name, body, *options, directives="--gres=gpu:1"):
        script = self.project.write(f"{name}.sbatch", f"#!/bin/bash\n#SBATCH -A {self.account} {directives}\n{body}\n")
        self.job_ids.append(self.slurm("sbatch", "--parsable", *options, script.name))
        return self.job_ids[-1]

    def await_records(self):
        self.slurm.await_accounting(self.job_ids)


@pytest.fixture
def sbatch(slurm, account, project):
    return Sbatch(slurm, account, project)


def await_first_second(slurm, job_id):
    """SLURM bills whole seconds, and nothing for a job that ends in the second it began."""
    until(lambda: slurm.field(job_id, "State") == "RUNNING" and slurm.field(job_id, "TimeUsed") > "0:01")


def test_each_job_gets_its_cause_from_its_steps_and_its_log_wherever_that_is(slurm, account, project, sbatch):
    (project.dir / "logs").mkdir()
    one_rank_fails = f'srun -K bash -c "[ \\$SLURM_PROCID = 1 ] && exec sleep 60; {NO_MODULE}"'
    expected = {
        sbatch("fine", "srun sleep 1"): None,
        sbatch("hidden", f"srun {NO_MODULE}\necho done"): "missing_module",
        sbatch("one-rank", f"{one_rank_fails}\necho done", "--ntasks=2"): "missing_module",
        sbatch("killed", "srun bash -c 'kill -9 $$'\necho done"): "unknown",
        sbatch("retried", "until srun test -e flag; do touch flag; done"): None,
        sbatch("background", "srun sleep 60 &\nsleep 2"): None,
        sbatch("server", "srun sleep 60 &\nsleep 2; kill $!; wait; sleep 1"): None,
        sbatch("in-script", OUT_OF_MEMORY, directives="--gres=gpu:2 -o a.%j -e logs/%x-%u-%6j"): "gpu_oom",
        sbatch("on-line", OUT_OF_MEMORY, "-o", "%N.%j", "--job-name", "=a|b\nc"): "gpu_oom",
        sbatch("gone", OUT_OF_MEMORY, directives="--gres=gpu:1 -o logs/train_%j.out"): "gpu_oom",
    }
    silent = sbatch("silent", OUT_OF_MEMORY, "-o", "/dev/null")
    array = sbatch("array", f"[ $SLURM_ARRAY_TASK_ID = 1 ] || exit 0\n{NO_MODULE}", "--array=0-1")
    expected |= {silent: "unknown", f"{array}_0": None, f"{array}_1": "missing_module"}
    sbatch("no-gpu", "true", directives="")
    slurm("scancel", sbatch("never", "true", "--hold"))
    (project.dir / "gone.sbatch").unlink()
    sbatch.await_records()

    audit = jobctl.audit(account=account)
    # What `why` makes of a bare signal is its own affair.
    killed = next(job for job in audit.jobs if job.name == "killed.sbatch")
    assert (killed.state, killed.outcome) == ("COMPLETED", "failed")
    assert {job.job_id: job.cause for job in audit.jobs} == expected | {killed.job_id: killed.cause}
    assert {job.job_id: job.log_problem for job in audit.jobs if job.log_problem} == {silent: "not_found"}
    assert audit.jobs_without_gpus == 1
    assert sum(job.gpu_hours for job in audit.jobs) == pytest.approx(audit.gpu_hours)
    assert not project.home.exists()

    done = project.cli("audit", "--account", account)
    assert "for 1 job, the log was not found" in done.stderr
    assert "SLURM shows 2 jobs with this cause as COMPLETED" in done.stdout
    rows = csv.DictReader(io.StringIO(project.cli("audit", "--account", account, "--by", "job", "--csv").stdout))
    assert "'=a|b\nc" in [row["name"] for row in rows]


def test_windows_and_periods_lose_no_step_and_count_no_second_twice(slurm, account, sbatch, monkeypatch):
    began = int(time.time()) - 1
    job_id = sbatch("long", "srun false\nsleep 5")
    sbatch("short", "sleep 1", "--array=0-2")
    sbatch.await_records()
    whole = jobctl.audit(account=account, since=datetime.fromtimestamp(began))
    monkeypatch.setattr(history, "_WINDOW_S", 2)
    monkeypatch.setattr(history, "_WINDOW_AFTER_EMPTY_S", 2)
    cut_up = jobctl.audit(account=account, since=datetime.fromtimestamp(began))
    assert {job.job_id: job for job in cut_up.jobs} == {job.job_id: job for job in whole.jobs}

    (long,) = (job for job in whole.jobs if job.job_id == job_id)
    edge = datetime.fromtimestamp(datetime.fromisoformat(long.started_at).timestamp() + 4)
    before = jobctl.audit(account=account, since=datetime.fromtimestamp(began), until=edge)
    after = jobctl.audit(account=account, since=edge)
    assert before.gpu_hours + after.gpu_hours == pytest.approx(whole.gpu_hours)
    (rest,) = (job for job in after.jobs if job.job_id == job_id)
    assert (rest.outcome, rest.gpu_hours) == ("failed", pytest.approx(long.gpu_hours - 4 / HOUR_S))


@pytest.mark.full
def test_its_advice_leads_to_a_run_that_the_next_audit_knows(slurm, account, project, sbatch, monkeypatch):
    project.write("train.py", "import time\ntime.sleep(2)\nimport no_such_module")
    plain = sbatch("job", "srun python train.py\necho done")
    sbatch.await_records()
    monkeypatch.delenv("JOBCTL_CLUSTER")
    monkeypatch.chdir(project.dir.parent)
    (change,) = jobctl.audit(account=account).changes
    why, submit = change.commands
    assert "missing_module" in subprocess.check_output(why, shell=True, text=True)
    subprocess.run(submit, shell=True, check=True)
    run = project.finish(jobctl.status()[0], "failed")

    monkeypatch.chdir(project.dir)
    project.script("import time; time.sleep(1)", "sweep: {grid: {args.n: [1, 2]}}")
    sweep = jobctl.submit("exp.yaml", [f"resources.account={account}"])
    members = jobctl.wait_all(sweep.group.id)
    slurm.await_accounting([member.job_id for member in members])
    assert {job.job_id: (job.run, job.cause) for job in jobctl.audit(account=account).jobs} == {
        plain: (None, "missing_module"),
        run.job_id: (run.id, "missing_module"),
        **{member.job_id: (member.id, None) for member in members},
    }


@pytest.mark.full
def test_a_log_that_a_later_job_wrote_gives_no_cause_and_one_that_is_private_is_said_to_be(
    slurm, account, project, sbatch, monkeypatch
):
    first = sbatch("first", NO_MODULE, "-o", "train.log")
    sbatch.await_records()
    second = sbatch("second", f"sleep 3; {OUT_OF_MEMORY}", "-o", "train.log")
    sbatch.await_records()
    verdicts = {job.job_id: (job.cause, job.log_problem) for job in jobctl.audit(account=account).jobs}
    assert verdicts == {first: ("unknown", "overwritten"), second: ("gpu_oom", None)}
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may read anything
    assert jobctl.audit(account=account).jobs[1].log_problem == "unreadable"


@pytest.mark.full
def test_the_total_agrees_with_sreport_over_jobs_that_fail_time_out_requeue_and_form_arrays(slurm, account, sbatch):
    start = datetime.fromtimestamp(time.time()).replace(minute=0, second=0, microsecond=0)
    sbatch("endless", "srun sleep 600", "--array=1-2", "--time=1")
    requeued = [sbatch("requeued", '[ -n "$SLURM_RESTART_COUNT" ] && exec sleep 2\nsleep 600') for _ in range(3)]
    cancelled = sbatch("cancelled", "sleep 600", "--gres=gpu:2")
    suspended = sbatch("suspended", "sleep 8")
    for job_id in [suspended, cancelled, *requeued]:
        await_first_second(slurm, job_id)
    slurm("scontrol", "suspend", suspended)
    slurm("scontrol", "requeue", ",".join(requeued))
    slurm("scancel", cancelled)
    sbatch("array", "sleep $((1 + SLURM_ARRAY_TASK_ID % 3)); exit $((SLURM_ARRAY_TASK_ID % 2))", "--array=0-19%8")
    for gpus in (1, 2, 3, 4):
        sbatch("oom", OUT_OF_MEMORY, f"--gres=gpu:{gpus}")
        sbatch("hidden", f"srun {NO_MODULE}\necho done", f"--gres=gpu:a100:{gpus}")
        sbatch("fine", "srun sleep 2", f"--gres=gpu:{gpus}", "--nodes=2")
    sbatch("whole-node", "sleep 2", "--partition=whole")
    holds = "import time; held = bytearray(500 << 20); time.sleep(4)"
    sbatch("roomy", f"srun python -c '{holds}'", "--mem=20G", "--cpus-per-task=8", "--acctg-freq=1")
    time.sleep(2)
    slurm("scontrol", "resume", suspended)
    sbatch.await_records()
    end = datetime.fromtimestamp(time.time() + HOUR_S).replace(minute=0, second=0, microsecond=0)

    audit = jobctl.audit(account=account, since=start, until=end)
    theirs_s = slurm.reported_s(account, start, end)["gres/gpu"]
    print(f"{len(audit.jobs)} jobs: {audit.gpu_hours * HOUR_S:.3f} GPU-seconds, and {theirs_s} in sreport")
    assert len(audit.jobs) == 41
    assert audit.gpu_hours * HOUR_S == pytest.approx(theirs_s, rel=0.001)
    assert {cause.cause: cause.jobs for cause in audit.causes} == {
        "completed": 20,
        "unknown": 10,
        "gpu_oom": 4,
        "missing_module": 4,
        "requeued": 3,
        "time_limit": 2,
        "cancelled": 1,
    }
    assert len(audit.changes) == 3
    assert (audit.changes[0].cause, audit.changes[0].commands) == ("time_limit", ["jobctl submit endless.sbatch"])
    unused = {request.resource: request.used / request.asked for request in audit.unused}
    assert unused.keys() == {"time", "cpus", "memory"}
    assert 0.005 < unused["memory"] < 0.05
