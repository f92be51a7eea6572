"""Runs a service's command on one node, until it ends or the supervisor closes our input."""

import os
import select
import signal
import subprocess
import time
from pathlib import Path

from jobctl.core.project import paths
from jobctl.core.store.run import Run
from jobctl.ranks.starter import node_dir, processes
from jobctl.ranks.starter.place import Place, environment

_GRACE_S = 5
_OF_RANKS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "JOBCTL_NODE_DIR", "OMP_NUM_THREADS")


def main(name: str, host: str, port: str) -> int:
    signal.signal(signal.SIGTERM, lambda *_: None)
    run = Run.open(Path(os.environ["JOBCTL_RUN_DIR"]))
    spec = paths.read_own_spec(run)
    settings, node = spec.services[name], int(os.environ.get("SLURM_NODEID", 0))
    place = Place(node, 0, 1, node, os.uname().nodename)
    processes.adopt_orphans()
    with node_dir.unpacked(run, spec, place) as local_dir:
        project = paths.Paths(run, spec)
        line, folder = project.in_text(settings["command"]), project.folder(settings["folder"])
        env = {
            key: value
            for key, value in environment(run, spec, spec.train, place, local_dir).items()
            if key not in _OF_RANKS
        }
        if "gpus" in settings:
            visible = env["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in env else None
            env["CUDA_VISIBLE_DEVICES"] = ",".join(visible[n] if visible else str(n) for n in settings["gpus"])
        argv = ["bash", "-c", line.replace("{host}", host).replace("{port}", port)]
        server = subprocess.Popen(argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=2, preexec_fn=_block_term)
        while server.poll() is None and not (select.select([0], [], [], 0.2)[0] and not os.read(0, 4096)):
            pass
        code, deadline = server.poll(), time.monotonic() + _GRACE_S
        processes.send(list(processes.descendants()), signal.SIGINT)
        while processes.any_alive() and time.monotonic() < deadline:
            time.sleep(0.1)
        processes.send(list(processes.descendants()), signal.SIGKILL)
    return 0 if code is None else 1


def _block_term() -> None:
    """Preemption's TERM would end the server, which the ranks need for the step that they save after."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
