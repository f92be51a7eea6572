"""Why a job's request does not fit a cluster. Pure, and only a suspicion: sites' plugins rewrite requests."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jobctl.core.backends.layout import Association, Layout, Nodes, Partition
from jobctl.core.errors import suggest
from jobctl.core.units import counted, parse_duration_s, short_duration, slurm_time
from jobctl.login.config.schema import Resources

_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}


class Misfit(NamedTuple):
    key: str  # under resources
    cause: str  # follows the key's name
    remedy: str
    pends: bool = False  # SLURM may take such a job, and never start it


class _Limit(NamedTuple):
    setter: str  # "partition gpu"
    most: float


def unknown_names(asked: Resources, layout: Layout) -> Iterator[Misfit]:
    partitions = [partition.name for partition in layout.partitions]
    for name in _partition_names(asked):
        if name not in partitions:
            yield Misfit("partition", f"names {name}, which this cluster does not have", suggest(name, partitions))
    accounts = {association.account for association in layout.associations}
    if not accounts:
        return
    if asked.account and asked.account.lower() not in accounts:
        yield Misfit("account", f"is {asked.account}, which is not one of yours", suggest(asked.account, accounts))
    elif asked.qos:
        allowed: set[str] = set()
        for association in _associations(asked, layout):
            allowed.update(association.qos)
        if asked.qos.lower() not in allowed:
            yield Misfit("qos", f"is {asked.qos}, which your account may not use", suggest(asked.qos, allowed))


def chosen(asked: Resources, layout: Layout) -> list[Partition]:
    """The partitions that the job names, or else the default."""
    if asked.partition:
        return [partition for partition in layout.partitions if partition.name in _partition_names(asked)]
    return [partition for partition in layout.partitions if partition.is_default]


def in_partition(asked: Resources, partition: Partition, layout: Layout, *, counts_gpus: bool) -> list[Misfit]:
    if not partition.takes_jobs:
        return [Misfit("partition", f"is {partition.name}, which takes no jobs now", "choose another; see `sinfo -s`")]
    account = asked.account or layout.default_account
    if account and partition.accounts and account not in partition.accounts:
        remedy = f"it is for: {', '.join(partition.accounts)}; or choose another partition"
        return [Misfit("account", f"is {account}, which may not use partition {partition.name}", remedy)]
    misfits = list(_Limits(asked, partition, layout).exceeded())
    too_few_nodes = _NodeSearch(asked, partition, layout).misfit(counts_gpus=counts_gpus)
    if too_few_nodes:
        misfits.append(too_few_nodes)
    return misfits


def megabytes(memory: str | None) -> float:
    amount = re.match(r"(\d+)([KMGT]?)", (memory or "0").upper())
    if amount is None:
        return 0
    return int(amount[1]) * _MEGABYTES[amount[2] or "M"]


def _partition_names(asked: Resources) -> list[str]:
    return asked.partition.split(",") if asked.partition else []


def _associations(asked: Resources, layout: Layout) -> list[Association]:
    account = (asked.account or layout.default_account or "").lower()
    return [association for association in layout.associations if account in ("", association.account)]


class _Limits:
    """What a partition, its QOS, the job's QOS and the account allow one job."""

    def __init__(self, asked: Resources, partition: Partition, layout: Layout) -> None:
        self._asked = asked
        self._partition = partition
        self._place = f"partition {partition.name}"
        associations = (each for each in _associations(asked, layout) if each.partition in ("", partition.name))
        self._association = next(associations, None)
        qos_name = asked.qos or (self._association and self._association.default_qos) or ""
        jobs_qos = layout.qos.get(qos_name)
        self._flags = jobs_qos.flags if jobs_qos else []
        self._ranked_qos = [(self._place, layout.qos.get(partition.qos or "")), (f"QOS {qos_name}", jobs_qos)]
        if "OverPartQOS" in self._flags:
            self._ranked_qos.reverse()

    def exceeded(self) -> Iterator[Misfit]:
        yield from self._of_time()
        nodes = self._asked.nodes or 1
        for setter, most in self._node_limits():
            if nodes > most:
                cause = f"is {nodes}, but {setter} allows a job {most}"
                yield Misfit("nodes", cause, f"set nodes: {most}", pends=True)
        gpus = nodes * (self._asked.gpus_per_node or 0)
        for setter, most in self._of_qos("max_gpus"):
            if gpus > most:
                cause = f"comes to {gpus} GPUs, but {setter} allows a job {most}"
                yield Misfit("gpus_per_node", cause, "ask for fewer, or choose another qos", pends=True)

    def _of_time(self) -> Iterator[Misfit]:
        key = "time_min" if self._asked.time_min else "time"
        shortest = getattr(self._asked, key)
        limits = self._time_limits()
        if not (shortest and limits):
            return
        setter, limit_s = min(limits, key=lambda limit: limit.most)
        shortest_s = parse_duration_s(shortest)
        if shortest_s > limit_s:
            cause = f"is {short_duration(shortest_s)}, but {setter} allows {short_duration(limit_s)}"
            remedy = f"set {key}: {slurm_time(limit_s)}; a run saves and continues in a new job at each limit"
            yield Misfit(key, cause, remedy, pends=True)

    def _of_qos(self, name: str) -> list[_Limit]:
        """The first QOS that sets a limit decides it."""
        for setter, qos in self._ranked_qos:
            if qos and getattr(qos, name):
                return [_Limit(setter, getattr(qos, name))]
        return []

    def _time_limits(self) -> list[_Limit]:
        limits = self._of_qos("max_time_s")
        if not limits and self._association and self._association.max_time_s:
            limits.append(_Limit(f"account {self._association.account}", self._association.max_time_s))
        if self._partition.max_time_s and "PartitionTimeLimit" not in self._flags:
            limits.append(_Limit(self._place, self._partition.max_time_s))
        return limits

    def _node_limits(self) -> list[_Limit]:
        limits = self._of_qos("max_nodes")
        if self._partition.max_nodes and "PartitionMaxNodes" not in self._flags:
            limits.append(_Limit(self._place, self._partition.max_nodes))
        return limits


