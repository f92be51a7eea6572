"""What an estimate says in words: its warnings, and what it took for granted."""

import math

from jobctl.core.store.spec import JobSpec
from jobctl.core.units import counted, parse_duration_s
from jobctl.login.estimate import GIB, memory, regrouping, states
from jobctl.login.estimate.duration import Range
from jobctl.login.estimate.model import Model
from jobctl.login.estimate.sampling import Sample
from jobctl.login.estimate.site import Site
from jobctl.login.estimate.training import HALF_BYTES, Training
from jobctl.login.estimate.workload import Workload


def warnings(spec: JobSpec, site: Site, training: Training, needed_gib: float) -> list[str]:
    messages = stored_form_warnings(training.model)
    if site.on_gpu:
        host_gib = memory.on_host_gib(training)
        if site.host_gib and host_gib > site.host_gib:
            messages.append(f"a node needs about {host_gib:.0f} GiB, and resources.memory asks for less")
    gpu = site.gpu
    if gpu is None or gpu.memory_gib is None:
        return messages

    largest_gib = gpu.or_memory_gib or gpu.memory_gib
    if gpu.memory_gib < needed_gib <= largest_gib:
        setting = _setting_that_names_gpu(spec, site)
        messages.append(f"it fits only the larger kind of {gpu.name}; say which this is with {setting}")
    if memory.SAFE_SHARE * gpu.memory_gib < needed_gib <= gpu.memory_gib:
        messages.append("it fits only narrowly; try a few steps before a long wait")
    if not gpu.has_bf16 and spec.training.get("bf16"):
        messages.append(f"{gpu.name} has no bf16; leave the precision and model.dtype out to train in fp16")
    if spec.evaluating and spec.evaluating.in_own_job and spec.eval and spec.eval.gpu_type == spec.train.gpu_type:
        weights_gib = _evaluation_weights_gib(training)
        if weights_gib > largest_gib * spec.eval.ranks_per_node:
            remedy = "raise evaluation.resources.gpus_per_node, or set slurm_eval: false"
            messages.append(f"an evaluation job holds {weights_gib:.0f} GiB of weights on each node; {remedy}")
    return messages


def stored_form_warnings(model: Model) -> list[str]:
    if not model.stored_as:
        return []
    return [f"the weights are stored as {model.stored_as}; the figures are for a copy in 16 bits, which training needs"]


def model_assumptions(model: Model, image_tokens: int = 0) -> list[str]:
    assumptions = []
    if model.is_traced:
        assumptions.append(f"{model.architecture} is as a trace on fake tensors found it")
    if model.is_recurrent:
        assumptions.append("what kernels such as fla or mamba_ssm save is not counted")
    if image_tokens:
        assumptions.append(f"an image is {image_tokens:,} tokens; the vision tower's activations are not counted")
    return assumptions


def method_assumptions(spec: JobSpec, site: Site, training: Training) -> list[str]:
    assumptions = [_describe_method(training)]
    if training.layout:
        real_share = regrouping.REAL_SHARES[training.layout]
        assumptions.append(f"rows are regrouped by length, for about {real_share:.0%} real tokens")
    if spec.device == "cpu" and site.gpu:
        assumptions.append(f"this is for the {site.gpu.name}, though the profile trains on CPUs")
    if spec.model.get("unsloth") or spec.training.get("use_liger_kernel") or spec.training.get("activation_offloading"):
        assumptions.append("what Unsloth, Liger or activation offloading saves is not counted")
    if spec.trainer.get("class") or spec.model.get("class"):
        assumptions.append("your own class is taken to need what the usual one does")
    return assumptions


def data_assumption(spec: JobSpec, samples: list[Sample | None], work: Workload) -> str:
    longest = f"memory is for rows of {work.longest.total_length:,.0f} tokens"
    extents = set()
    for source, sample in zip(spec.train_data, samples, strict=True):
        if sample is None:
            return f"the size of {source.name} is not known here; {longest}"
        extents.add(sample.extent)
    if "stage" in extents:
        origin = "the data of the stage that writes them"
    elif "mean" in extents:
        origin = "the hub's card"
    elif "part" in extents:
        origin = "a sample"
    else:
        origin = "their bytes"
    return f"{work.examples:,.0f} rows of about {work.mean_tokens:,.0f} tokens, judged by {origin}; {longest}"


def time_assumptions(spec: JobSpec, site: Site, training: Training, wall_s: Range | None, known_sets: int) -> list[str]:
    if wall_s is None:
        if site.is_timed:
            return []
        unknown = "the speed here is not known until a similar run has finished"
        if site.on_gpu:
            unknown += f", or the GPU is named with {_setting_that_names_gpu(spec, site)}"
        return [unknown]

    assumptions = []
    if training.generated:
        assumptions.append(f"the longest generation of each batch has all {training.generated} tokens")
    if training.nodes > 1:
        assumptions.append(f"{site.network_gbit:g} Gbit/s between nodes (the profile's network_gbit)")
    if spec.evaluating and (spec.evaluating.has_benchmarks or known_sets < len(spec.eval_data)):
        assumptions.append("benchmarks, and evaluation sets of unknown size, are not in the time")
    time_limit = str(spec.train.sbatch.get("time", ""))
    if time_limit[:1].isdecimal():
        limit_s = parse_duration_s(time_limit)
        if 0 < limit_s < wall_s.expected:
            jobs = math.ceil(wall_s.expected / limit_s)
            assumptions.append(f"it takes about {counted(jobs, 'job')} of resources.time")
    return assumptions


def _evaluation_weights_gib(training: Training) -> float:
    weights_gib = states.weights_bytes(training._replace(loaded_bytes=HALF_BYTES)) / GIB
    if training.reference == "copy":
        return 2 * weights_gib
    return weights_gib


def _describe_method(training: Training) -> str:
    if not training.half:
        precision = "float32"
    elif training.weight_bytes == HALF_BYTES:
        precision = "16 bits"
    else:
        precision = "mixed precision"
    sharding = training.sharding
    if sharding == "none":
        sharding = "no sharding"
    if training.checkpointing:
        return f"{precision}, {sharding}, gradient checkpointing"
    return f"{precision}, {sharding}, no gradient checkpointing"


def _setting_that_names_gpu(spec: JobSpec, site: Site) -> str:
    if not spec.train.gpu_type:
        return "resources.gpu_type"
    keys = "memory_gib: …, tflops: …"
    if site.gpu and site.gpu.or_memory_gib:
        keys = {"a100": "like: a100-80", "v100": "like: v100-32"}.get(site.gpu.name, keys)
    return f"gpu_types: {{{spec.train.gpu_type}: {{{keys}}}}} in the profile"
