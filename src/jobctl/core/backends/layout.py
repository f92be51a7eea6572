"""What a cluster offers this user: partitions, nodes, accounts and limits."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jobctl.core.backends import commands
from jobctl.core.backends.commands import call
from jobctl.core.backends.queries import gpus_in
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError
from jobctl.core.store import files
from jobctl.core.store.files import Json
from jobctl.core.store.spec import Options
from jobctl.core.units import parse_duration_s

_PATIENCE_S = 5


@dataclass(frozen=True)
class Nodes:
    """A partition's nodes of one kind."""

    count: int
    cpus: int
    memory_mb: int
    gpus: dict[str, int]  # by type, which may be ""
    features: list[str]
    is_this_machine: bool


@dataclass(frozen=True)
class Partition:
    """One of SLURM's partitions, with its limits and defaults."""

    name: str
    is_default: bool
    takes_jobs: bool
    max_time_s: float | None
    max_nodes: int | None
    qos: str | None
    preemptable: bool
    accounts: list[str]  # empty if all may use it
    nodes: list[Nodes]
    is_exclusive: bool = False  # a job gets whole nodes
    has_cpus_for_gpu: bool = False  # a default of the site's own
    has_memory_for_gpu: bool = False


@dataclass(frozen=True)
class Qos:
    """The limits of one quality of service."""

    max_time_s: float | None
    max_gpus: int | None
    max_nodes: int | None
    flags: list[str]


@dataclass(frozen=True)
class Association:
    """An account that the user may charge, with its limits."""

    account: str
    partition: str
    qos: list[str]
    default_qos: str
    max_time_s: float | None


@dataclass(frozen=True)
class Layout:
    """All that a cluster offers this user."""

    partitions: list[Partition]
    associations: list[Association] = field(default_factory=list)  # empty where sacctmgr tells nothing
    qos: dict[str, Qos] = field(default_factory=dict)
    default_account: str | None = None


def fetch(user: str) -> Layout:
    from concurrent.futures import ThreadPoolExecutor  # slow to load, and the layout is usually cached

    config = _config()
    partitions = _partitions(config)
    with ThreadPoolExecutor() as pool:  # sacctmgr takes a third of a second each time
        associations = pool.submit(_associations, user, commands.setting_in(config, "ClusterName"))
        qos = pool.submit(_qos_by_name)
        default_account = pool.submit(_default_account, user)
    return Layout(partitions, associations.result(), qos.result(), default_account.result())


def _sacctmgr_rows(selection: list[str], columns: list[str]) -> list[list[str]]:
    """Empty where sacctmgr tells nothing."""
    with passing_over(SchedulerError):
        output = call(["sacctmgr", "-nP", "show", *selection, f"format={','.join(columns)}"], timeout_s=_PATIENCE_S)
        return [line.split("|") for line in output.splitlines()]
    return []


def _associations(user: str, cluster: str | None) -> list[Association]:
    columns = ["cluster", "account", "partition", "qos", "defaultqos", "maxwall"]
    associations = []
    for row in _sacctmgr_rows(["assoc", f"user={user}"], columns):
        if len(row) != len(columns):
            continue
        its_cluster, account, partition, qos, default_qos, max_wall = row
        if its_cluster == (cluster or its_cluster).lower():
            associations.append(Association(account, partition, qos.split(","), default_qos, _limit_s(max_wall)))
    return associations


def _qos_by_name() -> dict[str, Qos]:
    columns = ["name", "maxwall", "maxtres", "flags"]
    by_name = {}
    for row in _sacctmgr_rows(["qos"], columns):
        if len(row) != len(columns):
            continue
        name, max_wall, max_tres, flags = row
        by_name[name] = Qos(
            max_time_s=_limit_s(max_wall),
            max_gpus=gpus_in(max_tres) or None,
            max_nodes=_number(max_tres, r"\bnode=(\d+)"),
            flags=flags.split(","),
        )
    return by_name


def _default_account(user: str) -> str | None:
    rows = _sacctmgr_rows(["user", user], ["defaultaccount"])
    if not rows:
        return None
    return rows[0][0] or None


def from_data(data: Json) -> Layout:
    partitions = []
    for stored in data["partitions"]:
        nodes = [files.build(Nodes, kind) for kind in stored["nodes"]]
        partitions.append(files.build(Partition, stored | {"nodes": nodes}))
    associations = [files.build(Association, stored) for stored in data["associations"]]
    qos = {name: files.build(Qos, stored) for name, stored in data["qos"].items()}
    return Layout(partitions, associations, qos, data["default_account"])


