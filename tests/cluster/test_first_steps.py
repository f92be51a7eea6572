import os
import pty
import select
import subprocess
import sys

import pytest
from project import REPOSITORY, until

import jobctl


def by_name(checkup):
    return {finding["name"]: finding for finding in checkup["findings"]}


@pytest.fixture
def from_the_wheel(isolated, tmp_path, monkeypatch):
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, REPOSITORY], check=True
    )
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert str(site) in subprocess.check_output([sys.executable, "-c", "import jobctl; print(jobctl)"], text=True)


def test_a_newcomers_path_works_from_an_empty_folder(from_the_wheel, project, slurm, hub, monkeypatch):
    monkeypatch.delenv("JOBCTL_CLUSTER")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    assert "clusters/sandbox.yaml" in project.json("init")["written"]
    findings = by_name(project.json("doctor"))
    assert [name for name, each in findings.items() if each["ok"] is not True] == ["gpus"]
    assert "among 2 ranks" in findings["all_reduce"]["detail"]
    assert "/api/whoami-v2" in hub.requests
    assert not slurm("squeue", "-h", "-t", "pending", "-o", "%j").count("doctor")
    assert "note:" not in project.cli("submit", "first.yaml").stderr
    assert "completed" in project.cli("watch").stdout
    project.cli("report", "-o", "first.html")
    assert "jobctl submit first.yaml" in (project.dir / "first.html").read_text()
    first, last = (evaluation.metrics["loss"] for evaluation in jobctl.show().evaluations)
    assert last < first < 4
    assert jobctl.show().estimate["steps"] == 40
    (project.dir / "first.yaml").write_text("mine")
    assert project.json("init")["written"] == []
    assert (project.dir / "first.yaml").read_text() == "mine"


def test_doctor_gives_the_profile_line_for_each_failure(project, slurm, hub, monkeypatch):
    project.write("site.yaml", "interface: no-such0")
    monkeypatch.setattr(hub, "answer", lambda *_: (503, "Blocked"))
    project.wrap(
        monkeypatch, "sbatch", '[[ $* != *--hold* ]] || { echo "not from a job" >&2; exit 1; }; exec $real "$@"'
    )
    project.wrap(
        monkeypatch,
        "scontrol",
        '[[ $1 != requeue ]] || { echo "Requested operation is presently disabled" >&2; exit 1; }; exec $real "$@"',
    )
    findings = by_name(project.json("doctor", "--cluster", "site.yaml", code=1))
    remedies = {name: each["remedy"] for name, each in findings.items() if each["ok"] is False}
    assert remedies.pop("all_reduce").startswith("interface: ")
    assert "device: cpu" in remedies.pop("gpus")
    assert remedies == {"hub": "offline: true", "submit": "submit_from_job: false", "requeue": "requeue: false"}


@pytest.mark.parametrize(
    ("line", "name"), [("python: /no/such/python", "python"), ("setup: [module lod cuda]", "setup")]
)
def test_doctor_names_what_keeps_the_ranks_from_starting(project, slurm, line, name):
    project.write("site.yaml", line)
    finding = by_name(project.json("doctor", "--cluster", "site.yaml", code=1))[name]
    assert finding["ok"] is False
    assert finding["remedy"].startswith(f"{name}: ")


class Terminal:
    def __init__(self, *args):
        self.own, theirs = pty.openpty()
        command = [sys.executable, "-m", "jobctl", *args]
        self.process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
        self.seen = b""

    def answer(self, prompt, line):
        def has_come():
            if select.select([self.own], [], [], 0)[0]:
                self.seen += os.read(self.own, 1 << 16)
            return prompt.encode() in self.seen

        until(has_come, 60)
        self.seen = b""
        os.write(self.own, f"{line}\n".encode())


def test_debug_stops_at_a_breakpoint_in_the_live_code_and_is_charged(project, slurm):
    code = """
        import os, pathlib
        node = os.environ["SLURMD_NODENAME"] + os.environ["WORLD_SIZE"]
        breakpoint()
        import later
        pathlib.Path("result").write_text(f"{answer} {later.VALUE}")
    """
    project.script(code, "resources: {nodes: 2, gpus_per_node: 4}\nrecovery: {hang_timeout: 1s, startup_timeout: 1s}")
    terminal = Terminal("debug", "exp.yaml")
    terminal.answer("(Pdb)", "!import time; time.sleep(3); answer = node[:3] + node[-1]")
    project.write("later.py", "VALUE = 'written meanwhile'")
    terminal.answer("(Pdb)", "continue")
    assert terminal.process.wait(60) == 0
    assert (project.dir / "result").read_text() == "gpu1 written meanwhile"
    run = jobctl.show()
    assert (run.state, run.settled) == ("completed", True)
    assert run.gpu_hours.total == pytest.approx(slurm.gpu_hours(slurm.rows([run.job_id])))
    assert run.gpu_hours.total > 0


def test_a_shell_has_the_running_jobs_node_setup_and_variables(project, slurm):
    project.write("site.yaml", "device: cpu\nsetup: [export FROM_SETUP=1]")
    project.countdown("args: {steps: 600, step-seconds: 0.1}\nenv: {MINE: a b}\nresources: {nodes: 2}")
    run = project.submit(cluster="site.yaml")
    project.reach_step(run, 1)
    second = jobctl.show().attempts[0].nodes[1]
    shell = project.cli(
        "shell",
        "--node",
        second,
        run.id,
        "--",
        "sh",
        "-c",
        "echo $SLURMD_NODENAME $FROM_SETUP $MINE; exit 3",
        code=3,
        stdin=subprocess.DEVNULL,
    )
    assert shell.stdout.split() == [second, "1", "a", "b"]
    of_newest = project.cli("shell", "--", "printenv", "SLURM_JOB_ID", stdin=subprocess.DEVNULL)
    assert of_newest.stdout.split() == [run.job_id]
    terminal = Terminal("shell")
    terminal.answer(f"({run.id})", "echo job$SLURM_JOB_ID")
    terminal.answer(f"job{run.job_id}", "exit")
    assert terminal.process.wait(30) == 0
    assert jobctl.show().state == "running"
    jobctl.cancel(run.id)
    jobctl.wait(run.id)
    assert "no job running" in project.cli("shell", code=2).stderr