class _NodeSearch:
    """Narrows the partition's nodes down by one wish at a time, and names the wish that leaves too few."""

    def __init__(self, asked: Resources, partition: Partition, layout: Layout) -> None:
        self._asked = asked
        self._partition = partition
        self._layout = layout
        self._place = f"partition {partition.name}"
        self._nodes = partition.nodes

    def misfit(self, *, counts_gpus: bool) -> Misfit | None:
        if not self._nodes:
            return None
        misfit = self._by_features()
        if counts_gpus:
            misfit = misfit or self._by_gpus()
        return misfit or self._by_cpus() or self._by_memory() or self._by_count()

    def _by_features(self) -> Misfit | None:
        constraint = self._asked.constraint
        if not (constraint and re.fullmatch(r"[\w.&,-]+", constraint)):  # any other is SLURM's to judge
            return None
        wanted = re.split("[&,]", constraint)
        offered: set[str] = set()
        for nodes in self._nodes:
            offered.update(nodes.features)
        self._nodes = [nodes for nodes in self._nodes if set(wanted) <= set(nodes.features)]
        if self._nodes:
            return None
        unknown = next((name for name in wanted if name not in offered), "")
        return Misfit("constraint", f"is {constraint}, which no node of {self._place} has", suggest(unknown, offered))

    def _gpus_of(self, nodes: Nodes) -> int:
        return sum(count for kind, count in nodes.gpus.items() if self._asked.gpu_type in (None, kind))

    def _by_gpus(self) -> Misfit | None:
        gpus = self._asked.gpus_per_node
        if not gpus:
            return None
        most = max(map(self._gpus_of, self._nodes))
        if most == 0:
            return self._lacking_gpus()
        self._nodes = [nodes for nodes in self._nodes if self._gpus_of(nodes) >= gpus]
        if self._nodes:
            return None
        node_count = math.ceil(gpus * (self._asked.nodes or 1) / most)
        remedy = f"set gpus_per_node: {most} and nodes: {node_count}"
        return Misfit("gpus_per_node", f"is {gpus}, but the nodes of {self._place} have {most}", remedy)

    def _lacking_gpus(self) -> Misfit:
        kinds: set[str] = set()
        for nodes in self._nodes:
            kinds.update(nodes.gpus)
        others = [other.name for other in self._layout.partitions if any(map(self._gpus_of, other.nodes))]
        if others:
            remedy = f"set partition to one of: {', '.join(others)}"
        elif not kinds:
            remedy = "if nodes come whole here, set gpu_request: none in the profile"
        elif all(kinds):
            remedy = suggest(self._asked.gpu_type or "", kinds)
        else:  # the site names no types
            remedy = "remove it"
        if not kinds:
            return Misfit("partition", f"is {self._partition.name}, which has no GPUs", remedy)
        return Misfit("gpu_type", f"is {self._asked.gpu_type}, which {self._place} does not have", remedy)

    def _by_cpus(self) -> Misfit | None:
        ranks = max(1, self._asked.gpus_per_node or 0)
        cpus = (self._asked.cpus_per_gpu or 1) * ranks
        most = max(nodes.cpus for nodes in self._nodes)
        self._nodes = [nodes for nodes in self._nodes if nodes.cpus >= cpus]
        if self._nodes:
            return None
        cause = f"comes to {cpus} CPUs a node, but those of {self._place} have {most}"
        return Misfit("cpus_per_gpu", cause, f"set cpus_per_gpu: {most // ranks}")

    def _by_memory(self) -> Misfit | None:
        most_gib = max(nodes.memory_mb for nodes in self._nodes) // 1024
        self._nodes = [nodes for nodes in self._nodes if nodes.memory_mb >= megabytes(self._asked.memory)]
        if self._nodes:
            return None
        cause = f"is {self._asked.memory}, but the nodes of {self._place} have {most_gib}G"
        return Misfit("memory", cause, f"set memory: {most_gib}G, or 0 for all of a node's")

    def _by_count(self) -> Misfit | None:
        count = sum(nodes.count for nodes in self._nodes)
        if count >= (self._asked.nodes or 1):
            return None
        cause = f"is {self._asked.nodes}, but {self._place} has {counted(count, 'such node')}"
        return Misfit("nodes", cause, f"set nodes: {count}, or choose another partition", pends=True)
