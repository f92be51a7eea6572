"""Running SLURM's commands, in an environment that cannot change what they do."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import IO

from jobctl.core.debug_log import LOG
from jobctl.core.errors import SchedulerError
from jobctl.core.store.spec import Options

PATIENCE_S = 30
target: ContextVar[str | None] = ContextVar("cluster", default=None)  # see clusters.py

_DEFAULTS_OF_QUERIES = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SCONTROL_")
_SET_BY_THIS_JOB = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
_GPU_VARIABLES = ("GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK")
_MEMORY_VARIABLES = ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU")
# The SBATCH_ variables that would beat, or clash with, an option. Others are named like the option.
_RIVALS = {
    "time": ("TIMELIMIT",),
    "requeue": ("REQUEUE", "NO_REQUEUE"),
    "no-requeue": ("REQUEUE", "NO_REQUEUE"),
    "cpus-per-task": ("CPUS_PER_GPU",),
    **dict.fromkeys(("gres", "gpus-per-node"), _GPU_VARIABLES),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), _MEMORY_VARIABLES),
}


class CommandMissing(SchedulerError):
    """SLURM's command is not installed here."""


class CommandFailed(SchedulerError):
    """The message is SLURM's own."""


def call(
    argv: list[str],
    *,
    env: Mapping[str, str] | None = None,
    timeout_s: float = PATIENCE_S,
    remarks: bool = False,
    into: IO[str] | None = None,
) -> str:
    """Runs one of SLURM's commands. Returns its stdout, or with `remarks` its stderr. A large stdout goes `into`."""
    if env is None:
        env = query_environment()
    env = {name: value for name, value in env.items() if name != "SLURM_CLUSTERS"}
    command = argv[0]
    cluster = target.get()
    if cluster and command != "sacctmgr":
        argv = [command, f"--clusters={cluster}", *argv[1:]]
    LOG.debug("calling %s", shlex.join(argv))
    try:
        process = subprocess.run(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=into or subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            timeout=timeout_s,
        )
    except FileNotFoundError:
        raise CommandMissing(f"{command} was not found on this machine") from None
    except subprocess.TimeoutExpired:
        LOG.debug("%s timed out", command)
        raise CommandFailed(f"{command} timed out after {timeout_s:.0f} s") from None
    if process.returncode != 0:
        LOG.debug("%s exited with code %d: %s", command, process.returncode, process.stderr.strip())
        raise CommandFailed(process.stderr.strip() or f"{command} exited with code {process.returncode}")
    if remarks:
        return process.stderr
    return process.stdout or ""


def query_environment() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_DEFAULTS_OF_QUERIES)}
    env["SLURM_TIME_FORMAT"] = "%s"
    env["SLURM_BITSTR_LEN"] = "0"  # else a list of tasks is cut short
    return env


def setting_in(config: str, name: str) -> str | None:
    """One value in the output of `scontrol show config`."""
    match = re.search(rf"^{name}\s*= *(\S+)", config, re.M)
    if match is None:
        return None
    return match[1]


def flags(options: Options) -> list[str]:
    words = []
    for name, value in options.items():
        if value is True:
            words.append(f"--{name}")
        elif value:
            words.append(f"--{name}={value}")
    return words


def submission_environment(options: Iterable[str], secrets: Mapping[str, str]) -> dict[str, str]:
    """This process's environment, less what a new job must not inherit."""
    dropped = {"SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_ERROR", "SBATCH_CLUSTERS", *_RANK, *_DEVICES}
    for option in options:
        dropped.update(_rival_variables(option))
    if "SLURM_JOB_ID" in os.environ:
        dropped.add("TMPDIR")  # often made for one job, and removed with it
    env = {}
    for name, value in os.environ.items():
        is_dropped = name in dropped or name.startswith(_SET_BY_THIS_JOB)
        if name in _CONNECTION or not is_dropped:
            env[name] = value
    env.update(secrets)
    return env


def _rival_variables(option: str) -> list[str]:
    like_the_option = option.upper().replace("-", "_")
    return [f"SBATCH_{name}" for name in _RIVALS.get(option, (like_the_option,))]