def partition_of_shell() -> str | None:
    return os.environ.get("SBATCH_PARTITION")


def setting(name: str) -> str | None:
    return commands.setting_in(_config(), name)


def _config() -> str:
    return call(["scontrol", "show", "config"], timeout_s=_PATIENCE_S)


class Forecast(NamedTuple):
    partition: str | None
    starts_at: float | None


def forecast(options: Options) -> Forecast:
    """The partition and the start that SLURM foresees for such a job. Raises if it would refuse it."""
    env = commands.submission_environment(options, {}) | {"SLURM_TIME_FORMAT": "%s"}
    argv = ["sbatch", "--test-only", *commands.flags(options), "--wrap=true"]
    answer = call(argv, env=env, timeout_s=2 * _PATIENCE_S, remarks=True)
    starts_at = _number(answer, r"to start at (\d+) ")
    partition = re.search(r"in partition (\S+)", answer)
    if partition is None:
        return Forecast(None, starts_at)
    return Forecast(partition[1], starts_at)


def _partitions(config: str) -> list[Partition]:
    listing = call(["scontrol", "--all", "--oneliner", "show", "partition"], timeout_s=_PATIENCE_S)
    nodes_by_partition = _nodes_by_partition()
    partitions = []
    for line in listing.splitlines():
        if "PartitionName=" in line:
            row = dict(re.findall(r"(\w+)=(\S*)", line))
            nodes = _merged(nodes_by_partition.get(row["PartitionName"], []))
            partitions.append(_partition(row, nodes, config))
    return partitions


def _partition(row: dict[str, str], nodes: list[Nodes], config: str) -> Partition:
    qos = row.get("QoS")
    if qos == "N/A":
        qos = None
    accounts = []
    if row.get("AllowAccounts", "ALL") != "ALL":
        accounts = row["AllowAccounts"].split(",")
    selects_whole_nodes = commands.setting_in(config, "SelectType") == "select/linear"
    defaults = row.get("JobDefaults", "") + config
    return Partition(
        name=row["PartitionName"],
        is_default=row.get("Default") == "YES",
        takes_jobs=row.get("State") in ("UP", "DOWN"),
        max_time_s=_limit_s(row.get("MaxTime", "")),
        max_nodes=_number(row.get("MaxNodes", ""), r"(\d+)"),
        qos=qos,
        preemptable=row.get("PreemptMode", "OFF") != "OFF",
        accounts=accounts,
        nodes=nodes,
        is_exclusive=row.get("OverSubscribe") == "EXCLUSIVE" or selects_whole_nodes,
        has_cpus_for_gpu="DefCpuPerGPU" in defaults,
        has_memory_for_gpu="DefMemPerGPU" in defaults,
    )


def _nodes_by_partition() -> dict[str, list[Nodes]]:
    listing = call(["sinfo", "--all", "--noheader", "--exact", "--format=%R|%D|%c|%m|%G|%f|%o"], timeout_s=_PATIENCE_S)
    by_partition: dict[str, list[Nodes]] = {}
    for line in listing.splitlines():
        if line.count("|") != 6:
            continue
        partition, count, cpus, memory_mb, gres, features, address = line.split("|")
        gpus = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?=[,(]|$)", gres)
        nodes = Nodes(
            count=_number(count, r"(\d+)") or 0,
            cpus=_number(cpus, r"(\d+)") or 0,
            memory_mb=_number(memory_mb, r"(\d+)") or 0,
            gpus={gpu_type: int(gpu_count) for gpu_type, gpu_count in gpus},
            features=[] if features == "(null)" else features.split(","),
            is_this_machine=address in ("127.0.0.1", "localhost"),
        )
        by_partition.setdefault(partition, []).append(nodes)
    return by_partition


def _merged(groups: list[Nodes]) -> list[Nodes]:
    """sinfo gives a line for each address."""
    alike: dict[str, list[Nodes]] = {}
    for group in groups:
        alike.setdefault(repr([group.cpus, group.memory_mb, group.gpus, group.features]), []).append(group)
    merged = []
    for same_kind in alike.values():
        count = sum(group.count for group in same_kind)
        merged.append(replace(same_kind[0], count=count))
    return merged


def _limit_s(text: str) -> float | None:
    if not text[:1].isdecimal():  # UNLIMITED, or empty
        return None
    return parse_duration_s(text)


def _number(text: str, pattern: str) -> int | None:
    match = re.search(pattern, text)
    if match is None:
        return None
    return int(match[1])
