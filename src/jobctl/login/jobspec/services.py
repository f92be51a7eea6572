"""A service that takes some GPUs of the training node, in place of nodes of its own."""

from dataclasses import replace

from jobctl.core.store.spec import JobSpec
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec import resources


def with_shared_node(spec: JobSpec, loaded: LoadedExperiment) -> JobSpec:
    """The job and the ranks' step hold all those GPUs. The ranks use the first, and the services the rest."""
    written = loaded.experiment.services
    sharing = {name: count for name in spec.services if (count := written[name].gpus)}
    if not sharing:
        return spec
    train = spec.train
    if train.nodes > 1 or len(sharing) < len(spec.services):
        cause = "a service with gpus shares the one node that trains, so the run can have no other"
        loaded.findings.add(
            ("services", next(iter(sharing)), "gpus"), cause, "give each service nodes in place of gpus"
        )
    services, first = {}, train.gpus_per_node
    for name, count in sharing.items():
        services[name] = spec.services[name] | {"nodes": 0, "gpus": list(range(first, first + count))}
        first += count
    wider = resources.shape_of(replace(loaded.experiment.resources, gpus_per_node=first), loaded, ("resources",))
    request = loaded.profile.gpu_request
    sbatch = train.sbatch | {"nodes": "1"} | {key: value for key, value in wider.sbatch.items() if key == request}
    srun = train.srun | {key: value for key, value in wider.srun.items() if key == request}
    train = replace(train, sbatch=sbatch, srun=srun, service_nodes=0, service_gpus=first - train.gpus_per_node)
    return replace(spec, train=train, services=services)
