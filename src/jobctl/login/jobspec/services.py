"""Servers that run beside training: on nodes of their own, or on more GPUs of the one node that trains."""

from dataclasses import replace

from jobctl.core.store.spec import Options, Service, Shape
from jobctl.core.units import parse_duration_s
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec import resources
from jobctl.login.jobspec.resources import HeldResources


def specs(loaded: LoadedExperiment, held: HeldResources | None, mode: str | None) -> dict[str, Service]:
    """On a shared node the ranks use the first GPUs, and the services the rest."""
    findings = loaded.findings
    next_gpu = loaded.experiment.resources.gpus_per_node or 0
    described: dict[str, Service] = {}
    for name, service in loaded.experiment.services.items():
        path = ("services", name)
        if not service.command and not findings.has_problem(*path):
            findings.add(path, f"the service {name} lacks command", "add the line that starts it on {port}")
        if held or mode == "debug":
            findings.add(path, "a service needs a job that jobctl submits", "use `jobctl submit`")
        described[name] = {
            "command": service.command,
            "nodes": service.nodes,
            "health": service.health,
            "folder": str(loaded.file.parent),
            "timeout_s": parse_duration_s(service.timeout),
        }
        if service.gpus:
            described[name]["nodes"] = 0
            described[name]["gpus"] = list(range(next_gpu, next_gpu + service.gpus))
            next_gpu += service.gpus
    return described


def with_room(shape: Shape, loaded: LoadedExperiment) -> Shape:
    """The training job's shape, with the nodes or GPUs that its services need."""
    services = loaded.experiment.services
    if not services:
        return shape
    sharing = {name: service.gpus for name, service in services.items() if service.gpus}
    if not sharing:
        more_nodes = sum(service.nodes for service in services.values())
        return replace(shape, service_nodes=more_nodes, sbatch=shape.sbatch | {"nodes": str(shape.nodes + more_nodes)})
    if shape.nodes > 1 or len(sharing) < len(services):
        cause = "a service with gpus shares the one node that trains, so the run can have no other"
        loaded.findings.add(
            ("services", next(iter(sharing)), "gpus"), cause, "give each service nodes in place of gpus"
        )
    return _with_more_gpus(shape, sum(sharing.values()), loaded)


def _with_more_gpus(shape: Shape, more_gpus: int, loaded: LoadedExperiment) -> Shape:
    """The job and the ranks' step both hold them."""
    all_gpus = loaded.experiment.resources.updated(gpus_per_node=shape.gpus_per_node + more_gpus)
    wider = resources.shape_of(all_gpus, loaded, resources.TRAINING)

    def gpu_request(options: Options) -> Options:
        return {name: value for name, value in options.items() if name == loaded.profile.gpu_request}

    sbatch = shape.sbatch | gpu_request(wider.sbatch)
    return replace(shape, sbatch=sbatch, srun=shape.srun | gpu_request(wider.srun), service_gpus=more_gpus)
