"""The GPUs that an evaluation or `generate` asks for, where nobody has chosen and one is too small for the model."""

import math

from jobctl.core.catalog import GENERATE_TASK, model_size
from jobctl.core.store.files import Json
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.readers import as_data
from jobctl.login.config.schema import Resources
from jobctl.login.estimate import GIB, NoEstimate, architectures, gpus
from jobctl.login.jobspec.site import gpu_type_of

_USUAL_NODE_SIZE = 8


def ask_for_enough_gpus(loaded: LoadedExperiment, config: Json | None, *, in_own_allocation: bool) -> None:
    """Writes them into the experiment. `config` is the model's config.json."""
    experiment, profile = loaded.experiment, loaded.profile
    if loaded.is_script or not config or profile.device == "cpu" or experiment.backend == "local":
        return
    if experiment.task == GENERATE_TASK or experiment.evaluation.only:
        if not in_own_allocation and not _has_size(profile.resources):
            _widen(loaded, config, "resources", [experiment.resources, profile.resources])
    elif _is_evaluated(loaded) and not _has_size(profile.evaluation_resources):
        layers = [experiment.evaluation.resources, profile.evaluation_resources, experiment.resources]
        _widen(loaded, config, "evaluation.resources", [*layers, profile.resources])


def _is_evaluated(loaded: LoadedExperiment) -> bool:
    experiment = loaded.experiment
    return bool(loaded.inputs.eval_data or experiment.data.holdout or experiment.evaluation.lm_eval)


def _has_size(resources: Resources) -> bool:
    return resources.gpus is not None or resources.gpus_per_node is not None


def _widen(loaded: LoadedExperiment, config: Json, key: str, layers: list[Resources]) -> None:
    """The first of `layers` is the job's own section, and the others are what it falls back on."""
    own = layers[0]
    gpu_type = next((each.gpu_type for each in layers if each.gpu_type), None)
    constraint = next((each.constraint for each in layers if each.constraint), None)
    partition = next((each.partition for each in layers if each.partition), None)
    entry = gpu_type_of(loaded.profile, gpu_type)
    gpu = gpus.described(gpu_type, entry, constraint, partition)
    is_sized_by_type = key == "resources" and _has_size(entry.resources)
    if _has_size(own) or is_sized_by_type or not (gpu and gpu.memory_gib):
        return
    weights_bytes = _weights_bytes(loaded, config)
    needed = model_size.fewest_gpus(weights_bytes, gpu.memory_gib * GIB)
    if needed == 1:
        return
    node_size = entry.resources.gpus_per_node or loaded.profile.resources.gpus_per_node or _USUAL_NODE_SIZE
    own.gpus_per_node = min(needed, node_size)
    note = f"{key}.gpus_per_node is {own.gpus_per_node}, since the weights take {math.ceil(weights_bytes / GIB)} GiB"
    if needed > node_size:
        note += f"; they may not fit, and a model is spread over one node at most: choose a larger {key}.gpu_type"
    loaded.findings.notes.append(note)


def _weights_bytes(loaded: LoadedExperiment, config: Json) -> float:
    """0 for an architecture that jobctl does not know."""
    experiment = loaded.experiment
    try:
        parameters = architectures.read(config).parameters
    except NoEstimate:
        return 0
    model = as_data(experiment.model)
    in_float32 = experiment.training.get("bf16") is False and not experiment.training.get("fp16")
    each_bytes = model_size.bytes_per_weight(model, config, computes_in_half=not in_float32)
    return parameters * each_bytes * model_size.copies(experiment.task or "", model)
