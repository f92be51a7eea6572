import shutil
import time
from datetime import date, datetime, timedelta

import pytest
from project import until
from stored_runs import Record

import jobctl


def gpu_seconds(run):
    return run.gpu_hours.total * 3600


@pytest.mark.full
def test_a_budget_stops_a_run_across_a_restart_and_a_larger_one_goes_on(project, slurm):
    project.countdown("args: {steps: 400, step-seconds: 0.05}\nresources: {gpus: 2}\nbudget: {gpu_hours: 0.005}")
    run = project.submit()
    project.reach_step(run, 10)
    slurm("scontrol", "requeue", run.job_id)
    stopped = project.finish(run, "stopped")
    assert (stopped.cause, len(stopped.allocations)) == ("budget", 2)
    assert 18 <= gpu_seconds(stopped) <= 18 + 2 * 3  # SLURM counts whole seconds
    assert stopped.checkpoints[-1].step == stopped.step < 400
    assert "budget.gpu_hours" in project.cli("resume", code=2).stderr
    jobctl.resume(run.id, ["budget.gpu_hours=1"])
    assert project.finish(run).attempts[-1].resumed_from_step == stopped.step


def test_a_waiting_evaluation_holds_its_time_limit_and_gets_no_more_than_is_left(project, slurm):
    evaluation = (
        """evaluation: {commands: {n: 'echo "{\\"n\\": 1}"'}, resources: {time: 10m, sbatch: {begin: now+1hour}}}"""
    )
    project.countdown(f"args: {{steps: 9000, step-seconds: 0.01}}\nbudget: {{gpu_hours: 0.1}}\n{evaluation}")
    run = project.submit()
    assert "a waiting evaluation holds" in run.notes[-1]
    until(lambda: jobctl.show(run.id).state == "stopped")
    stopped = jobctl.show(run.id)
    assert "held for evaluations" in stopped.reason
    assert gpu_seconds(stopped) < 60
    assert slurm.field(stopped.evaluations[0].job_id, "TimeLimit") == "5:00"


def test_submit_refuses_what_cannot_fit_the_budget_unless_forced(project, slurm, tiny_model):
    endless = "budget: {gpu_hours: 0.2}\ntraining: {max_steps: 10000000, save_strategy: 'no'}"
    project.sft(tiny_model, endless + "\nresources: {gpu_type: a100, sbatch: {hold: true}}")
    with pytest.raises(jobctl.InputError, match=r"exp.yaml:2: the run needs .* and its budget is 0.2\n.*--force"):
        project.submit()
    assert "its budget is 0.2" in project.plan().notes[0]
    assert project.json("submit", "exp.yaml", "--force")["runs"][0]["job_id"]


def test_a_grant_that_is_used_up_refuses_more(project, slurm, account):
    project.write("site.yaml", f"device: cpu\ngrant: {{gpu_hours: 0.001, since: 2026-01-01, account: {account}}}")
    project.script("import time; time.sleep(2)", f"resources: {{gpus: 2, account: {account}}}")
    project.finish(project.submit(cluster="site.yaml"))
    with pytest.raises(jobctl.InputError, match=r"site.yaml:2: 0 of the grant's 0.001 GPU-hours are left"):
        project.submit(cluster="site.yaml")
    assert "are left" in project.submit(cluster="site.yaml", force=True).notes[0]


def test_what_queued_runs_will_spend_counts_against_the_grant(project, slurm, account, tiny_model):
    long = "training: {max_steps: 10000000, save_strategy: 'no'}\nbudget: {gpu_hours: 0.6}"
    project.sft(tiny_model, long + f"\nresources: {{gpu_type: a100, account: {account}, sbatch: {{hold: true}}}}")
    project.write("site.yaml", f"device: cpu\ngrant: {{gpu_hours: 1, account: {account}}}")
    first = project.submit(cluster="site.yaml", force=True)
    assert not any("grant" in note for note in first.notes)
    cost = project.plan(cluster="site.yaml").cost
    assert (cost.basis, cost.grant_share) == ("budget", 0.6)
    crowded = "1 of the grant's 1 GPU-hours are left, with about 0.6 still to go in 1 unfinished run"
    second = project.submit(cluster="site.yaml", force=True)
    assert f"this needs about 0.6 GPU-hours, and {crowded}" in second.notes

    project.script("", "resources: {sbatch: {hold: true}}")
    with pytest.raises(jobctl.InputError, match=r"about 1.2 still to go in 2 unfinished runs\n.*cancel another run"):
        project.submit(cluster="site.yaml")
    jobctl.cancel(second.id)
    assert project.submit(cluster="site.yaml").notes == []


