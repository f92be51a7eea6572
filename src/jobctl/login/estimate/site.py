"""What the profile, and the runs before this one, tell about the machines that a run will get."""

import math
from pathlib import Path
from typing import NamedTuple

from jobctl.core.store.spec import JobSpec, Shape
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.estimate import gpus, history, speed
from jobctl.login.estimate.gpus import Gpu
from jobctl.login.estimate.history import Observation
from jobctl.login.jobspec.site import gpu_type_of

_STAND_IN = gpus.KNOWN["a100-80"]
_GIB_IN = {"K": 2**-20, "M": 2**-10, "G": 1, "T": 2**10}


class Site(NamedTuple):
    place: str  # what runs have in common that correct each other
    gpu: Gpu | None
    on_gpu: bool
    timed_as: Gpu  # never what was learnt from a run, so that all estimates of a place start from the same figures
    is_timed: bool  # whether that is the GPU itself, and not a stand-in which only a correction makes of use
    host_gib: float | None  # that the job asks for
    node_size: int | None
    whole_nodes: bool
    network_gbit: float
    seen: list[Observation]

    def charged_gpus(self, nodes: int, gpus_per_node: int) -> int:
        return nodes * max(gpus_per_node, (self.node_size or 0) * bool(self.whole_nodes and gpus_per_node))

    def charged_for(self, shape: Shape) -> int:
        return self.charged_gpus(shape.nodes, shape.gpus_per_node)


def of(loaded: LoadedExperiment, spec: JobSpec, home: Path) -> Site:
    profile, asked = loaded.profile, loaded.experiment.resources
    entry = gpu_type_of(profile, asked.gpu_type)
    gpu = gpus.described(asked.gpu_type, entry, asked.constraint, asked.partition) if spec.train.gpus else None
    where = "local" if spec.backend == "local" else asked.partition
    names = (Path(loaded.experiment.cluster or "").stem, spec.device, where, asked.constraint, asked.gpu_type)
    place = " ".join(filter(None, [*names, f"{gpu.tflops:g}" if gpu and gpu.tflops else None]))
    seen = history.observations(home, place)
    timed_as = gpu if gpu and gpu.tflops else _STAND_IN
    is_timed = timed_as is gpu
    # Where the name says too little, the GPUs that earlier runs got do. The smallest counts.
    met = min(((each.gpu_gib, each.gpu_name or "") for each in seen if each.gpu_gib), default=None)
    if met and spec.train.gpus and not (gpu and gpu.memory_gib and not gpu.or_memory_gib):
        gpu = (gpu or _STAND_IN)._replace(name=met[1], memory_gib=met[0], or_memory_gib=None)
    return Site(
        place=place,
        gpu=gpu,
        on_gpu=bool(gpu or (spec.train.gpus and spec.device != "cpu")),
        timed_as=timed_as,
        is_timed=is_timed,
        host_gib=_gib(asked.memory) if asked.memory else None,
        node_size=entry.resources.gpus_per_node or profile.resources.gpus_per_node,
        whole_nodes=profile.whole_nodes,
        network_gbit=profile.network_gbit or speed.NETWORK_GBIT,
        seen=seen,
    )


def _gib(text: str) -> float:
    """As SLURM reads --mem: MiB without a unit, and all that a node has for 0."""
    return float(text.rstrip("KMGT")) * _GIB_IN.get(text[-1], _GIB_IN["M"]) or math.inf
