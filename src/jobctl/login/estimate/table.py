"""A model on each of several numbers of GPUs, trained in the cheapest way that fits."""

import math
from typing import NamedTuple

from jobctl.login.estimate import GIB, duration, memory, search, speed, states
from jobctl.login.estimate.duration import Range
from jobctl.login.estimate.gpus import Gpu
from jobctl.login.estimate.memory import Memory
from jobctl.login.estimate.training import Batch, Training

_LARGEST_BATCH = 16
_SIMPLER_BY = 1.02  # of two ways that cost nearly the same, the one that shards less


class Question(NamedTuple):
    training: Training
    length: Batch
    tokens: float
    gpu: Gpu
    node_size: int
    network_gbit: float
    global_batch_size: int
    # None leaves the choice to jobctl.
    batch_size: int | None
    preset: str | None
    checkpointing: bool | None


class Row(NamedTuple):
    """The figures for one number of GPUs. Where nothing fits, it has the way that needs least, and no times."""

    gpus: int
    nodes: int
    deepspeed: str
    per_device_train_batch_size: int
    global_batch_size: int
    gradient_checkpointing: bool
    gpu_memory_gib: float
    gpu_memory_parts_gib: Memory
    fits: bool | None
    host_memory_gib: float
    checkpoint_gib: float
    steps: int
    wall_time_s: Range | None
    gpu_hours: Range | None


def row(question: Question, gpus: int) -> Row:
    base = _with_largest_batch(question, gpus)
    options = _fitting(question, base, memory.SAFE_SHARE) or _fitting(question, base, 1)
    if options:
        chosen = min(options, key=lambda option: _step_s(question, option) * _SIMPLER_BY**option.stage)
    else:
        chosen = _with_least_memory(question, base)

    tokens_per_step = chosen.global_batch_size * question.length.total_length * chosen.sequences_per_example
    steps = math.ceil(question.tokens / tokens_per_step)
    fits = _fits(question, chosen, 1)
    wall_time_s = None
    gpu_hours = None
    if fits and question.gpu.tflops:
        expected_s = duration.startup_s(chosen) + steps * _step_s(question, chosen)
        wall_time_s = Range.around(expected_s)
        gpu_hours = Range.around(expected_s * gpus / 3600)
    parts = memory.on_gpu(chosen, question.length)
    return Row(
        gpus=gpus,
        nodes=chosen.nodes,
        deepspeed=chosen.sharding,
        per_device_train_batch_size=chosen.batch_size,
        global_batch_size=chosen.global_batch_size,
        gradient_checkpointing=chosen.checkpointing,
        gpu_memory_gib=parts.total_gib,
        gpu_memory_parts_gib=parts,
        fits=fits if question.gpu.memory_gib else None,
        host_memory_gib=memory.on_host_gib(chosen),
        checkpoint_gib=states.checkpoint_bytes(chosen, resumable=True) / GIB,
        steps=steps,
        wall_time_s=wall_time_s,
        gpu_hours=gpu_hours,
    )


def _with_largest_batch(question: Question, gpus: int) -> Training:
    nodes = math.ceil(gpus / question.node_size)
    rows_per_rank = max(1, question.global_batch_size // gpus)
    batch_size = question.batch_size or search.largest_divisor(rows_per_rank, at_most=_LARGEST_BATCH)
    accumulation = max(1, rows_per_rank // batch_size)
    return question.training._replace(
        nodes=nodes, ranks_per_node=gpus // nodes, batch_size=batch_size, accumulation=accumulation
    )


def _with_least_memory(question: Question, base: Training) -> Training:
    """The way that needs least. Offloading is left out: it either does not fit, or needs more than a node has."""
    batch_size = question.batch_size or 1
    most_sharded = "zero2" if base.quantized_bits else "zero3"
    return base.with_preset(question.preset or most_sharded)._replace(
        batch_size=batch_size,
        accumulation=base.batch_size * base.accumulation // batch_size,
        checkpointing=question.checkpointing is not False,
    )


def _fitting(question: Question, base: Training, share: float) -> list[Training]:
    """The ways that the question allows and that fit in this share of a GPU."""
    presets = search.presets_for(base)
    if question.preset:
        presets = [question.preset]
    checkpointing = [False, True]
    if question.checkpointing is not None:
        checkpointing = [question.checkpointing]
    options = search.fitting(base, presets, checkpointing, lambda option: _fits(question, option, share))
    return [option for option in options if question.batch_size in (None, option.batch_size)]


def _fits(question: Question, training: Training, share: float) -> bool:
    return memory.on_gpu(training, question.length).total_gib <= share * (question.gpu.memory_gib or math.inf)


def _step_s(question: Question, training: Training) -> float:
    gpu = question.gpu
    if not gpu.tflops:  # any speed will do to compare the ways
        gpu = gpu._replace(tflops=1)
    return speed.step_s(training, question.length, gpu, question.network_gbit)
