"""A job's share of its nodes. SLURM's own default is one CPU and a few gigabytes a rank, which starves or kills it."""

from dataclasses import replace

from jobctl.core.backends import layout as layouts
from jobctl.core.backends import submitting
from jobctl.core.backends.layout import Nodes, Partition
from jobctl.core.errors import SchedulerError
from jobctl.core.store.spec import JobSpec, Options, Shape
from jobctl.login.checks.cluster import Cluster
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.schema import Resources

_CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu", "mincpus")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_SHARES_OF_MEMORY = (1, 0.9, 0)  # a site may hold some back for the system, which sinfo does not show


def fitted(spec: JobSpec, loaded: LoadedExperiment, cluster: Cluster) -> JobSpec:
    if spec.backend in ("local", "allocation") or loaded.findings.problems:
        return spec
    try:
        partitions = cluster.layout().partitions
    except SchedulerError:  # of which the checks make a note
        return spec

    def fit(shape: Shape, asked: Resources) -> Shape:
        return _fitted(shape, asked, partitions, loaded, cluster)

    experiment = loaded.experiment
    evaluation = spec.eval and fit(spec.eval, experiment.evaluation.resources)
    return replace(spec, train=fit(spec.train, experiment.resources), eval=evaluation)


def _fitted(
    shape: Shape, asked: Resources, partitions: list[Partition], loaded: LoadedExperiment, cluster: Cluster
) -> Shape:
    named = str(shape.sbatch.get("partition") or layouts.partition_of_shell() or "").split(",")
    chosen = [each for each in partitions if each.name in named or (each.is_default and named == [""])]
    kinds = [nodes for partition in chosen for nodes in partition.nodes if _can_hold(nodes, shape)]
    if not kinds or not shape.gpus_per_node:
        return shape
    is_whole = loaded.profile.whole_nodes or "exclusive" in shape.sbatch or all(each.is_exclusive for each in chosen)
    has_own_cpus = bool(asked.cpus_per_gpu) or any(_names(asked, option) for option in _CPU_OPTIONS)
    if not has_own_cpus:  # a launcher's count would be one for each rank
        shape = replace(
            shape, sbatch=_without(shape.sbatch, "cpus-per-task"), srun=_without(shape.srun, "cpus-per-task")
        )
    if is_whole:
        return replace(shape, charged_gpus_per_node=max(_gpus_of(nodes) for nodes in kinds))
    held = shape.gpus_per_node + shape.service_gpus
    cpus: Options = {}
    if not (has_own_cpus or any(each.has_cpus_for_gpu for each in chosen)):
        per_gpu = min(nodes.cpus // _gpus_of(nodes) for nodes in kinds)
        cpus = {"cpus-per-task": str(max(1, per_gpu * held // shape.tasks_per_node))}
    has_memory = shape.sbatch.keys() & _MEMORY_OPTIONS or any(each.has_memory_for_gpu for each in chosen)
    memory_mb = min(nodes.memory_mb * held // _gpus_of(nodes) for nodes in kinds)
    shares = _SHARES_OF_MEMORY if loaded.profile.memory_request and not has_memory else (0,)
    for share in shares:
        more = cpus | ({"mem": f"{int(share * memory_mb)}M"} if share else {})
        if not more or _is_accepted(shape.sbatch | more, cluster):
            return replace(shape, sbatch=shape.sbatch | more)
    return shape


def _names(asked: Resources, option: str) -> bool:
    return any(name.lstrip("-").replace("_", "-") == option for name in [*asked.sbatch, *asked.srun])


def _can_hold(nodes: Nodes, shape: Shape) -> bool:
    of_type = nodes.gpus.get(shape.gpu_type or "", 0) or _gpus_of(nodes) * (not shape.gpu_type or "" in nodes.gpus)
    return of_type >= max(1, shape.gpus_per_node)


def _gpus_of(nodes: Nodes) -> int:
    return sum(nodes.gpus.values())


def _without(options: Options, name: str) -> Options:
    return {key: value for key, value in options.items() if key != name}


def _is_accepted(options: Options, cluster: Cluster) -> bool:
    """A refusal for a full queue says nothing against the request."""
    try:
        cluster.forecast(options)
    except SchedulerError as error:
        return submitting.Refused(str(error)).temporary
    return True
