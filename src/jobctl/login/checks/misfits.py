"""Why a job's request does not fit a cluster. Pure, and only a suspicion: sites' plugins rewrite requests."""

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


def of_names(asked: Resources, layout: Layout) -> Iterator[Misfit]:
    known = [each.name for each in layout.partitions]
    for name in asked.partition.split(",") if asked.partition else []:
        if name not in known:
            yield Misfit("partition", f"names {name}, which this cluster does not have", suggest(name, known))
    accounts = {each.account for each in layout.associations}
    if accounts and asked.account and asked.account.lower() not in accounts:
        yield Misfit("account", f"is {asked.account}, which is not one of yours", suggest(asked.account, accounts))
    elif accounts and asked.qos:
        allowed = {name for each in _associations(asked, layout) for name in each.qos}
        if asked.qos.lower() not in allowed:
            yield Misfit("qos", f"is {asked.qos}, which your account may not use", suggest(asked.qos, allowed))


def chosen(asked: Resources, layout: Layout) -> list[Partition]:
    names = asked.partition.split(",") if asked.partition else None
    return [each for each in layout.partitions if (each.name in names if names else each.is_default)]


def in_partition(asked: Resources, partition: Partition, layout: Layout, *, counts_gpus: bool) -> list[Misfit]:
    if not partition.takes_jobs:
        return [Misfit("partition", f"is {partition.name}, which takes no jobs now", "choose another; see `sinfo -s`")]
    account = asked.account or layout.default_account
    if account and partition.accounts and account not in partition.accounts:
        remedy = f"it is for: {', '.join(partition.accounts)}; or choose another partition"
        return [Misfit("account", f"is {account}, which may not use partition {partition.name}", remedy)]
    limits = list(_of_limits(asked, partition, layout))
    return [*limits, *filter(None, [_of_nodes(asked, partition, layout, counts_gpus)])]


def _associations(asked: Resources, layout: Layout) -> list[Association]:
    account = (asked.account or layout.default_account or "").lower()
    return [each for each in layout.associations if each.account == (account or each.account)]


def _of_limits(asked: Resources, partition: Partition, layout: Layout) -> Iterator[Misfit]:
    own = next((each for each in _associations(asked, layout) if each.partition in ("", partition.name)), None)
    qos_name = asked.qos or (own.default_qos if own else None) or ""
    of_job, of_partition = layout.qos.get(qos_name), layout.qos.get(partition.qos or "")
    flags = of_job.flags if of_job else []
    # The first that sets a limit decides it.
    ranked = [(f"partition {partition.name}", of_partition), (f"QOS {qos_name}", of_job)]
    ranked = ranked[::-1] if "OverPartQOS" in flags else ranked
    times = [(name, qos.max_time_s) for name, qos in ranked if qos and qos.max_time_s]
    times = (times or ([(f"account {own.account}", own.max_time_s)] if own and own.max_time_s else []))[:1]
    if partition.max_time_s and "PartitionTimeLimit" not in flags:
        times.append((f"partition {partition.name}", partition.max_time_s))
    key, shortest = ("time_min", asked.time_min) if asked.time_min else ("time", asked.time)
    if times and shortest:
        setter, limit_s = min(times, key=lambda each: each[1])
        if parse_duration_s(shortest) > limit_s:
            cause = f"is {short_duration(parse_duration_s(shortest))}, but {setter} allows {short_duration(limit_s)}"
            remedy = f"set {key}: {slurm_time(limit_s)}; a run saves and continues in a new job at each limit"
            yield Misfit(key, cause, remedy, pends=True)
    nodes, gpus = asked.nodes or 1, (asked.nodes or 1) * (asked.gpus_per_node or 0)
    most_nodes = [(name, qos.max_nodes) for name, qos in ranked if qos and qos.max_nodes][:1]
    if partition.max_nodes and "PartitionMaxNodes" not in flags:
        most_nodes.append((f"partition {partition.name}", partition.max_nodes))
    for setter, most in most_nodes:
        if nodes > most:
            yield Misfit("nodes", f"is {nodes}, but {setter} allows a job {most}", f"set nodes: {most}", pends=True)
    for setter, most in [(name, qos.max_gpus) for name, qos in ranked if qos and qos.max_gpus][:1]:
        if gpus > most:
            cause = f"comes to {gpus} GPUs, but {setter} allows a job {most}"
            yield Misfit("gpus_per_node", cause, "ask for fewer, or choose another qos", pends=True)


def _of_nodes(asked: Resources, partition: Partition, layout: Layout, counts_gpus: bool) -> Misfit | None:
    """Narrows the partition's nodes down by one wish at a time, and names the wish that leaves too few."""
    nodes, place, gpus = partition.nodes, f"partition {partition.name}", asked.gpus_per_node or 0

    def gpus_of(group: Nodes) -> int:
        return sum(count for kind, count in group.gpus.items() if asked.gpu_type in (None, kind))

    if not nodes:
        return None
    if asked.constraint and re.fullmatch(r"[\w.&,-]+", asked.constraint):
        wanted, offered = re.split("[&,]", asked.constraint), {name for each in nodes for name in each.features}
        if not (nodes := [each for each in nodes if set(wanted) <= set(each.features)]):
            remedy = suggest(next((name for name in wanted if name not in offered), ""), offered)
            return Misfit("constraint", f"is {asked.constraint}, which no node of {place} has", remedy)
    if gpus and counts_gpus:
        most, kinds = max(map(gpus_of, nodes)), {kind for each in nodes for kind in each.gpus}
        if most == 0:
            others = [each.name for each in layout.partitions if any(map(gpus_of, each.nodes))]
            elsewhere = f"set partition to one of: {', '.join(others)}" if others else None
            if not kinds:
                remedy = elsewhere or "if nodes come whole here, set gpu_request: none in the profile"
                return Misfit("partition", f"is {partition.name}, which has no GPUs", remedy)
            remedy = elsewhere or (suggest(asked.gpu_type or "", kinds) if all(kinds) else "remove it")
            return Misfit("gpu_type", f"is {asked.gpu_type}, which {place} does not have", remedy)
        if not (nodes := [each for each in nodes if gpus_of(each) >= gpus]):
            remedy = f"set gpus_per_node: {most} and nodes: {-(-gpus * (asked.nodes or 1) // most)}"
            return Misfit("gpus_per_node", f"is {gpus}, but the nodes of {place} have {most}", remedy)
    most = max(each.cpus for each in nodes)
    if not (nodes := [each for each in nodes if each.cpus >= (asked.cpus_per_gpu or 1) * max(1, gpus)]):
        cause = f"comes to {(asked.cpus_per_gpu or 1) * max(1, gpus)} CPUs a node, but those of {place} have {most}"
        return Misfit("cpus_per_gpu", cause, f"set cpus_per_gpu: {most // max(1, gpus)}")
    most = max(each.memory_mb for each in nodes)
    if not (nodes := [each for each in nodes if each.memory_mb >= megabytes(asked.memory)]):
        cause = f"is {asked.memory}, but the nodes of {place} have {most // 1024}G"
        return Misfit("memory", cause, f"set memory: {most // 1024}G, or 0 for all of a node's")
    if (count := sum(each.count for each in nodes)) < (asked.nodes or 1):
        cause = f"is {asked.nodes}, but {place} has {counted(count, 'such node')}"
        return Misfit("nodes", cause, f"set nodes: {count}, or choose another partition", pends=True)
    return None


def megabytes(memory: str | None) -> float:
    found = re.match(r"(\d+)([KMGT]?)", (memory or "0").upper())
    return int(found[1]) * _MEGABYTES[found[2] or "M"] if found else 0
