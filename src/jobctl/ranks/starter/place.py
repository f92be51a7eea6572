"""A rank's place in the job."""

from __future__ import annotations

import os
from dataclasses import dataclass

from jobctl.core.store.spec import Shape


@dataclass(frozen=True)
class Place:
    rank: int
    on_node: int  # its number among this node's ranks
    node_ranks: int
    node_number: int
    node: str

    @classmethod
    def find(cls, shape: Shape, local_rank: int | None) -> Place:
        """`local_rank` is the supervisor's number for a rank that srun does not number."""
        if local_rank is not None:
            return cls(
                rank=local_rank, on_node=local_rank, node_ranks=shape.tasks, node_number=0, node=os.uname().nodename
            )
        return cls(
            rank=int(os.environ["SLURM_PROCID"]),
            on_node=int(os.environ["SLURM_LOCALID"]),
            node_ranks=shape.tasks_per_node,
            node_number=int(os.environ["SLURM_NODEID"]),
            node=os.environ["SLURMD_NODENAME"],
        )

    @property
    def device_index(self) -> int:
        if len(_visible_gpus()) == 1:  # some sites show each task only its own GPU
            return 0
        return self.on_node

    @property
    def gpu(self) -> str | None:
        visible = _visible_gpus()
        if self.device_index >= len(visible):
            return None
        return visible[self.device_index]


def _visible_gpus() -> list[str]:
    return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
