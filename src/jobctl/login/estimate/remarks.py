"""What an estimate says in words: its warnings, and what it took for granted."""

import math

from jobctl.core.store.spec import JobSpec
from jobctl.core.units import counted, parse_duration_s
from jobctl.login.estimate import GIB, memory, states
from jobctl.login.estimate.duration import Range
from jobctl.login.estimate.sampling import Sample
from jobctl.login.estimate.site import Site
from jobctl.login.estimate.training import Training
from jobctl.login.estimate.workload import Workload


def warnings(spec: JobSpec, site: Site, training: Training, needed_gib: float) -> list[str]:
    gpu, found = site.gpu, []
    if site.on_gpu and (host_gib := memory.on_host_gib(training)) > (site.host_gib or math.inf):
        found.append(f"a node needs about {host_gib:.0f} GiB, and resources.memory asks for less")
    if gpu is None or gpu.memory_gib is None:
        return found
    largest_gib = gpu.or_memory_gib or gpu.memory_gib
    if gpu.memory_gib < needed_gib <= largest_gib:
        found.append(f"it fits only the larger kind of {gpu.name}; say which this is with {_naming(spec, site)}")
    if memory.SAFE_SHARE * gpu.memory_gib < needed_gib <= gpu.memory_gib:
        found.append("it fits only narrowly; try a few steps before a long wait")
    if not gpu.has_bf16 and spec.training.get("bf16"):
        found.append(f"{gpu.name} has no bf16; leave the precision and model.dtype out to train in fp16")
    if spec.evaluating and spec.evaluating.in_own_job and spec.eval and spec.eval.gpu_type == spec.train.gpu_type:
        held_gib = states.weights_bytes(training._replace(loaded_bytes=2)) / GIB * (1 + (training.reference == "copy"))
        if held_gib > largest_gib * spec.eval.ranks_per_node:
            remedy = "raise evaluation.resources.gpus_per_node, or set slurm_eval: false"
            found.append(f"an evaluation job holds {held_gib:.0f} GiB of weights on each node; {remedy}")
    return found


def on_the_method(spec: JobSpec, site: Site, training: Training) -> list[str]:
    precision = "float32" if not training.half else "mixed precision" if training.weight_bytes == 4 else "16 bits"
    sharding = "no sharding" if training.sharding == "none" else training.sharding
    found = [f"{precision}, {sharding}, {'' if training.checkpointing else 'no '}gradient checkpointing"]
    if spec.device == "cpu" and site.gpu:
        found.append(f"this is for the {site.gpu.name}, though the profile trains on CPUs")
    if spec.model.get("unsloth") or any(map(spec.training.get, ("use_liger_kernel", "activation_offloading"))):
        found.append("what Unsloth, Liger or activation offloading saves is not counted")
    if spec.trainer.get("class") or spec.model.get("class"):
        found.append("your own class is taken to need what the usual one does")
    return found


def on_the_data(spec: JobSpec, samples: list[Sample | None], work: Workload) -> str:
    longest = f"memory is for rows of {sum(work.longest):,.0f} tokens"
    if unknown := [source.name for source, each in zip(spec.train_data, samples, strict=True) if not each]:
        return f"the size of {unknown[0]} is not known here; {longest}"
    extents = {each.extent for each in samples if each}
    origin = "the hub's card" if "mean" in extents else "a sample" if "part" in extents else "their bytes"
    return f"{work.examples:,.0f} rows of about {work.mean_tokens:,.0f} tokens, judged by {origin}; {longest}"


def on_the_time(spec: JobSpec, site: Site, training: Training, wall_s: Range | None, known_sets: int) -> list[str]:
    if wall_s is None:
        named = f", or the GPU is named with {_naming(spec, site)}" if site.on_gpu else ""
        return [] if site.is_timed else [f"the speed here is not known until a similar run has finished{named}"]
    found, rule = [], spec.evaluating
    if training.generated:
        found.append(f"the longest generation of each batch has all {training.generated} tokens")
    if training.nodes > 1:
        found.append(f"{site.network_gbit:g} Gbit/s between nodes (the profile's network_gbit)")
    if rule and (rule.has_benchmarks or known_sets < len(spec.eval_data)):
        found.append("benchmarks, and evaluation sets of unknown size, are not in the time")
    limit = str(spec.train.sbatch.get("time", ""))
    if limit[:1].isdecimal() and 0 < (limit_s := parse_duration_s(limit)) < wall_s.expected:
        found.append(f"it takes about {counted(math.ceil(wall_s.expected / limit_s), 'job')} of resources.time")
    return found


def _naming(spec: JobSpec, site: Site) -> str:
    if not (name := spec.train.gpu_type):
        return "resources.gpu_type"
    family = site.gpu.name if site.gpu and site.gpu.or_memory_gib else None
    keys = {"a100": "like: a100-80", "v100": "like: v100-32"}.get(family or "", "memory_gib: …, tflops: …")
    return f"gpu_types: {{{name}: {{{keys}}}}} in the profile"
