"""Running SLURM's commands, in an environment that cannot change what they do."""

import os
import shlex
import subprocess
from collections.abc import Iterable, Mapping
from contextvars import ContextVar

from jobctl.core.debug_log import LOG
from jobctl.core.errors import SchedulerError
from jobctl.core.store.spec import Options

PATIENCE_S = 30
target: ContextVar[str | None] = ContextVar("cluster", default=None)  # see clusters.py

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
    pass


class CommandFailed(SchedulerError):
    """The message is SLURM's own."""


def call(
    argv: list[str], *, env: Mapping[str, str] | None = None, timeout_s: float = PATIENCE_S, remarks: bool = False
) -> str:
    """Its output; with `remarks`, what it said on stderr instead."""
    if env is None:
        formats = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SCONTROL_")
        env = {name: value for name, value in os.environ.items() if not name.startswith(formats)}
        env |= {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}  # else a list of tasks is cut short
    env = {name: value for name, value in env.items() if name != "SLURM_CLUSTERS"}
    if cluster := target.get():
        argv = [argv[0], f"--clusters={cluster}", *argv[1:]] if argv[0] != "sacctmgr" else argv
    LOG.debug("calling %s", shlex.join(argv))
    try:
        done = subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=timeout_s
        )
    except FileNotFoundError:
        raise CommandMissing(f"{argv[0]} was not found on this machine") from None
    except subprocess.TimeoutExpired:
        LOG.debug("%s timed out", argv[0])
        raise CommandFailed(f"{argv[0]} timed out after {timeout_s:.0f} s") from None
    if done.returncode != 0:
        LOG.debug("%s exited with code %d: %s", argv[0], done.returncode, done.stderr.strip())
        raise CommandFailed(done.stderr.strip() or f"{argv[0]} exited with code {done.returncode}")
    return done.stderr if remarks else done.stdout


def flags(options: Options) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value]


def submission_environment(options: Iterable[str], secrets: Mapping[str, str]) -> dict[str, str]:
    """This process's environment, less what a new job must not inherit."""
    rivals = {"SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_ERROR", "SBATCH_CLUSTERS", *_RANK, *_DEVICES}
    for option in options:
        rivals.update(f"SBATCH_{name}" for name in _RIVALS.get(option, (option.upper().replace("-", "_"),)))
    if "SLURM_JOB_ID" in os.environ:
        rivals.add("TMPDIR")  # often made for one job, and removed with it
    inherited = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _CONNECTION or not (name in rivals or name.startswith(inherited))
    }
    return kept | dict(secrets)
