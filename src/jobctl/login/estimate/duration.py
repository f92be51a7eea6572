"""From the time of a step to that of a run, with its start, its saves and its evaluations."""

import math
from typing import NamedTuple

from jobctl.core.catalog import METRICS
from jobctl.core.state import save_interval
from jobctl.core.store.spec import JobSpec
from jobctl.login.estimate import regrouping, saving, speed, states
from jobctl.login.estimate.arguments import DEFAULT_NEW_TOKENS, evaluation_batch_size, positive_number
from jobctl.login.estimate.gpus import Gpu
from jobctl.login.estimate.training import HALF_BYTES, Training
from jobctl.login.estimate.workload import Workload

SPREAD = (1 / 1.6, 1.8)  # the ends of a range, as multiples of what is expected
_IMPORTS_S = 60
# The speed of a shared file system, for each node.
_READ_BYTES_PER_S = 0.5e9
_WRITE_BYTES_PER_S = 1e9
_TOKENIZED_PER_S = 500_000


class Range(NamedTuple):
    low: float
    expected: float
    high: float

    @classmethod
    def around(cls, expected: float, spread: tuple[float, float] = SPREAD) -> "Range":
        low_factor, high_factor = spread
        return cls(expected * low_factor, expected, expected * high_factor)


def step_s(spec: JobSpec, training: Training, work: Workload, gpu: Gpu, network_gbit: float) -> float:
    """One step with its share of the generating, which lasts as long as the longest row of a batch."""
    in_pieces, usual = regrouping.passes(training, work)
    training_s = speed.step_s(in_pieces, usual, gpu, network_gbit)
    if not training.generated:
        return training_s
    batches_per_step = training.batch_size * training.accumulation / training.generation_rows
    if spec.task == "grpo":
        batches_per_step /= positive_number(spec.training, "num_iterations", 1)
    else:
        generated_per_kept = spec.iterative["generations"] / spec.iterative["keep"]
        batches_per_step *= generated_per_kept / positive_number(spec.training, "num_train_epochs", 1)
    token_s = speed.decode_s(training, gpu, vllm=training.vllm)
    return training_s + batches_per_step * training.generated * token_s


def startup_s(training: Training, tokens: float = 0) -> float:
    """The time to import, to read the weights and to tokenize this many tokens."""
    reading_s = HALF_BYTES * training.model.parameters / _READ_BYTES_PER_S
    tokenizing_s = tokens / _TOKENIZED_PER_S
    return _IMPORTS_S + reading_s + tokenizing_s


def saves_s(spec: JobSpec, training: Training, steps: int, epoch_steps: float | None, training_s: float) -> float:
    """The time of all of a run's saves."""
    scheduled_saves = saving.times_due(spec.saving.every, steps, epoch_steps)
    are_resumable = not spec.saving.weights_only
    writing_nodes = training.nodes if training.engine == "deepspeed" else 1
    bytes_per_s = _WRITE_BYTES_PER_S * writing_nodes
    resumable_bytes = states.checkpoint_bytes(training, resumable=True)
    every_s = spec.recovery.save_every_s
    recovery_saves = 0.0
    if every_s:
        recovery_saves = training_s // every_s
        if spec.recovery.learns_save_interval and recovery_saves:  # from its first save on
            save_s = resumable_bytes / bytes_per_s
            recovery_saves = 1 + (training_s - every_s) // save_interval.learned_s(save_s, save_s, None)
        if are_resumable:  # a scheduled save serves for recovery too
            recovery_saves = max(0, recovery_saves - scheduled_saves)
    written_bytes = scheduled_saves * states.checkpoint_bytes(training, resumable=are_resumable)
    written_bytes += min(steps, recovery_saves) * resumable_bytes
    return written_bytes / bytes_per_s


def evaluation_count(spec: JobSpec, steps: int, epoch_steps: float | None) -> int:
    if not spec.evaluating:
        return 0
    count = saving.times_due(spec.evaluating.every or spec.saving.every, steps, epoch_steps)
    if spec.evaluating.baseline:
        count += 1
    return count


def evaluation_s(spec: JobSpec, training: Training, work: Workload, gpu: Gpu) -> float:
    """The time of one evaluation on a single GPU."""
    rule = spec.evaluating
    assert rule is not None
    evaluator = training._replace(batch_size=evaluation_batch_size(spec), stage=0)
    examples = min(work.examples or 0, rule.max_samples or math.inf)
    batch_s = speed.forward_s(evaluator, work.usual_batch(evaluator), gpu)
    has_generating_metric = any(name not in METRICS or METRICS[name].generates for name in rule.metrics)
    if has_generating_metric and spec.task != "classification":
        new_tokens = positive_number(rule.generation or {}, "max_new_tokens", training.generated or DEFAULT_NEW_TOKENS)
        batch_s += new_tokens * speed.decode_s(evaluator, gpu)
    return math.ceil(examples / evaluator.batch_size) * batch_s
