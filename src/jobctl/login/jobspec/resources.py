"""What the jobs ask of SLURM: the experiment's resources over the profile's, as sbatch and srun options."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from jobctl.core import units
from jobctl.core.store.spec import Options, Shape
from jobctl.core.units import parse_duration_s
from jobctl.login.config.document import KeyPath
from jobctl.login.config.findings import Findings, dotted
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.profile_schema import Profile
from jobctl.login.config.schema import Resources
from jobctl.login.jobspec import site

TRAINING: KeyPath = ("resources",)
EVALUATION: KeyPath = ("evaluation", "resources")
PREPARATION: KeyPath = ("prepare_resources",)
_PREPARATION_TIME_S = 3600
_PREPARATION_CPUS = 8
_INHERITED_BY_EVALUATION = ("account", "partition", "qos", "gpu_type")
_EVALUATION_TIME_S = 3600
_SHORTEST_EVALUATION_S = 300
_EVALUATIONS_SHARE_OF_A_BUDGET = 0.1
_OPTION_OF_KEY = {
    "partition": "partition",
    "account": "account",
    "qos": "qos",
    "constraint": "constraint",
    "exclude": "exclude",
    "time": "time",
    "time_min": "time-min",
    "memory": "mem",
}
# The options that jobctl sets itself, each with what to do instead.
_RESERVED = {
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


class HeldResources(NamedTuple):
    """What the user's own allocation has, under `jobctl run`."""

    nodes: int
    gpus_per_node: int
    cpus_per_node: int
    account: str | None
    partition: str | None
    qos: str | None


def ranks_of(resources: Resources) -> int:
    return (resources.nodes or 1) * max(1, resources.gpus_per_node or 0)


