import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from project import until

import jobctl

BOTH_BACKENDS = pytest.mark.parametrize("backend", ["sbatch", "submitit"])
REPORT = """
    import json, os, sys
    print(json.dumps({"argv": sys.argv[1:], "cwd": os.getcwd(), **os.environ}))
"""


def test_one_rank_starts_on_each_gpu_and_two_jobs_get_their_own_ports(slurm, project):
    project.script(REPORT + "    import time; time.sleep(2)", "resources: {nodes: 2, gpus_per_node: 2}")
    runs = [project.submit("resources.sbatch.nodelist=gpu01,gpu02") for _ in range(2)]
    ports = set()
    for run in runs:
        details = project.finish(run)
        seen = [json.loads(project.output(run, rank=rank)) for rank in range(4)]
        places = [(env["RANK"], env["LOCAL_RANK"], env["SLURMD_NODENAME"], env["WORLD_SIZE"]) for env in seen]
        assert places == [(str(rank), str(rank % 2), f"gpu0{rank // 2 + 1}", "4") for rank in range(4)]
        assert len({(rank["node"], rank["gpu"]) for rank in details.attempts[0].ranks}) == 4
        ports |= {env["MASTER_PORT"] for env in seen}
    assert len(ports) == 2


@BOTH_BACKENDS
def test_awkward_text_stays_text(slurm, project, monkeypatch, backend):
    text = "a b 'c' \"d\" $HOME `id` $(id) %j 100% #x \\n\nsecond line"
    monkeypatch.setenv("JOBCTL_HOME", str(project.home / "it's 50%j %a $x:\n[y]"))
    folder = project.dir / "my $project %j"
    project.write(f"{folder.name}/main.py", REPORT)
    comment = text.replace("\n", " ")
    experiment = {"name": text, "script": "main.py", "args": [text], "env": {"TEXT": text}, "backend": backend}
    (folder / "exp.yaml").write_text(json.dumps(experiment | {"resources": {"sbatch": {"comment": comment}}}))

    (run,) = jobctl.submit(folder / "exp.yaml")
    details = project.finish(run)
    seen = json.loads(project.output(run))
    assert (seen["argv"], seen["TEXT"], seen["cwd"], details.name) == ([text], text, str(project.dir), text)
    assert slurm.field(run.job_id, "Comment") == comment
    assert jobctl.show(text).id == run.id


@BOTH_BACKENDS
def test_a_waiting_job_runs_what_was_submitted_and_gets_its_secrets(slurm, project, monkeypatch, backend):
    monkeypatch.setenv("HF_TOKEN", "exported-secret-1")
    monkeypatch.setenv("SBATCH_PARTITION", "no-such-partition")
    project.write("helper.py", "WORD = 'submitted'")
    project.write(".env", "OTHER_TOKEN=dotenv-secret-3")
    project.script(
        "import helper, os\nprint(helper.WORD, os.environ['HF_TOKEN'][::-1], os.environ['WANDB_API_KEY'][::-1])",
        "resources: {partition: gpu, sbatch: {hold: true}}",
    )
    run = project.json("submit", "exp.yaml", "env.WANDB_API_KEY=typed-secret-2", f"backend={backend}")["runs"][0]
    assert "JobHeldUser: it is held" in project.cli("status").stdout
    assert project.json("why")["cause"] == "JobHeldUser"

    project.write("helper.py", "WORD = 'edited'")
    project.write("exp.yaml", "nonsense")
    slurm("scontrol", "release", run["job_id"])
    project.cli("wait", run["job_id"])
    assert project.cli("logs").stdout == "submitted 1-terces-detropxe 2-terces-depyt\n"
    for file in filter(Path.is_file, project.home.rglob("*")):
        contents = [file.read_bytes()]
        if file.suffix == ".zip":
            contents = [zipfile.ZipFile(file).read(name) for name in zipfile.ZipFile(file).namelist()]
        assert not any(b"-secret-" in content for content in contents), file


@BOTH_BACKENDS
def test_a_refusal_is_shown_in_slurms_words_and_leaves_no_run(slurm, project, backend):
    project.script("", f"resources: {{gpus_per_node: 9}}\nbackend: {backend}")
    message = project.cli("submit", "exp.yaml", "--no-check", code=1).stderr
    assert message.count("Requested node configuration is not available") == 1
    assert "sinfo" in message
    assert message.endswith("Nothing was submitted.\n")
    assert os.listdir(project.home / "runs") == []


