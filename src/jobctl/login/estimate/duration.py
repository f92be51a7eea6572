"""From the time of a step to that of a run, with its start, its saves and its evaluations."""

import math
from typing import NamedTuple

from jobctl.core.catalog import METRICS
from jobctl.core.store.spec import JobSpec
from jobctl.login.estimate import saving, speed, states
from jobctl.login.estimate.arguments import NEW_TOKENS, evaluation_batch_size, number
from jobctl.login.estimate.gpus import Gpu
from jobctl.login.estimate.training import Training
from jobctl.login.estimate.workload import Workload

SPREAD = (1 / 1.6, 1.8)  # of the range, about what is expected
_IMPORTS_S = 60
_READ_GB_S, _WRITE_GB_S = 0.5, 1.0  # of a shared file system, for each node
_TOKENIZED_PER_S = 500_000


class Range(NamedTuple):
    low: float
    expected: float
    high: float

    @classmethod
    def around(cls, expected: float, spread: tuple[float, float] = SPREAD) -> "Range":
        return cls(expected * spread[0], expected, expected * spread[1])


def step_s(spec: JobSpec, training: Training, work: Workload, gpu: Gpu, network_gbit: float) -> float:
    """With its share of the generating, which lasts as long as the longest row of a batch."""
    stepping = speed.step_s(training, work.usual(training), gpu, network_gbit)
    if not training.generated:
        return stepping
    batches = training.batch_size * training.accumulation / training.generation_rows
    if spec.task == "grpo":
        batches /= number(spec.training, "num_iterations", 1)
    else:
        batches *= spec.iterative["generations"] / spec.iterative["keep"] / number(spec.training, "num_train_epochs", 1)
    return stepping + batches * training.generated * speed.decode_s(training, gpu, vllm=training.vllm)


def startup_s(training: Training, tokenized: float = 0) -> float:
    return _IMPORTS_S + 2 * training.model.parameters / (_READ_GB_S * 1e9) + tokenized / _TOKENIZED_PER_S


def saves_s(spec: JobSpec, training: Training, steps: int, epoch_steps: float | None, training_s: float) -> float:
    wanted, every_s = saving.times_due(spec.saving.every, steps, epoch_steps), spec.recovery.save_every_s
    for_recovery = max(0, training_s // every_s - wanted * (not spec.saving.weights_only)) if every_s else 0
    written = wanted * states.checkpoint_bytes(training, resumable=not spec.saving.weights_only)
    written += min(steps, for_recovery) * states.checkpoint_bytes(training, resumable=True)
    writers = training.nodes if training.engine == "deepspeed" else 1
    return written / (_WRITE_GB_S * 1e9 * writers)


def evaluations(spec: JobSpec, steps: int, epoch_steps: float | None) -> int:
    rule = spec.evaluating
    return saving.times_due(rule.every or spec.saving.every, steps, epoch_steps) + rule.baseline if rule else 0


def evaluation_s(spec: JobSpec, training: Training, work: Workload, gpu: Gpu) -> float:
    """Of one, on a single GPU."""
    rule, alone = spec.evaluating, training._replace(batch_size=evaluation_batch_size(spec), stage=0)
    assert rule is not None
    batches = math.ceil(min(work.examples or 0, rule.max_samples or math.inf) / alone.batch_size)
    generates = spec.task != "classification" and any(
        name not in METRICS or METRICS[name].generates for name in rule.metrics
    )
    new_tokens = number(rule.generation or {}, "max_new_tokens", training.generated or NEW_TOKENS) * generates
    return batches * (speed.forward_s(alone, work.usual(alone), gpu) + new_tokens * speed.decode_s(alone, gpu))
