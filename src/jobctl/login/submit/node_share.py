"""A job's share of its nodes. SLURM's own default is one CPU and a few gigabytes a rank, which starves or kills it."""

from dataclasses import replace

from jobctl.core.backends import layout as layouts
from jobctl.core.backends import submitting
from jobctl.core.backends.backend import backend_of
from jobctl.core.backends.layout import Nodes, Partition
from jobctl.core.errors import SchedulerError
from jobctl.core.store.spec import JobSpec, Options, Shape
from jobctl.login.checks.cluster import Cluster
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.profile_schema import Profile
from jobctl.login.config.schema import Resources
from jobctl.login.jobspec.resources import option_name

_CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu", "mincpus")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_SHARES_OF_MEMORY = (1, 0.9)  # a site may hold some back for the system, which sinfo does not show


def fitted(spec: JobSpec, loaded: LoadedExperiment, cluster: Cluster) -> JobSpec:
    backend = backend_of(spec)
    if not (backend.uses_slurm and backend.is_own_job) or loaded.findings.problems:
        return spec
    try:
        cluster.layout()
    except SchedulerError:  # of which the checks make a note
        return spec
    experiment = loaded.experiment
    eval_shape = spec.eval and _fitted(spec.eval, experiment.evaluation.resources, loaded.profile, cluster)
    if spec.batch:  # whose request stays as it is written
        return replace(spec, eval=eval_shape)
    return replace(spec, train=_fitted(spec.train, experiment.resources, loaded.profile, cluster), eval=eval_shape)


def _fitted(shape: Shape, asked: Resources, profile: Profile, cluster: Cluster) -> Shape:
    partitions = _partitions_of(shape, cluster.layout().partitions)
    kinds: list[Nodes] = []
    for partition in partitions:
        kinds += [nodes for nodes in partition.nodes if _can_hold(nodes, shape)]
    if not kinds or not shape.gpus_per_node:
        return shape
    names_cpus = _names_cpus(asked)
    if not names_cpus:  # a launcher's count would be one for each rank
        shape = replace(shape, sbatch=_without_cpus(shape.sbatch), srun=_without_cpus(shape.srun))
    are_exclusive = all(partition.is_exclusive for partition in partitions)
    if profile.whole_nodes or "exclusive" in shape.sbatch or are_exclusive:
        return replace(shape, charged_gpus_per_node=max(map(_gpus_of, kinds)))
    cpus: Options = {}
    if not (names_cpus or any(partition.has_cpus_for_gpu for partition in partitions)):
        cpus = _share_of_cpus(shape, kinds)
    requests = [cpus]
    has_memory = shape.sbatch.keys() & _MEMORY_OPTIONS or any(partition.has_memory_for_gpu for partition in partitions)
    if profile.memory_request and not has_memory:
        requests = [*(cpus | memory for memory in _shares_of_memory(shape, kinds)), cpus]
    for request in requests:
        if request and _is_accepted(shape.sbatch | request, cluster):
            return replace(shape, sbatch=shape.sbatch | request)
    return shape


def _partitions_of(shape: Shape, partitions: list[Partition]) -> list[Partition]:
    named = shape.sbatch.get("partition") or layouts.partition_of_shell()
    if named:
        return [partition for partition in partitions if partition.name in str(named).split(",")]
    return [partition for partition in partitions if partition.is_default]


def _names_cpus(asked: Resources) -> bool:
    return bool(asked.cpus_per_gpu) or any(option_name(key) in _CPU_OPTIONS for key in [*asked.sbatch, *asked.srun])


def _share_of_cpus(shape: Shape, kinds: list[Nodes]) -> Options:
    per_gpu = min(nodes.cpus // _gpus_of(nodes) for nodes in kinds)
    return {"cpus-per-task": str(max(1, per_gpu * _held_gpus(shape) // shape.tasks_per_node))}


def _shares_of_memory(shape: Shape, kinds: list[Nodes]) -> list[Options]:
    memory_mb = min(nodes.memory_mb * _held_gpus(shape) // _gpus_of(nodes) for nodes in kinds)
    return [{"mem": f"{int(share * memory_mb)}M"} for share in _SHARES_OF_MEMORY]


def _held_gpus(shape: Shape) -> int:
    return shape.gpus_per_node + shape.service_gpus


def _can_hold(nodes: Nodes, shape: Shape) -> bool:
    gpus = nodes.gpus.get(shape.gpu_type or "", 0)
    takes_any_type = not shape.gpu_type or "" in nodes.gpus
    if not gpus and takes_any_type:
        gpus = _gpus_of(nodes)
    return gpus >= max(1, shape.gpus_per_node)


def _gpus_of(nodes: Nodes) -> int:
    return sum(nodes.gpus.values())


def _without_cpus(options: Options) -> Options:
    return {name: value for name, value in options.items() if name != "cpus-per-task"}


def _is_accepted(options: Options, cluster: Cluster) -> bool:
    """A refusal for a full queue says nothing against the request."""
    try:
        cluster.forecast(options)
    except SchedulerError as error:
        return submitting.Refused(str(error)).temporary
    return True