def plain_job(slurm, account, *options):
    """Its GPU-hours, once sacct has them."""
    job_id = slurm("sbatch", "--parsable", "-A", account, "-o", "/dev/null", *options).strip()
    slurm.await_accounting([job_id])
    return slurm.gpu_hours(slurm.rows([job_id]))


def test_the_grant_counts_the_accounts_other_jobs_and_asks_sacct_only_for_what_is_new(
    project, slurm, account, monkeypatch
):
    since = date.today() - timedelta(days=60)
    project.write(
        "clusters/site.yaml",
        f"""
        device: cpu
        resources: {{account: {account}}}
        price: {{per_gpu_hour: 2, currency: EUR}}
        grant: {{gpu_hours: 0.1, since: {since}}}
        """,
    )
    monkeypatch.delenv("JOBCTL_CLUSTER")
    project.script("import time; time.sleep(1)", "cluster: site\nresources: {gpus: 2, time: 1m}")
    run = project.submit()
    plain = plain_job(slurm, account, "--gres=gpu:4", "--wrap", "sleep 2")
    own = project.finish(run).gpu_hours.total

    calls = project.dir / "calls"
    sacct = project.wrap(monkeypatch, "sacct", f'echo "$@" >>{calls}; exec $real "$@"')
    usage = jobctl.usage()
    assert (usage.gpu_hours.total, usage.outside.gpu_hours, usage.outside.jobs) == pytest.approx((own, plain, 1))
    assert calls.read_text().count("--starttime") == 1
    left = 0.1 - own - plain
    assert (usage.grant.left_gpu_hours, usage.grant.gpu_hours_per_day) == pytest.approx((left, (own + plain) / 30))
    days_left = (datetime.fromisoformat(usage.grant.runs_out_at).timestamp() - time.time()) / 86400
    assert days_left == pytest.approx(left / usage.grant.gpu_hours_per_day, abs=0.01)
    assert jobctl.usage(until=str(date.today() - timedelta(days=2))).outside.gpu_hours == 0

    calls.unlink()
    cost = project.plan().cost
    assert (cost.gpu_hours, cost.price, cost.grant_share) == pytest.approx((2 / 60, 4 / 60, 2 / 60 / left))
    assert "about 0.07 EUR, for one whole time limit" in project.cli("plan", "exp.yaml").stdout
    assert not calls.exists()

    sacct.write_text("#!/bin/sh\nexit 1")
    done = project.cli("usage")
    assert f"Outside jobctl: {plain:.4f} GPU-hours more, in 1 job on the account {account}" in done.stdout
    assert f"Grant: {left:.4f} of 0.1 GPU-hours are left" in done.stdout
    assert "as they were last seen" in done.stderr
    shutil.rmtree(project.home / "cache")
    assert "without the jobs outside jobctl" in " ".join(project.plan().notes)


@pytest.mark.full
def test_without_a_grant_usage_counts_the_other_jobs_of_the_homes_users_who_still_have_a_login(project, slurm, account):
    today = f"{datetime.now():%Y-%m-%d}"
    Record(project.home, "a", today).trained(0)
    Record(project.home, "b", today, user="has-left").trained(0)
    since = datetime.now().replace(microsecond=0)
    plain = plain_job(slurm, account, "--gres=gpu:2", "--wrap", "sleep 1")
    outside = jobctl.usage(since=since).outside
    assert outside.users == ["root"]
    assert outside.gpu_hours > plain * 0.999 > 0  # another test's job may still be ending


def test_plain_jobs_alone_can_use_up_a_grant(project, slurm, account):
    project.write("site.yaml", f"device: cpu\ngrant: {{gpu_hours: 0.001, account: {account}}}")
    project.script("")
    plain_job(slurm, account, "--gres=gpu:4", "--wrap", "sleep 1")
    with pytest.raises(jobctl.InputError, match=r"0 of the grant's 0.001 GPU-hours are left"):
        project.submit(cluster="site.yaml")


@pytest.mark.full
def test_the_rest_of_a_job_that_called_jobctl_run_is_outside_jobctl(project, slurm, account):
    project.write("site.yaml", f"device: cpu\ngrant: {{gpu_hours: 1, account: {account}}}")
    project.script("import time; time.sleep(2)")
    whole = plain_job(slurm, account, "--gres=gpu:1", "--wrap", "sleep 2; jobctl run exp.yaml")
    usage = jobctl.usage(cluster="site.yaml")
    assert min(usage.gpu_hours.total, usage.outside.gpu_hours) > 0
    assert usage.grant.spent_gpu_hours == pytest.approx(whole)
