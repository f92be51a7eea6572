"""The environment variables that tell a rank about its run. The supervisor writes them, and the ranks read them."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# For code that sets or drops one variable alone.
RUN_DIR = "JOBCTL_RUN_DIR"
NODE_DIR = "JOBCTL_NODE_DIR"
LOCAL_RANK = "JOBCTL_LOCAL_RANK"

# torch's names for a rank's place. A process that is not itself a rank must not inherit them.
TORCH_PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")


@dataclass(frozen=True)
class RankVariables:
    """One field for each variable: `run_dir` is JOBCTL_RUN_DIR. None means that the variable is not set.

    Users' scripts read some of these, so a field's name is public.
    """

    # From the supervisor, for the whole job.
    run_dir: Path
    run_id: str
    launch: int
    job_id: str | None = None  # SLURM's
    local_dir: str | None = None  # the node's own disk, if the profile names it
    code_dir: str | None = None  # the job's copy of the project

    # From the supervisor, for one start of the ranks.
    start_id: str | None = None  # unique, and part of the name of `node_dir`
    log_dir: Path | None = None
    agreement_address: str | None = None  # HOST:PORT, where rank 0 collects the ranks' votes
    agreement_password: str | None = dataclasses.field(default=None, repr=False)
    local_rank: int | None = None  # for a rank starter that srun does not number

    # From the supervisor, in training.
    attempt: int | None = None
    resume_from: str | None = None  # the run's own checkpoint, or the one that it starts from
    resume_step: int | None = None
    micro_batch: int | None = None  # in place of per_device_train_batch_size, which ran out of memory
    recomputes: int | None = None  # 1 for gradient checkpointing, for the same reason
    time_between_faults_s: int | None = None  # that a job of this size can expect here

    # From the supervisor, in an evaluation.
    eval_step: int | None = None
    amendment: int | None = None

    # From the rank starter, for its program.
    node_dir: Path | None = None  # the snapshots and caches on this node
    rank_on_node: int | None = None  # not set under torchrun or accelerate, which number the ranks themselves
    checkpoint_dir: Path | None = None
    model_dir: Path | None = None
    data_train: str | None = None  # paths, joined by ":"
    data_eval: str | None = None
    deepspeed_config: Path | None = None
    code_root: str | None = None  # the project that `code_dir` is a copy of

    @classmethod
    def read(cls, env: Mapping[str, str] = os.environ) -> RankVariables:
        values: dict[str, Any] = {}
        for field in dataclasses.fields(cls):
            text = env.get(_variable_name(field.name))
            if text:
                values[field.name] = _parse(text, str(field.type))
        return cls(**values)

    def as_environment(self) -> dict[str, str]:
        return {_variable_name(name): str(value) for name, value in vars(self).items() if value is not None}

    @property
    def is_evaluation(self) -> bool:
        return self.eval_step is not None


def is_in_a_rank() -> bool:
    """Whether a rank starter has started this program."""
    return NODE_DIR in os.environ


def without_inherited(env: Mapping[str, str]) -> dict[str, str]:
    """`env` for new ranks. A run that a rank of another run submitted must inherit none of that rank's variables."""
    inherited = {_variable_name(field.name) for field in dataclasses.fields(RankVariables)}
    return {name: value for name, value in env.items() if name not in inherited}


def _variable_name(field: str) -> str:
    return f"JOBCTL_{field.upper()}"


def _parse(text: str, annotation: str) -> Any:
    """`annotation` is a text such as "int | None", which Python 3.9 cannot evaluate."""
    kind = annotation.partition(" | ")[0]
    return {"str": str, "int": int, "Path": Path}[kind](text)