def test_one_failed_rank_ends_the_job_without_a_retry(slurm, project):
    code = "import os, time\nif os.environ['RANK'] == '1':\n    {}['missing']\ntime.sleep(600)"
    project.script(code, "resources: {nodes: 2}")
    project.cli("submit", "exp.yaml", "--wait", code=1)
    details = jobctl.show()
    assert (details.state, details.cause, len(details.attempts)) == ("failed", "user_code", 1)
    why = project.json("why")
    assert (why["rank"], why["node"], why["evidence"][-1]) == (1, details.attempts[0].nodes[1], "KeyError: 'missing'")
    assert slurm.rows([details.job_id])[0]["State"] == "FAILED"


@pytest.mark.parametrize("line", ["no-such-module load cuda", "false && true"])
def test_a_failed_setup_line_stops_the_job(slurm, project, line):
    project.script("print('ran')")
    project.write("site.yaml", f"setup: [export A=1, {line}, export B=2]")
    details = project.finish(project.submit(cluster="site.yaml"), "failed")
    assert "a setup line failed" in details.reason
    assert details.attempts == []
    assert "a setup line failed" in project.cli("logs").stdout


def test_cancel_ends_a_running_job_and_ctrl_c_does_not(slurm, project):
    project.countdown("args: {steps: 9999, step-seconds: 0.1}")
    command = [sys.executable, "-m", "jobctl", "submit", "exp.yaml", "--wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watcher:
        next(line for line in watcher.stderr if "step" in line)
        watcher.send_signal(signal.SIGINT)
        assert "The run goes on" in watcher.stderr.read()
    time.sleep(1.5)
    (run,) = jobctl.status()
    assert (watcher.returncode, run.state, slurm.field(run.job_id, "State")) == (130, "running", "RUNNING")
    assert run.gpu_hours.total > 0
    assert run.time_left_s > 500

    project.cli("cancel", run.id)
    details = project.finish(run, "cancelled")
    assert [row["State"].split()[0] for row in slurm.rows([run.job_id])] == ["CANCELLED"]
    assert [attempt.state for attempt in details.attempts] == ["cancelled"]
    assert project.rank_process(run, 0) is None


def test_logs_follow_until_the_run_ends(slurm, project):
    project.script("import time\nfor n in range(3):\n    print(n)\n    time.sleep(1)")
    project.submit()
    assert project.cli("logs", "-f").stdout == "0\n1\n2\n"


def test_an_sbatch_that_times_out_yet_queues_gives_one_job(slurm, project, monkeypatch):
    error_line = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    project.wrap(monkeypatch, "sbatch", f'$real "$@" >/dev/null; echo "{error_line}" >&2; exit 1')
    project.script("")
    run = project.submit()
    project.finish(run)
    names = slurm("squeue", "-h", "--states=all", "-o", "%i %j").splitlines()
    assert [line.split()[0] for line in names if run.id in line] == [run.job_id]


def test_a_reused_job_id_is_not_taken_for_ours(slurm, project):
    project.script("", "resources: {sbatch: {hold: true}}")
    run = project.submit()
    slurm("scancel", run.job_id)
    stranger = slurm("sbatch", "--parsable", "--hold", "-o", "/dev/null", "--wrap", "true")
    record = Path(run.dir, "jobs/train-1.json")
    stored = json.loads(record.read_text())
    record.write_text(json.dumps(stored | {"job_id": stranger, "name": stored["name"] + "-long-gone"}))
    try:
        assert jobctl.cancel(run.id).state == "unknown"
        assert slurm.field(stranger, "State") == "PENDING"
    finally:
        slurm("scancel", stranger)


def test_with_the_controller_down_the_last_known_state_is_marked(slurm, project, monkeypatch):
    project.countdown("args: {steps: 9999, step-seconds: 0.1}")
    run = project.submit()
    project.reach_step(run, 1)
    error_line = "slurm_load_jobs error: Unable to contact slurm controller (connect failure)"
    wrapper = project.wrap(monkeypatch, "squeue", f'echo "{error_line}" >&2; exit 1')
    (status,) = jobctl.status()
    assert (status.state, status.stale, status.settled) == ("running", True, False)
    assert "running?" in project.cli("status").stdout

    assert "Unable to contact" in project.cli("cancel", run.id, code=1).stderr
    wrapper.unlink()
    until(lambda: slurm.field(run.job_id, "State") not in ("RUNNING", "COMPLETING"))
    project.finish(run, "cancelled")
