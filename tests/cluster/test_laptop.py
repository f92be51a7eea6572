"""The laptop has no SLURM and another home; the cluster is behind a real sshd on 127.0.0.1."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from project import until


@pytest.fixture
def cluster_home(project, started_sandbox, tmp_path, monkeypatch):
    """The folder that is the user's home on the cluster."""
    if not (shutil.which("sshd") and shutil.which("rsync")):
        install = ["apt-get", "install", "-yqq", "--no-install-recommends", "openssh-server", "rsync"]
        quietly = {"DEBIAN_FRONTEND": "noninteractive", "RUNLEVEL": "1"}  # so that the system's own is not started
        subprocess.run(install, env=os.environ | quietly, check=True)
    home = tmp_path / "cluster's home"
    keys = tmp_path / "ssh"
    for folder in (home, keys, Path("/run/sshd")):
        folder.mkdir(exist_ok=True)
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name], check=True)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    (home / ".bash_profile").write_text(
        f"echo Welcome\nexport SSH_ONLY=$HOME PATH={Path(sys.executable).parent}:{started_sandbox.path}\n"
    )
    login = project.wrap(
        monkeypatch,
        "log-in",
        f'cd "{home}"; HOME=$PWD SLURM_CONF={started_sandbox.conf} exec sh -c "$SSH_ORIGINAL_COMMAND"',
    )
    settings = [f"ListenAddress 127.0.0.1:{port}", f"HostKey {keys}/host", f"AuthorizedKeysFile {keys}/user.pub"]
    (keys / "sshd").write_text(
        "\n".join([*settings, "StrictModes no", "PidFile none", "UsePAM yes", f"ForceCommand {login}"])
    )
    (keys / "known").write_text(f"[127.0.0.1]:{port} {(keys / 'host.pub').read_text()}")
    client = [
        f"Host hpc\nHostName 127.0.0.1\nPort {port}",
        f"IdentityFile {keys}/user",
        f"UserKnownHostsFile {keys}/known",
    ]
    (keys / "config").write_text("\n".join(client))
    project.wrap(monkeypatch, "ssh", f'exec $real -F {keys}/config "$@"')
    profile = Path(os.environ["XDG_CONFIG_HOME"], "jobctl/clusters/hpc.yaml")
    profile.parent.mkdir(parents=True)
    profile.write_text("host: hpc\ndevice: cpu\nscratch: ${env:SSH_ONLY}/scratch")
    with subprocess.Popen([shutil.which("sshd"), "-D", "-f", keys / "sshd"]) as server:
        until(lambda: subprocess.run(["ssh", "hpc", "true"], capture_output=True).returncode == 0, 20)
        yield home
        server.terminate()


def test_commands_are_handed_to_the_cluster_with_the_code(project, cluster_home, monkeypatch):
    code = "import os, sys; print(sys.argv[1], open(os.environ['JOBCTL_DATA_TRAIN']).read(), os.path.exists('old.py'))"
    project.script(code + "; open('result', 'a').write('kept')", "cluster: hpc\ndata: {train: data/rows.txt}")
    for name, text in {
        ".gitignore": "data\nweights",
        "data/rows.txt": "rows",
        "weights": "",
        "old.py": "",
        ".env": "KEY=1",
    }.items():
        project.write(name, text)
    project.git("init", "-q")
    project.git("add", ".")
    project.git("commit", "-qm", "start")
    run = project.json("submit", project.dir / "exp.yaml", """args=["it's $(a) *"]""", "--wait")["runs"][0]
    assert run["dir"].startswith(str(cluster_home))
    assert not project.home.exists()
    (copy,) = cluster_home.glob("jobctl/projects/*/exp.yaml")
    assert {path.name for path in copy.parent.iterdir()}.isdisjoint({"weights", ".env"})
    monkeypatch.setenv("JOBCTL_CLUSTER", "hpc")
    assert project.cli("logs").stdout == "it's $(a) * rows True\n"
    assert project.json("show")["git"]["commit"] == project.git("rev-parse", "HEAD")
    (project.dir / "old.py").unlink()
    project.cli("submit", "exp.yaml", "args=[again]", "--wait")
    assert project.cli("logs").stdout == "again rows False\n"
    assert (copy.parent / "result").read_text() == "keptkept"
    assert "exp.yaml:1: script" in project.cli("submit", project.write("exp.yaml", "script: mian.py"), code=2).stderr
    project.cli("export", run["id"])
    assert len(list(project.dir.glob(f"*{run['id']}*"))) >= 1


def test_a_cluster_without_jobctl_is_named_with_the_key_that_mends_it(project, cluster_home):
    project.write("site.yaml", "host: hpc\nhost_jobctl: /no/such/jobctl")
    assert "host_jobctl" in project.cli("status", "--cluster", "site.yaml", code=1).stderr
    project.write("site.yaml", "host: -oProxyCommand=x")
    assert "site.yaml:1: host cannot be" in project.cli("status", "--cluster", "site.yaml", code=2).stderr
