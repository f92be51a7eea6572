"""What the jobs ask of SLURM: the experiment's resources over the profile's, as sbatch and srun options."""

import re
from dataclasses import dataclass, replace
from typing import Any

from jobctl.core import units
from jobctl.core.store.spec import Options, Shape
from jobctl.login.config.document import KeyPath
from jobctl.login.config.findings import Findings, dotted
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.schema import Resources
from jobctl.login.jobspec import site
from jobctl.login.jobspec.site import gpu_type_of

_INHERITED_BY_EVALUATION = {"account", "partition", "qos", "gpu_type"}
_EVALUATION_TIME_S, _SHORTEST_EVALUATION_S, _EVALUATIONS_SHARE = 3600, 300, 0.1
_NAMED = {
    "partition": "partition",
    "account": "account",
    "qos": "qos",
    "constraint": "constraint",
    "exclude": "exclude",
    "time": "time",
    "time_min": "time-min",
    "memory": "mem",
}
_OURS = {
    "job-name": "set name",
    **dict.fromkeys(
        ("output", "error", "input", "open-mode", "label", "multi-prog", "pty"), "read the output with `jobctl logs`"
    ),
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu"), "set resources.nodes and gpus_per_node"),
    **dict.fromkeys(("gpus", "gpus-per-task"), "set resources.gpus or gpus_per_node"),
    **dict.fromkeys(("export", "export-file"), "set variables under env"),
    **dict.fromkeys(("array", "wait", "wrap", "chdir", "test-only", "kill-on-bad-exit"), "remove it"),
    "clusters": "set clusters in the profile",
    "signal": "set recovery.save_before_limit",
}


@dataclass(frozen=True)
class Room:
    """The user's own allocation, under `jobctl run`."""

    nodes: int
    gpus_per_node: int
    cpus_per_node: int
    account: str | None
    partition: str | None
    qos: str | None


def settle_training(loaded: LoadedExperiment, room: Room | None) -> Resources:
    profile, own = loaded.profile, loaded.experiment.resources
    gpu_type = own.gpu_type or profile.resources.gpu_type
    defaults = _layered(profile.resources, gpu_type_of(profile, gpu_type).resources)
    if room:
        held = Resources(room.nodes, room.gpus_per_node, partition=room.partition, account=room.account, qos=room.qos)
        defaults = _layered(defaults, held)
    settled = _as_the_site_wants(_sized(own, defaults, ("resources",), loaded.findings), ("resources",), loaded)
    if room and ((settled.nodes or 0) > room.nodes or (settled.gpus_per_node or 0) > room.gpus_per_node):
        asked, has = (f"{each.nodes} × {each.gpus_per_node}" for each in (settled, room))
        cause = f"resources asks for {asked} GPUs, but this allocation has {has}"
        loaded.findings.add(
            ("resources",), cause, "ask SLURM for more, or leave the size out to use the whole allocation"
        )
    return settled


def settle_evaluation(loaded: LoadedExperiment, training: Resources) -> Resources:
    profile, own = loaded.profile, loaded.experiment.evaluation.resources
    inherited = Resources(**{key: getattr(training, key) for key in _INHERITED_BY_EVALUATION})
    of_type = gpu_type_of(profile, own.gpu_type or training.gpu_type).resources
    # With another GPU type, that type's account and partition beat those that training uses.
    layers = (inherited, of_type) if own.gpu_type not in (None, training.gpu_type) else (of_type, inherited)
    defaults = _layered(profile.resources, *layers)
    limit_s = min(_EVALUATION_TIME_S, units.parse_duration_s(training.time) if training.time else _EVALUATION_TIME_S)
    if budget := loaded.experiment.budget.gpu_hours:  # of which each waiting evaluation holds its whole limit
        limit_s = min(limit_s, max(_SHORTEST_EVALUATION_S, 60 * int(60 * budget * _EVALUATIONS_SHARE)))
    node_size = defaults.gpus_per_node if own.gpus else 1
    small = replace(defaults, nodes=1, gpus=None, gpus_per_node=node_size, time=units.slurm_time(limit_s))
    path = ("evaluation", "resources")
    if own.time_min:
        loaded.findings.add((*path, "time_min"), "an evaluation cannot save and continue", "remove time_min")
    settled = _sized(own, _layered(small, profile.evaluation_resources), path, loaded.findings)
    return _as_the_site_wants(replace(settled, time_min=None), path, loaded)


def _as_the_site_wants(resources: Resources, path: KeyPath, loaded: LoadedExperiment) -> Resources:
    profile, seconds = loaded.profile, units.parse_duration_s
    if resources.memory and not profile.memory_request:
        loaded.findings.notes.append(f"{dotted(path)}.memory is left out, since this site takes no --mem")
        resources = replace(resources, memory=None)
    if resources.time and resources.time_min and seconds(resources.time_min) > seconds(resources.time):
        if loaded.findings.root.find(*path, "time_min"):
            cause = f"{dotted(path)}.time_min is {resources.time_min}, which is longer than time, {resources.time}"
            loaded.findings.add((*path, "time_min"), cause, "give the shortest stay that is worth a start")
        resources = replace(resources, time_min=None)
    for key in ("time", "time_min"):
        if (
            (asked := getattr(resources, key))
            and profile.shortest_job
            and seconds(asked) < seconds(profile.shortest_job)
        ):
            resources = replace(resources, **{key: profile.shortest_job})  # type: ignore[arg-type]
    return resources