def option_name(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


def for_training(loaded: LoadedExperiment, held: HeldResources | None) -> Resources:
    profile = loaded.profile
    defaults = _layered(profile.resources, profile.gpu_type(loaded.gpu_type).resources)
    if held:
        of_allocation = {key: value for key, value in held._asdict().items() if key != "cpus_per_node"}
        defaults = _layered(defaults, Resources().updated(**of_allocation))
    sized = _sized(loaded.experiment.resources, defaults, TRAINING, loaded.findings)
    asked = _as_the_site_wants(sized, TRAINING, loaded)
    if held and ((asked.nodes or 0) > held.nodes or (asked.gpus_per_node or 0) > held.gpus_per_node):
        cause = (
            f"resources asks for {asked.nodes} × {asked.gpus_per_node} GPUs, "
            f"but this allocation has {held.nodes} × {held.gpus_per_node}"
        )
        loaded.findings.add(TRAINING, cause, "ask SLURM for more, or leave the size out to use the whole allocation")
    return asked


def for_evaluation(loaded: LoadedExperiment) -> Resources:
    """Of an experiment whose resources for training are complete."""
    profile = loaded.profile
    training = loaded.experiment.resources
    written = loaded.experiment.evaluation.resources
    inherited = Resources().updated(**{key: getattr(training, key) for key in _INHERITED_BY_EVALUATION})
    of_type = profile.gpu_type(written.gpu_type or training.gpu_type).resources
    if written.gpu_type in (None, training.gpu_type):
        defaults = _layered(profile.resources, of_type, inherited)
    else:  # the other type's account and partition beat those that training uses
        defaults = _layered(profile.resources, inherited, of_type)
    defaults = defaults.updated(nodes=1, gpus=None, time=units.slurm_time(_evaluation_limit_s(loaded)))
    if not written.gpus:
        defaults = defaults.updated(gpus_per_node=1)
    if written.time_min:
        loaded.findings.add((*EVALUATION, "time_min"), "an evaluation cannot save and continue", "remove time_min")
    sized = _sized(written, _layered(defaults, profile.evaluation_resources), EVALUATION, loaded.findings)
    return _as_the_site_wants(sized.updated(time_min=None), EVALUATION, loaded)


def for_preparation(loaded: LoadedExperiment) -> Resources:
    """Of training's resources it inherits only the account, since the others were chosen for GPUs."""
    written = loaded.profile.prepare_resources or Resources()
    for key in ("gpus", "gpus_per_node", "gpu_type", "time_min"):
        if getattr(written, key):
            cause = f"the job that prepares data takes no {key}"
            loaded.profile_findings.add((*PREPARATION, key), cause, "remove it")
    names_cpus = any(option_name(key) in ("cpus-per-task", "mincpus", "exclusive") for key in written.sbatch)
    defaults = Resources().updated(
        nodes=1,
        account=loaded.experiment.resources.account,
        time=units.slurm_time(_PREPARATION_TIME_S),
        cpus_per_gpu=None if names_cpus else _PREPARATION_CPUS,
    )
    asked = _layered(defaults, written).updated(gpus=None, gpus_per_node=0, gpu_type=None, time_min=None)
    return _as_the_site_wants(asked, PREPARATION, loaded)


def _evaluation_limit_s(loaded: LoadedExperiment) -> float:
    limits_s: list[float] = [_EVALUATION_TIME_S]
    if loaded.experiment.resources.time:
        limits_s.append(parse_duration_s(loaded.experiment.resources.time))
    budget_gpu_hours = loaded.experiment.budget.gpu_hours
    if budget_gpu_hours:  # of which each waiting evaluation holds its whole limit
        whole_minutes = int(60 * budget_gpu_hours * _EVALUATIONS_SHARE_OF_A_BUDGET)
        limits_s.append(max(_SHORTEST_EVALUATION_S, 60 * whole_minutes))
    return min(limits_s)


def _layered(*layers: Resources) -> Resources:
    """Each layer's values beat those before it."""
    merged: dict[str, Any] = {"sbatch": {}, "srun": {}}
    for layer in layers:
        for key, value in vars(layer).items():
            if isinstance(value, dict):
                merged[key] = merged[key] | value
            elif value is not None:
                merged[key] = value
    return layers[0].updated(**merged)


def _sized(written: Resources, defaults: Resources, path: KeyPath, findings: Findings) -> Resources:
    """With `nodes` and `gpus_per_node` in place of a total."""
    total = written.gpus
    if total is None and written.nodes is None and written.gpus_per_node is None:
        total = defaults.gpus
    layered = _layered(defaults, written)
    nodes = layered.nodes or 1
    per_node = layered.gpus_per_node
    if total is None:
        return layered.updated(nodes=nodes, gpus_per_node=1 if per_node is None else per_node, gpus=None)
    if not written.nodes:
        per_node = min(total, per_node or total)
        nodes = total // per_node if per_node else 1
    elif written.gpus_per_node is None:
        per_node = total // nodes
    else:
        per_node = written.gpus_per_node
    if nodes * per_node != total:
        cause = f"{dotted(path)}.gpus is {total}, which is not {units.counted(nodes, 'node')} of {per_node}"
        findings.add((*path, "gpus"), cause, "give whole nodes of equal size, or set only nodes and gpus_per_node")
    return layered.updated(nodes=nodes, gpus_per_node=per_node, gpus=None)


def _as_the_site_wants(resources: Resources, path: KeyPath, loaded: LoadedExperiment) -> Resources:
    profile = loaded.profile
    if resources.memory and not profile.memory_request:
        loaded.findings.notes.append(f"{dotted(path)}.memory is left out, since this site takes no --mem")
        resources = resources.updated(memory=None)
    if _is_shorter(resources.time, resources.time_min):
        if loaded.findings.root.find(*path, "time_min"):
            cause = f"{dotted(path)}.time_min is {resources.time_min}, which is longer than time, {resources.time}"
            loaded.findings.add((*path, "time_min"), cause, "give the shortest stay that is worth a start")
        resources = resources.updated(time_min=None)
    for key in ("time", "time_min"):
        if _is_shorter(getattr(resources, key), profile.shortest_job):
            resources = resources.updated(**{key: profile.shortest_job})
    return resources


def _is_shorter(time: str | None, other: str | None) -> bool:
    return bool(time and other and parse_duration_s(time) < parse_duration_s(other))


def shape_of(resources: Resources, loaded: LoadedExperiment, path: KeyPath, held: HeldResources | None = None) -> Shape:
    profile = loaded.profile
    nodes = resources.nodes or 1
    gpus = resources.gpus_per_node or 0
    sbatch: Options = {"nodes": str(nodes), "ntasks-per-node": str(max(1, gpus))}
    sbatch |= _gpu_request(profile, gpus, resources.gpu_type)
    srun = _gpu_request(profile, gpus, None)
    if resources.cpus_per_gpu:
        sbatch["cpus-per-task"] = str(resources.cpus_per_gpu)
    for key, option in _OPTION_OF_KEY.items():
        if getattr(resources, key):
            sbatch[option] = getattr(resources, key)
    users = _users_options(resources.sbatch, (*path, "sbatch"), loaded, taken=sbatch)
    if "gres" in users and "gres" in sbatch:  # a second one, such as nvme:100
        srun["gres"] = f"{srun['gres']},{users['gres']}"
        users["gres"] = f"{sbatch['gres']},{users['gres']}"
    if profile.requeue and not users.pop("no-requeue", False) and users.pop("requeue", True):
        sbatch["requeue"] = True
    else:
        sbatch["no-requeue"] = True
    sbatch |= {"open-mode": "append", "export": "ALL"} | users
    if sbatch.get("cpus-per-task"):
        srun["cpus-per-task"] = sbatch["cpus-per-task"]  # srun does not inherit it
    if held:
        srun |= _share_of(held, gpus, resources.cpus_per_gpu)
    srun |= _users_options(resources.srun, (*path, "srun"), loaded, taken={})
    env = site.variables(loaded, resources.gpu_type)
    price = profile.gpu_type(resources.gpu_type).price or profile.price
    price_data = price.for_spec() if price else None
    return Shape(nodes, gpus, resources.gpu_type, _without_false(sbatch), _without_false(srun), env, price=price_data)


def _gpu_request(profile: Profile, gpus: int, gpu_type: str | None) -> Options:
    if not gpus or profile.gpu_request == "none":
        return {}
    count = str(gpus)
    if gpu_type and profile.gpu_type_in_request:
        count = f"{gpu_type}:{gpus}"
    if profile.gpu_request == "gres":
        return {"gres": f"gpu:{count}"}
    return {profile.gpu_request: count}


def _without_false(options: Options) -> Options:
    return {name: value for name, value in options.items() if value is not False}


def under_launcher(shape: Shape, *, local: bool) -> Shape:
    """One task a node, with the CPUs of all its ranks."""

    def widened(options: Options) -> Options:
        cpus = str(options.get("cpus-per-task", 1))
        if cpus.isdecimal():
            cpus = str(int(cpus) * shape.ranks_per_node)
        return options | {"cpus-per-task": cpus}

    srun = shape.srun
    if not srun.get("overcommit"):
        srun = widened(srun)
    sbatch = widened(shape.sbatch) | {"ntasks-per-node": "1"}
    return replace(shape, sbatch=sbatch, srun=srun, launchers=1 if local else shape.nodes)


def _share_of(held: HeldResources, gpus: int, cpus_per_gpu: int | None) -> Options:
    """The user's script may have asked for one task, or one CPU, a node."""
    cpus = held.cpus_per_node
    if gpus:
        cpus //= max(1, held.gpus_per_node)
    cpus = min(cpus, cpus_per_gpu or cpus)
    share: Options = {"cpus-per-task": str(cpus)}
    if not cpus:
        share = {"cpus-per-task": False, "overcommit": True}
    if not gpus:
        share["gres"] = "none"
    return share


def _users_options(written: Options, path: KeyPath, loaded: LoadedExperiment, taken: Options) -> Options:
    options: Options = {}
    for key, value in written.items():
        name = option_name(key)
        is_second_gres = name == "gres" and not re.search(r"(^|,)gpu\b", str(value))
        if name not in _RESERVED and (name not in taken or is_second_gres):
            options[name] = value
            continue
        cause = f"jobctl sets --{name} itself"
        remedy = _RESERVED.get(name, "set it through its key in resources")
        if loaded.findings.root.find(*path, key):
            loaded.findings.add((*path, key), cause, remedy)
        elif path[:1] == PREPARATION:
            loaded.profile_findings.add((*path, key), cause, remedy)
        else:
            loaded.profile_findings.add(("resources", path[-1], key), cause, remedy)
    return options
