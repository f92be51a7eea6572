"""The GPUs that an evaluation or `generate` asks for, where nobody has chosen and one is too small for the model."""

import math

from jobctl.core.catalog import GENERATE_TASK, model_size
from jobctl.core.store.files import Json
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.schema import Resources
from jobctl.login.config.validation import as_data
from jobctl.login.estimate import GIB, NoEstimate, gpus, traced
from jobctl.login.estimate.traced import Tracer

_USUAL_NODE_SIZE = 8


def with_enough_gpus(
    loaded: LoadedExperiment, config: Json | None, tracer: Tracer, *, in_own_allocation: bool
) -> LoadedExperiment:
    """`config` is the model's config.json."""
    experiment = loaded.experiment
    profile = loaded.profile
    if loaded.is_script or not config or profile.device == "cpu" or not loaded.backend.uses_slurm:
        return loaded
    if experiment.task == GENERATE_TASK or experiment.evaluation.only:
        if in_own_allocation or _has_size(profile.resources):
            return loaded
        layers = [experiment.resources, profile.resources]
        return loaded.with_experiment(resources=_holding_weights(loaded, config, tracer, "resources", layers))
    if not _is_evaluated(loaded) or _has_size(profile.evaluation_resources):
        return loaded
    layers = [experiment.evaluation.resources, profile.evaluation_resources, experiment.resources, profile.resources]
    resources = _holding_weights(loaded, config, tracer, "evaluation.resources", layers)
    return loaded.with_experiment(evaluation=experiment.evaluation.updated(resources=resources))


def _is_evaluated(loaded: LoadedExperiment) -> bool:
    experiment = loaded.experiment
    return bool(loaded.inputs.eval_data or experiment.data.holdout or experiment.evaluation.lm_eval)


def _has_size(resources: Resources) -> bool:
    return resources.gpus is not None or resources.gpus_per_node is not None


def _holding_weights(
    loaded: LoadedExperiment, config: Json, tracer: Tracer, key: str, layers: list[Resources]
) -> Resources:
    """The first of `layers`, the job's own section, with enough GPUs. The others are what it falls back on."""
    section = layers[0]
    gpu_type = next((layer.gpu_type for layer in layers if layer.gpu_type), None)
    constraint = next((layer.constraint for layer in layers if layer.constraint), None)
    partition = next((layer.partition for layer in layers if layer.partition), None)
    entry = loaded.profile.gpu_type(gpu_type)
    gpu = gpus.described(gpu_type, entry, constraint, partition)
    is_sized_by_type = key == "resources" and _has_size(entry.resources)
    if _has_size(section) or is_sized_by_type or not (gpu and gpu.memory_gib):
        return section
    weights_bytes = _weights_bytes(loaded, config, tracer)
    needed = model_size.fewest_gpus(weights_bytes, gpu.memory_gib * GIB)
    if needed == 1:
        return section
    node_size = entry.resources.gpus_per_node or loaded.profile.resources.gpus_per_node or _USUAL_NODE_SIZE
    section = section.updated(gpus_per_node=min(needed, node_size))
    weights_gib = math.ceil(weights_bytes / GIB)
    note = f"{key}.gpus_per_node is {section.gpus_per_node}, since the weights take {weights_gib} GiB"
    if needed > node_size:
        note += f"; they may not fit, and a model is spread over one node at most: choose a larger {key}.gpu_type"
    loaded.findings.notes.append(note)
    return section


def _weights_bytes(loaded: LoadedExperiment, config: Json, tracer: Tracer) -> float:
    """The size of the weights that the job loads, or 0 where it cannot be known."""
    experiment = loaded.experiment
    try:
        parameters = traced.model_of(config, tracer).parameters
    except NoEstimate:
        return 0
    model = as_data(experiment.model)
    in_float32 = experiment.training.get("bf16") is False and not experiment.training.get("fp16")
    weight_bytes = model_size.bytes_per_weight(model, config, computes_in_half=not in_float32)
    return parameters * weight_bytes * model_size.copies(experiment.task or "", model)
