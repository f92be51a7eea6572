import time
from datetime import datetime

import pytest
from project import until

import jobctl

HOUR_S = 3600


def test_gpu_hours_and_billing_agree_with_sreport_over_a_suspension_a_requeue_and_a_failure(slurm, account, project):
    project.write("clusters/priced.yaml", "device: cpu\nprice: {per_billing_hour: 3600, currency: SU}")
    project.script(
        """
        import os, sys, time
        print("started", flush=True)
        time.sleep(600 if sys.argv[1:] == ["wait"] and os.environ["JOBCTL_ATTEMPT"] == "1" else 1)
        if sys.argv[1:] == ["fail"]:
            import no_such_module
        """,
        f"resources: {{account: {account}, gpus_per_node: 2, cpus_per_gpu: 3}}",
    )
    start = datetime.fromtimestamp(time.time()).replace(minute=0, second=0, microsecond=0)
    requeued = project.submit("args=[wait]", cluster="priced")
    failed = project.submit("args=[fail]", "resources.gpus_per_node=1", cluster="priced")
    until(lambda: "started" in project.output(requeued))
    slurm("scontrol", "suspend", requeued.job_id)
    time.sleep(3)
    slurm("scontrol", "resume", requeued.job_id)
    slurm("scontrol", "requeue", requeued.job_id)
    project.finish(failed, "failed")
    assert len(project.finish(requeued).allocations) == 2
    end = datetime.fromtimestamp(time.time() + HOUR_S).replace(minute=0, second=0, microsecond=0)

    usage = jobctl.usage(by="account", since=start, until=end)
    theirs = slurm.reported_s(account, start, end)
    assert ([row.key for row in usage.rows], usage.source) == ([account], "slurm")
    assert usage.gpu_hours.total * HOUR_S == pytest.approx(theirs["gres/gpu"])
    assert usage.billing_hours * HOUR_S == pytest.approx(theirs["billing"])
    assert theirs["billing"] > theirs["gres/gpu"] > 0
    assert usage.cost == {"SU": pytest.approx(theirs["billing"])}

    completed, broken = jobctl.usage(by="outcome").rows
    assert 0 < completed.wasted.total < completed.gpu_hours.total
    spans = slurm("sacct", "-D", "-X", "-n", "-P", "-j", requeued.job_id, "-o", "Start,End").splitlines()
    began, ended = map(datetime.fromisoformat, spans[0].split("|"))
    held_s = (ended - began).total_seconds()
    first, *_ = slurm.rows([requeued.job_id])
    assert held_s > int(first["ElapsedRaw"])  # which leaves out the suspension
    assert completed.wasted.total == pytest.approx(slurm.gpu_hours([first | {"ElapsedRaw": held_s}]))
    assert broken.wasted.total == pytest.approx(broken.gpu_hours.total)
    assert {waste.cause for waste in broken.wasted.causes} == {"missing_module"}
    assert [row.key for row in jobctl.usage(by="gpu_type").rows] == ["a100"]


def test_plan_prices_a_billing_hour_as_slurm_billed_the_last_job_like_it(slurm, project):
    project.write("clusters/priced.yaml", "device: cpu\nprice: {per_gpu_hour: 10, per_billing_hour: 1, currency: SU}")
    project.script("pass", "cluster: priced\nresources: {partition: gpu, gpus_per_node: 2, cpus_per_gpu: 3, time: 1h}")
    assert project.plan().cost.price is None
    project.finish(project.submit())
    # This cluster bills a unit for each CPU.
    assert project.plan("resources.gpus_per_node=4").cost.price == pytest.approx(4 * (10 + 3))
    assert project.plan("resources.partition=urgent").cost.price is None
