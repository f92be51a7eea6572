"""What the profile, and the runs before this one, tell about the machines that a run will get."""

import math
from pathlib import Path
from typing import NamedTuple

from jobctl.core.backends.backend import backend_of
from jobctl.core.store.spec import JobSpec
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.estimate import gpus, history, speed
from jobctl.login.estimate.gpus import Gpu
from jobctl.login.estimate.history import Observation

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
    observations: list[Observation]

    def charged_gpus(self, nodes: int, gpus_per_node: int) -> int:
        if self.whole_nodes and self.node_size and gpus_per_node:
            return nodes * max(gpus_per_node, self.node_size)
        return nodes * gpus_per_node


def describe(loaded: LoadedExperiment, spec: JobSpec, home: Path) -> Site:
    profile = loaded.profile
    resources = loaded.experiment.resources
    entry = profile.gpu_type(resources.gpu_type)
    gpu = None
    if spec.train.gpus:
        gpu = gpus.described(resources.gpu_type, entry, resources.constraint, resources.partition)
    place = _place_name(loaded, spec, gpu)
    observations = history.observations(home, place)
    timed_as = _STAND_IN
    if gpu and gpu.tflops:
        timed_as = gpu
    is_timed = timed_as is gpu
    if spec.train.gpus:
        gpu = _with_observed_size(gpu, observations)
    return Site(
        place=place,
        gpu=gpu,
        on_gpu=bool(gpu or (spec.train.gpus and spec.device != "cpu")),
        timed_as=timed_as,
        is_timed=is_timed,
        host_gib=_host_gib(resources.memory),
        node_size=entry.resources.gpus_per_node or profile.resources.gpus_per_node,
        whole_nodes=profile.whole_nodes,
        network_gbit=profile.network_gbit or speed.NETWORK_GBIT,
        observations=observations,
    )


def _place_name(loaded: LoadedExperiment, spec: JobSpec, gpu: Gpu | None) -> str:
    resources = loaded.experiment.resources
    partition = resources.partition if backend_of(spec).uses_slurm else spec.backend
    profile_name = Path(loaded.experiment.cluster or "").stem
    words = [profile_name, spec.device, partition, resources.constraint, resources.gpu_type]
    if gpu and gpu.tflops:
        words.append(f"{gpu.tflops:g}")
    return " ".join(word for word in words if word)


def _with_observed_size(gpu: Gpu | None, observations: list[Observation]) -> Gpu | None:
    """The GPU with, where its name says too little, the memory of the smallest that earlier runs got."""
    if gpu and gpu.memory_gib and not gpu.or_memory_gib:
        return gpu
    observed = [(run.gpu_gib, run.gpu_name or "") for run in observations if run.gpu_gib]
    if not observed:
        return gpu
    memory_gib, name = min(observed)
    return (gpu or _STAND_IN)._replace(name=name, memory_gib=memory_gib, or_memory_gib=None)


def _host_gib(memory: str | None) -> float | None:
    """resources.memory as SLURM reads --mem: MiB without a unit, and all that a node has for 0."""
    if not memory:
        return None
    amount = float(memory.rstrip("KMGT"))
    if amount == 0:
        return math.inf
    return amount * _GIB_IN.get(memory[-1], _GIB_IN["M"])
