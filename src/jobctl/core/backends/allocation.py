"""The SLURM allocation that this process runs in, from its environment."""

import os
import re
from dataclasses import dataclass

from jobctl.core.backends import control


@dataclass(frozen=True)
class CurrentAllocation:
    """The allocation that this process runs in."""

    job_id: str
    restart: int
    nodes: list[str]
    cpus_per_node: int  # of the smallest node
    on_first_node: bool  # not so in salloc's shell on a login node
    cluster: str


def current() -> CurrentAllocation | None:
    env = os.environ
    if "SLURM_JOB_ID" not in env or "SLURM_JOB_NODELIST" not in env:
        return None
    nodes = control.host_names(env["SLURM_JOB_NODELIST"])
    cpu_counts = re.findall(r"(\d+)(?:\(x\d+\))?", env.get("SLURM_JOB_CPUS_PER_NODE", "1"))  # as 64(x2),32
    return CurrentAllocation(
        job_id=_job_id(),
        restart=int(env.get("SLURM_RESTART_COUNT", 0)),
        nodes=nodes,
        cpus_per_node=min(int(count) for count in cpu_counts),
        on_first_node=env.get("SLURMD_NODENAME") == nodes[0],
        cluster=env.get("SLURM_CLUSTER_NAME", ""),
    )


def _job_id() -> str:
    env = os.environ
    if "SLURM_ARRAY_TASK_ID" in env:  # for the last task of an array, the bare id names every task
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]
