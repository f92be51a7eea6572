"""What a cluster offers this user: partitions, nodes, accounts and limits."""

import os
import re
from dataclasses import dataclass, field, replace

from jobctl.core.backends import commands
from jobctl.core.backends.commands import call
from jobctl.core.backends.queries import gpus_in
from jobctl.core.errors import SchedulerError
from jobctl.core.store import files
from jobctl.core.store.files import Json
from jobctl.core.store.spec import Options
from jobctl.core.units import parse_duration_s

_PATIENCE_S = 5


@dataclass(frozen=True)
class Nodes:
    """Those of a partition that are alike."""

    count: int
    cpus: int
    memory_mb: int
    gpus: dict[str, int]  # by type, which may be ""
    features: list[str]
    is_this_machine: bool


@dataclass(frozen=True)
class Partition:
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
    max_time_s: float | None
    max_gpus: int | None
    max_nodes: int | None
    flags: list[str]


@dataclass(frozen=True)
class Association:
    account: str
    partition: str
    qos: list[str]
    default_qos: str
    max_time_s: float | None


@dataclass(frozen=True)
class Layout:
    partitions: list[Partition]
    associations: list[Association] = field(default_factory=list)  # empty where sacctmgr tells nothing
    qos: dict[str, Qos] = field(default_factory=dict)
    default_account: str | None = None


def fetch(user: str) -> Layout:
    from concurrent.futures import ThreadPoolExecutor

    def table(*words: str) -> list[list[str]]:
        try:
            return [
                line.split("|")
                for line in call(["sacctmgr", "-nP", "show", *words], timeout_s=_PATIENCE_S).splitlines()
            ]
        except SchedulerError:
            return []

    config = call(["scontrol", "show", "config"], timeout_s=_PATIENCE_S)
    partitions = _partitions(config)
    with ThreadPoolExecutor() as pool:  # sacctmgr takes a third of a second each time
        own = pool.submit(table, "assoc", f"user={user}", "format=cluster,account,partition,qos,defaultqos,maxwall")
        kinds = pool.submit(table, "qos", "format=name,maxwall,maxtres,flags")
        defaults = pool.submit(table, "user", user, "format=defaultaccount")
        cluster = _setting(config, "ClusterName")
    associations = [
        Association(account, partition, qos.split(","), default, _limit_s(wall))
        for name, account, partition, qos, default, wall in (row for row in own.result() if len(row) == 6)
        if name == (cluster or name).lower()
    ]
    qos = {
        name: Qos(_limit_s(wall), gpus_in(tres) or None, _number(tres, r"\bnode=(\d+)"), flags.split(","))
        for name, wall, tres, flags in (row for row in kinds.result() if len(row) == 4)
    }
    return Layout(partitions, associations, qos, next((row[0] for row in defaults.result()), None) or None)


def from_data(data: Json) -> Layout:
    return Layout(
        [
            files.build(Partition, each | {"nodes": [files.build(Nodes, nodes) for nodes in each["nodes"]]})
            for each in data["partitions"]
        ],
        [files.build(Association, each) for each in data["associations"]],
        {name: files.build(Qos, each) for name, each in data["qos"].items()},
        data["default_account"],
    )


def partition_of_shell() -> str | None:
    return os.environ.get("SBATCH_PARTITION")


def setting(name: str) -> str | None:
    return _setting(call(["scontrol", "show", "config"], timeout_s=_PATIENCE_S), name)


def _setting(config: str, name: str) -> str | None:
    found = re.search(rf"^{name}\s*= *(\S+)", config, re.M)
    return found[1] if found else None


def forecast(options: Options) -> tuple[str | None, float | None]:
    """The partition and the start that SLURM foresees for such a job. Raises if it would refuse it."""
    env = commands.submission_environment(options, {}) | {"SLURM_TIME_FORMAT": "%s"}
    argv = ["sbatch", "--test-only", *commands.flags(options), "--wrap=true"]
    said = call(argv, env=env, timeout_s=2 * _PATIENCE_S, remarks=True)
    partition = re.search(r"in partition (\S+)", said)
    return partition[1] if partition else None, _number(said, r"to start at (\d+) ")


def _partitions(config: str) -> list[Partition]:
    described = call(["scontrol", "--all", "--oneliner", "show", "partition"], timeout_s=_PATIENCE_S)
    groups: dict[str, list[Nodes]] = {}
    listing = call(["sinfo", "--all", "--noheader", "--exact", "--format=%R|%D|%c|%m|%G|%f|%o"], timeout_s=_PATIENCE_S)
    for row in (line.split("|") for line in listing.splitlines() if line.count("|") == 6):
        count, cpus, memory = (_number(text, r"(\d+)") or 0 for text in row[1:4])
        gpus = {kind: int(n) for kind, n in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?=[,(]|$)", row[4])}
        features = [] if row[5] == "(null)" else row[5].split(",")
        own = row[6] in ("127.0.0.1", "localhost")
        groups.setdefault(row[0], []).append(Nodes(count, cpus, memory, gpus, features, own))
    rows = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in described.splitlines() if "PartitionName=" in line]
    return [
        Partition(
            name=row["PartitionName"],
            is_default=row.get("Default") == "YES",
            takes_jobs=row.get("State") in ("UP", "DOWN"),
            max_time_s=_limit_s(row.get("MaxTime", "")),
            max_nodes=_number(row.get("MaxNodes", ""), r"(\d+)"),
            qos=None if row.get("QoS", "N/A") == "N/A" else row["QoS"],
            preemptable=row.get("PreemptMode", "OFF") != "OFF",
            accounts=[] if row.get("AllowAccounts", "ALL") == "ALL" else row["AllowAccounts"].split(","),
            nodes=_merged(groups.get(row["PartitionName"], [])),
            is_exclusive=row.get("OverSubscribe") == "EXCLUSIVE" or _setting(config, "SelectType") == "select/linear",
            has_cpus_for_gpu="DefCpuPerGPU" in row.get("JobDefaults", "") + config,
            has_memory_for_gpu="DefMemPerGPU" in row.get("JobDefaults", "") + config,
        )
        for row in rows
    ]


def _merged(groups: list[Nodes]) -> list[Nodes]:
    """sinfo gives a line for each address."""
    alike: dict[str, list[Nodes]] = {}
    for group in groups:
        alike.setdefault(repr([group.cpus, group.memory_mb, group.gpus, group.features]), []).append(group)
    return [replace(same[0], count=sum(each.count for each in same)) for same in alike.values()]


def _limit_s(text: str) -> float | None:
    return parse_duration_s(text) if text[:1].isdecimal() else None


def _number(text: str, pattern: str) -> int | None:
    found = re.search(pattern, text)
    return int(found[1]) if found else None