def shape_of(resources: Resources, loaded: LoadedExperiment, path: KeyPath, room: Room | None = None) -> Shape:
    profile = loaded.profile
    nodes, gpus = resources.nodes or 1, resources.gpus_per_node or 0
    sbatch: Options = {"nodes": str(nodes), "ntasks-per-node": str(max(1, gpus))}
    srun: Options = {}
    if gpus and profile.gpu_request != "none":
        count = f"{resources.gpu_type}:{gpus}" if resources.gpu_type and profile.gpu_type_in_request else str(gpus)
        sbatch[profile.gpu_request] = f"gpu:{count}" if profile.gpu_request == "gres" else count
        srun[profile.gpu_request] = f"gpu:{gpus}" if profile.gpu_request == "gres" else str(gpus)
    if resources.cpus_per_gpu:
        sbatch["cpus-per-task"] = str(resources.cpus_per_gpu)
    sbatch |= {option: value for key, option in _NAMED.items() if (value := getattr(resources, key))}
    own = _own_options(resources.sbatch, (*path, "sbatch"), loaded, taken=sbatch)
    if "gres" in own and "gres" in sbatch:  # a second one, such as nvme:100
        srun["gres"] = f"{srun['gres']},{own['gres']}"
        own["gres"] = f"{sbatch['gres']},{own['gres']}"
    requeue = profile.requeue and not own.pop("no-requeue", False) and own.pop("requeue", True)
    sbatch |= {"requeue" if requeue else "no-requeue": True, "open-mode": "append", "export": "ALL", **own}
    if cpus := sbatch.get("cpus-per-task"):
        srun["cpus-per-task"] = cpus  # srun does not inherit it
    if room:
        srun |= _share_of(room, gpus, resources.cpus_per_gpu)
    srun |= _own_options(resources.srun, (*path, "srun"), loaded, taken={})
    env = site.variables(loaded, resources.gpu_type)
    given: list[Options] = [
        {name: value for name, value in options.items() if value is not False} for options in (sbatch, srun)
    ]
    price = gpu_type_of(profile, resources.gpu_type).price or profile.price
    return Shape(nodes, gpus, resources.gpu_type, given[0], given[1], env, price=vars(price) if price else None)


def under_launcher(shape: Shape, *, local: bool) -> Shape:
    """One task a node, with the CPUs of all its ranks."""

    def widened(options: Options) -> Options:
        cpus = str(options.get("cpus-per-task", 1))
        return options | {"cpus-per-task": str(int(cpus) * shape.ranks_per_node) if cpus.isdecimal() else cpus}

    srun = shape.srun if shape.srun.get("overcommit") else widened(shape.srun)
    sbatch = widened(shape.sbatch) | {"ntasks-per-node": "1"}
    return replace(shape, sbatch=sbatch, srun=srun, launchers=1 if local else shape.nodes)


def _share_of(room: Room, gpus: int, cpus_per_gpu: int | None) -> Options:
    """The user's script may have asked for one task, or one CPU, a node."""
    cpus = min(cpus_per_gpu or room.cpus_per_node, room.cpus_per_node // max(1, room.gpus_per_node if gpus else 1))
    share: Options = {"cpus-per-task": str(cpus)} if cpus else {"cpus-per-task": False, "overcommit": True}
    return share if gpus else share | {"gres": "none"}


def _layered(*layers: Resources) -> Resources:
    merged: dict[str, Any] = {"sbatch": {}, "srun": {}}
    for layer in layers:
        given = {key: value for key, value in vars(layer).items() if value is not None}
        merged |= given | {key: merged[key] | given[key] for key in ("sbatch", "srun")}
    return Resources(**merged)


def _sized(own: Resources, defaults: Resources, path: KeyPath, findings: Findings) -> Resources:
    total = defaults.gpus if (own.gpus, own.nodes, own.gpus_per_node) == (None, None, None) else own.gpus
    per_node = next((count for count in (own.gpus_per_node, defaults.gpus_per_node) if count is not None), None)
    nodes = own.nodes or defaults.nodes or 1
    if total is None:
        per_node = 1 if per_node is None else per_node
    elif own.nodes:
        per_node = total // nodes if own.gpus_per_node is None else own.gpus_per_node
    else:
        per_node = min(total, per_node or total)
        nodes = total // per_node if per_node else 1
    if total is not None and nodes * per_node != total:
        cause = f"{dotted(path)}.gpus is {total}, which is not {units.counted(nodes, 'node')} of {per_node}"
        findings.add((*path, "gpus"), cause, "give whole nodes of equal size, or set only nodes and gpus_per_node")
    return replace(_layered(defaults, own), nodes=nodes, gpus_per_node=per_node, gpus=None)


def _own_options(given: Options, path: KeyPath, loaded: LoadedExperiment, taken: Options) -> Options:
    options: Options = {}
    for key, value in given.items():
        name = key.lstrip("-").replace("_", "-")
        in_experiment = loaded.findings.root.find(*path, key) is not None
        findings = loaded.findings if in_experiment else loaded.profile_findings
        where = (*path, key) if in_experiment else ("resources", path[-1], key)
        is_second_gres = name == "gres" and not re.search(r"(^|,)gpu\b", str(value))
        if name in _OURS or (name in taken and not is_second_gres):
            findings.add(where, f"jobctl sets --{name} itself", _OURS.get(name, "set it through its key in resources"))
        else:
            options[name] = value
    return options
