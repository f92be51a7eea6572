import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from fake_hub import serving
from hypothesis import settings
from project import REPOSITORY, Project, until
from sandbox import VERSIONS, Sandbox

# Under a shell's `&` it comes as ignored, and so would reach the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, database=None, max_examples=150, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slurm", choices=list(VERSIONS), default="24.11", help="the version of the test cluster")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "SBATCH_", "JOBCTL_", "GIT_")):
            monkeypatch.delenv(name)
    (tmp_path / "no-slurm.conf").touch()
    variables = {
        "JOBCTL_HOME": tmp_path / "home",
        "XDG_CONFIG_HOME": tmp_path / "config",
        "HF_HUB_OFFLINE": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "GLOO_SOCKET_IFNAME": "lo",
        # Without a file, SLURM's clients would ask DNS for a controller.
        "SLURM_CONF": tmp_path / "no-slurm.conf",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "COLUMNS": 80,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def project(isolated, tmp_path, monkeypatch):
    made = Project(tmp_path / "project")
    monkeypatch.chdir(made.dir)
    yield made
    made.cancel_everything()


@pytest.fixture
def hub(isolated, tmp_path, monkeypatch):
    with serving() as served:
        monkeypatch.delenv("HF_HUB_OFFLINE")
        variables = {"HF_ENDPOINT": served.url, "HF_HOME": tmp_path / "hf", "HF_UPDATE_DOWNLOAD_COUNTS": 0}
        # datasets also asks a sub-domain of the endpoint; the proxy keeps that on 127.0.0.1 too.
        variables |= {"http_proxy": served.url, "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_XET": 1}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        yield served


@pytest.fixture(scope="session")
def started_sandbox(request):
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        pytest.skip("the tests on a real SLURM need root on Debian, to start it")
    with Sandbox.started(request.config.getoption("slurm")) as sandbox:
        yield sandbox


@pytest.fixture
def slurm(started_sandbox, isolated, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", started_sandbox.conf)
    monkeypatch.setenv("PATH", started_sandbox.path)
    monkeypatch.setenv("JOBCTL_CLUSTER", str(REPOSITORY / "jobs/clusters/cpu.yaml"))
    started_sandbox.free_lost_gpus()
    return started_sandbox


@pytest.fixture
def account(slurm):
    """One that no other job on the cluster is charged to."""
    name = f"grant{os.urandom(3).hex()}"
    slurm("sacctmgr", "-i", "add", "account", name)
    try:
        slurm("sacctmgr", "-i", "add", "user", "root", f"account={name}")
        yield name
    finally:
        slurm("scancel", "--account", name)
        until(lambda: not slurm("squeue", "-h", "--account", name))
        slurm("sacctmgr", "-i", "delete", "account", name)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-model")
    subprocess.run([sys.executable, REPOSITORY / "jobs/make_tiny_model.py", folder], check=True, capture_output=True)
    return folder
