"""Starting the ranks: as one srun step, or as local processes."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any

from jobctl.core.backends.commands import call, flags
from jobctl.core.debug_log import LOG
from jobctl.core.store import rank_variables
from jobctl.core.store.spec import Shape

# srun reads these, and an allocation or an enclosing step may have set them for another layout.
_LAYOUT = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE", "SLURM_CPU_BIND", "SLURM_DISTRIBUTION")
_REQUEST = ("SLURM_GPUS", "SLURM_CPUS_PER", "SLURM_TRES_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_LABELIO")
# After --gpus-per-task, these would show each rank one GPU. --gpu-bind=none is no cure: 22.05 then names no GPUs.
_BINDING = ("SLURM_TRES_BIND", "SLURM_GPU_BIND")


def srun_command(shape: Shape) -> list[str]:
    layout = [f"--nodes={shape.nodes}", f"--ntasks={shape.tasks}", f"--ntasks-per-node={shape.tasks_per_node}"]
    # Without --kill-on-bad-exit, a rank that dies unheard leaves the others waiting.
    # Without --wait=0, a site's WaitTime would kill the others once a spare rank has left.
    return ["srun", *layout, "--kill-on-bad-exit=1", "--wait=0", "--export=ALL", *flags(shape.srun)]


def with_all_cpus(shape: Shape, cpus_per_node: int) -> Shape:
    """The shape with the node's CPUs shared among its tasks. A step that names no count gets one CPU a task."""
    names_a_count = shape.srun.keys() & {"cpus-per-task", "cpus-per-gpu", "overcommit"}
    if names_a_count or cpus_per_node < shape.tasks_per_node:
        return shape
    cpus_per_task = cpus_per_node // shape.tasks_per_node
    return replace(shape, srun=shape.srun | {"cpus-per-task": str(cpus_per_task)})


def start_step(
    shape: Shape, name: str, nodes: list[str] | None, command: list[str], env: Mapping[str, str], errors: IO[Any]
) -> list[subprocess.Popen[bytes]]:
    """`command` may begin with more of srun's options."""
    options = [f"--job-name={name}"]
    if nodes:
        options.append(f"--nodelist={','.join(nodes)}")
    return [_start([*srun_command(shape), *options, *command], step_environment(env), errors)]


def start_service(
    shape: Shape, nodes: list[str], command: list[str], env: Mapping[str, str], errors: IO[Any]
) -> subprocess.Popen[bytes]:
    """One task on each of its nodes, with all that the ranks of such a node would share."""
    options = dict(shape.srun)
    cpus_per_rank = str(options.get("cpus-per-task", ""))
    if cpus_per_rank.isdecimal():
        options["cpus-per-task"] = str(int(cpus_per_rank) * shape.tasks_per_node)
    service_shape = replace(shape, nodes=len(nodes), launchers=len(nodes), srun=options)
    return start_step(service_shape, "jobctl-service", nodes, command, env, errors)[0]


def start_sharing(shape: Shape, command: list[str], env: Mapping[str, str], errors: IO[Any]) -> subprocess.Popen[bytes]:
    """A service on the ranks' node, which sees all of its GPUs."""
    service_shape = replace(shape, launchers=1, srun=shape.srun | {"overlap": True})
    return start_step(service_shape, "jobctl-service", None, command, env, errors)[0]


def make_folder(nodes: list[str], folder: str) -> None:
    """Makes the folder on each node, since a container cannot mount one that is missing."""
    layout = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--ntasks-per-node=1"]
    argv = ["srun", "--overlap", *layout, "--gres=none", "--job-name=jobctl-aside", "mkdir", "-p", folder]
    call(argv, env=step_environment(os.environ))


def start_local(
    shape: Shape, command: list[str], env: Mapping[str, str], errors: IO[Any], tasks: int | None = None
) -> list[subprocess.Popen[bytes]]:
    processes = []
    for rank in range(tasks or shape.tasks):
        rank_env = {**env, rank_variables.LOCAL_RANK: str(rank)}
        processes.append(_start(command, rank_env, errors))
    return processes


def start_beside(
    node: str, command: list[str], env: Mapping[str, str] = os.environ, errors: IO[Any] | None = None
) -> subprocess.Popen[bytes]:
    """One small task on a node of this allocation, next to whatever runs there."""
    options = ["--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={node}", "--gres=none", "--export=ALL"]
    return _start(["srun", *options, "--job-name=jobctl-aside", *command], step_environment(env), errors)


def step_environment(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(_LAYOUT + _REQUEST + _BINDING)}


def _start(argv: list[str], env: Mapping[str, str], errors: IO[Any] | None) -> subprocess.Popen[bytes]:
    # A session of its own, so that Ctrl-C under `jobctl run` reaches only the supervisor.
    pipe = subprocess.PIPE
    LOG.debug("starting %s", shlex.join(argv))
    return subprocess.Popen(argv, env=env, stdin=pipe, stdout=pipe, stderr=errors, bufsize=0, start_new_session=True)
