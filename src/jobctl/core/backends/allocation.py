"""The SLURM allocation that this process runs in, from its environment."""

import os
import re
from dataclasses import dataclass

from jobctl.core.backends import control


@dataclass(frozen=True)
class Here:
    job_id: str
    restart: int
    nodes: list[str]
    cpus_per_node: int  # of the smallest node
    on_first_node: bool  # not so in salloc's shell on a login node
    cluster: str


def here() -> Here | None:
    env = os.environ
    if "SLURM_JOB_ID" not in env or "SLURM_JOB_NODELIST" not in env:
        return None
    # For the last task of an array, the bare id names every task.
    in_array = "SLURM_ARRAY_TASK_ID" in env
    nodes = control.host_names(env["SLURM_JOB_NODELIST"])
    cpus = re.findall(r"(\d+)(?:\(x\d+\))?", env.get("SLURM_JOB_CPUS_PER_NODE", "1"))
    return Here(
        job_id=f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if in_array else env["SLURM_JOB_ID"],
        restart=int(env.get("SLURM_RESTART_COUNT", 0)),
        nodes=nodes,
        cpus_per_node=min(map(int, cpus)),
        on_first_node=env.get("SLURMD_NODENAME") == nodes[0],
        cluster=env.get("SLURM_CLUSTER_NAME", ""),
    )
