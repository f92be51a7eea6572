"""`audit` over what the test cluster cannot produce: months of history, measured GPUs, and a site's limits."""

import json
import sys
from datetime import datetime

import pytest
from rich.cells import cell_len

import jobctl

ZERO = int(datetime(2026, 1, 31, 20).timestamp())
WINTER = {"since": "2026-01-20", "until": "2026-02-10"}
# It selects as sacct does, and like a slurmdbd with MaxQueryTimeRange it refuses more than three days.
SACCT = """
import calendar, json, sys, time
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
if "--helpformat" in options:
    sys.exit()
rows = json.load(open("rows.json"))
if "--jobs" not in options:
    edges = (time.strptime(options[name], "%Y-%m-%dT%H:%M:%S") for name in ("--starttime", "--endtime"))
    start, end = map(calendar.timegm, edges)
    if end - start > 3 * 86400:
        sys.exit("sacct: error: slurmdbd: Too wide of a date range in query")
    rows = [row for row in rows if row["Start"] < end and row["End"] >= start]
print("Welcome to the cluster")
for row in rows:
    print("".join(f"{row.get(name, '')}{options['--delimiter']}" for name in options["--format"].split(",")))
"""


@pytest.fixture
def add_job(project, monkeypatch):
    project.wrap(monkeypatch, "sacct", f'exec {sys.executable} -IS {project.write("sacct.py", SACCT)} "$@"')
    rows = []

    def add(state="COMPLETED", hours=1, usage="", log=None, **fields):
        job_id = str(len(rows) + 1)
        job = {"JobID": job_id, "JobIDRaw": job_id, "State": state, "User": "ada", "JobName": "train"}
        job |= {"Start": ZERO, "End": ZERO + hours * 3600, "ElapsedRaw": hours * 3600, "WorkDir": str(project.dir)}
        job |= {"AllocTRES": "cpu=16,gres/gpu=4,mem=102400M", "TimelimitRaw": 600} | fields
        rows.extend([job, job | {"JobID": f"{job_id}.batch", "TRESUsageInTot": usage}])
        project.write("rows.json", json.dumps(rows))
        if log:
            project.write(f"slurm-{job_id}.out", log)

    return add


def test_a_job_is_split_at_the_end_of_a_month_and_counts_once_in_any_number_of_windows(add_job):
    add_job(hours=8 * 24)
    audit = jobctl.audit(by="month", **WINTER)
    assert [(row.key, row.gpu_hours) for row in audit.rows] == [("2026-01", 16), ("2026-02", 4 * (8 * 24 - 4))]
    assert (len(audit.jobs), audit.gpu_hours) == (1, 4 * 8 * 24)


def test_what_was_asked_for_is_set_against_what_completed_jobs_used(add_job):
    add_job(hours=2, usage=f"mem={25 << 30},gres/gpuutil=97", TotalCPU="08:00:00")
    add_job(hours=2, usage="gres/gpuutil=380")
    add_job(usage="gres/gpuutil=0", AllocTRES="gres/gpu=1,gres/gpu:a100_1g.10gb=1", TimelimitRaw="UNLIMITED")
    add_job("FAILED", usage="mem=1,gres/gpuutil=0", TotalCPU="00:01.500")
    audit = jobctl.audit(**WINTER)
    assert {each.resource: (each.jobs, each.asked, each.used) for each in audit.unused} == {
        "time": (2, 80, 16),
        "cpus": (1, 32, 8),
        "memory": (1, 200, 50),
        "gpus": (2, 16, 10),
    }
    assert [(change.cause, change.gpu_hours) for change in audit.changes] == [("idle_gpus", 6), ("unknown", 4)]


def test_gpus_are_not_called_idle_on_a_cluster_that_cannot_measure_them(add_job):
    add_job(usage="gres/gpuutil=0")
    audit = jobctl.audit(**WINTER)
    assert (audit.changes, [request.resource for request in audit.unused]) == ([], ["time"])


def test_the_three_largest_losses_become_changes_and_the_page_fits_80_columns(add_job, project):
    hang = "[rank1]: Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7) ran for 600000 milliseconds\n"
    handled = 'Traceback (most recent call last):\n  File "a.py", line 1\n    f()\nKeyError: 1\n'
    limit = "slurmstepd: error: *** JOB 1 ON gpu01 CANCELLED AT 2026-02-01T00:00:00 DUE TO TIME LIMIT ***\n"
    add_job("TIMEOUT", 5, log=hang + limit)
    add_job("TIMEOUT", 4, log=handled + limit)
    add_job("OUT_OF_MEMORY", 3, log=handled)
    add_job("PREEMPTED", 2)
    add_job("CANCELLED by 1000", 9, JobName="\x1b[31m" + "long-" * 30)
    audit = jobctl.audit(**WINTER)
    assert [(change.cause, change.gpu_hours) for change in audit.changes] == [
        ("nccl_timeout", 20),
        ("time_limit", 16),
        ("host_oom", 12),
    ]
    by_outcome = {row.key: row.lost_gpu_hours for row in jobctl.audit(by="outcome", **WINTER).rows}
    assert by_outcome == {"cancelled": 0, "failed": 32, "timed_out": 16, "interrupted": 8}
    assert jobctl.audit(logs=False, **WINTER).changes[0].cause == "time_limit"

    for by in ("cause", "job", "name"):
        page = project.cli("audit", "--by", by, "--since", WINTER["since"], "--until", WINTER["until"]).stdout
        tables = page.partition("What would save the most")[0].splitlines()[1:]
        assert max(map(cell_len, tables)) <= 80 and "\x1b" not in page


def test_a_cluster_that_records_no_gpus_is_not_said_to_have_used_none(add_job, project):
    add_job(AllocTRES="cpu=16")
    assert "AccountingStorageTRES" in project.cli("audit", "--until", WINTER["until"]).stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [({"by": "users"}, "did you mean user"), ({"user": ""}, "give a name"), ({"since": "soon"}, "not a date")],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(jobctl.InputError, match=words):
        jobctl.audit(**options)


def test_a_machine_without_slurm_is_told_where_to_go(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(jobctl.SchedulerError, match="on a login node"):
        jobctl.audit()
