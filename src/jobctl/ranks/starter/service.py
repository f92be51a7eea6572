"""Runs a service's command on one node, until it ends or the supervisor closes our input."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import time

from jobctl.core.project import paths
from jobctl.core.store import rank_variables
from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.store.run import Run
from jobctl.ranks.starter import node_dir, processes
from jobctl.ranks.starter.environment import program_environment
from jobctl.ranks.starter.place import Place

_GRACE_S = 5
_ONLY_FOR_RANKS = (*rank_variables.TORCH_PLACE, rank_variables.NODE_DIR, "OMP_NUM_THREADS")
_STDIN = 0
_STDERR = 2


def main(name: str, host: str, port: str) -> int:
    """The exit code is 1 if the server ended by itself."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    variables = RankVariables.read()
    run = Run.open(variables.run_dir)
    spec = paths.read_own_spec(run)
    settings = spec.services[name]
    node_number = int(os.environ.get("SLURM_NODEID", 0))
    place = Place(rank=node_number, on_node=0, node_ranks=1, node_number=node_number, node=os.uname().nodename)
    processes.adopt_orphans()
    with node_dir.unpacked(variables, run, spec, place) as folder:
        project = paths.Paths(run, spec)
        line = project.in_text(settings["command"]).replace("{host}", host).replace("{port}", port)
        env = program_environment(variables, run, spec, spec.train, place, folder)
        for variable in _ONLY_FOR_RANKS:
            env.pop(variable, None)
        if "gpus" in settings:
            env["CUDA_VISIBLE_DEVICES"] = _chosen_gpus(env.get("CUDA_VISIBLE_DEVICES"), settings["gpus"])
        server = subprocess.Popen(
            ["bash", "-c", line],
            cwd=project.folder(settings["folder"]),
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,
            preexec_fn=_block_term,
        )
        while server.poll() is None:
            if _input_ends_within(0.2):
                break
        ended_by_itself = server.poll() is not None
        _end_server()
    if ended_by_itself:
        return 1
    return 0


def _chosen_gpus(visible: str | None, indices: list[int]) -> str:
    """CUDA_VISIBLE_DEVICES for the GPUs at these indices among the visible ones."""
    if visible is None:
        return ",".join(str(index) for index in indices)
    names = visible.split(",")
    return ",".join(names[index] for index in indices)


def _input_ends_within(timeout_s: float) -> bool:
    ready, _, _ = select.select([_STDIN], [], [], timeout_s)
    if not ready:
        return False
    return os.read(_STDIN, 4096) == b""


def _end_server() -> None:
    deadline = time.monotonic() + _GRACE_S
    processes.send_to_descendants(signal.SIGINT)
    while processes.any_alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    processes.send_to_descendants(signal.SIGKILL)


def _block_term() -> None:
    """Preemption's TERM would end the server, which the ranks need for the step that they save after."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
