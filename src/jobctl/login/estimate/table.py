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
    """Where nothing fits, the way that needs least, and no times."""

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
    gpu, length, nodes = question.gpu, question.length, math.ceil(gpus / question.node_size)
    size = question.batch_size or 1
    rows = max(1, question.global_batch_size // gpus // size) * size
    size = question.batch_size or max(each for each in range(1, _LARGEST_BATCH + 1) if rows % each == 0)
    base = question.training._replace(
        nodes=nodes, ranks_per_node=gpus // nodes, batch_size=size, accumulation=rows // size
    )
    presets = [question.preset] if question.preset else search.presets_for(base)
    checkpointing = [False, True] if question.checkpointing is None else [question.checkpointing]

    def fits(training: Training, share: float = 1) -> bool:
        return memory.on_gpu(training, length).total_gib <= share * (gpu.memory_gib or math.inf)

    def fitting(share: float) -> list[Training]:
        found = search.fitting(base, presets, checkpointing, lambda each: fits(each, share))
        return [each for each in found if question.batch_size in (None, each.batch_size)]

    def step_s(training: Training) -> float:
        return speed.step_s(training, length, gpu if gpu.tflops else gpu._replace(tflops=1), question.network_gbit)

    if options := fitting(memory.SAFE_SHARE) or fitting(1):
        chosen = min(options, key=lambda each: step_s(each) * _SIMPLER_BY**each.stage)
    else:
        smallest = base._replace(batch_size=question.batch_size or 1, accumulation=rows // (question.batch_size or 1))
        # Offloading is left out here: it either does not fit, or needs more than a node has.
        sharded = question.preset or ("zero2" if base.quantized_bits else "zero3")
        chosen = smallest.under(sharded)._replace(checkpointing=checkpointing[-1])
    steps = math.ceil(question.tokens / (chosen.global_batch_size * sum(length) * (1 + chosen.pairs)))
    wall_s = duration.startup_s(chosen) + steps * step_s(chosen) if fits(chosen) and gpu.tflops else None
    parts = memory.on_gpu(chosen, length)
    return Row(
        gpus=gpus,
        nodes=nodes,
        deepspeed=chosen.sharding,
        per_device_train_batch_size=chosen.batch_size,
        global_batch_size=chosen.global_batch_size,
        gradient_checkpointing=chosen.checkpointing,
        gpu_memory_gib=parts.total_gib,
        gpu_memory_parts_gib=parts,
        fits=fits(chosen) if gpu.memory_gib else None,
        host_memory_gib=memory.on_host_gib(chosen),
        checkpoint_gib=states.checkpoint_bytes(chosen, resumable=True) / GIB,
        steps=steps,
        wall_time_s=Range.around(wall_s) if wall_s else None,
        gpu_hours=Range.around(wall_s * gpus / 3600) if wall_s else None,
    )
