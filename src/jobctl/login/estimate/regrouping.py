"""The passes of a step whose rows the worker deals among the ranks by length."""

import math

from jobctl.core.store.spec import JobSpec
from jobctl.login.estimate.training import Batch, Training
from jobctl.login.estimate.workload import Workload

REAL_SHARES = {"flat": 0.99, "padded": 0.85}  # of the positions that are computed
_TASKS = ("sft", "dpo", "classification", "seq2seq")


def layout(spec: JobSpec, training: Training, *, with_images: bool) -> str | None:
    """How the worker lays out a step's rows: flat, or padded in groups. None where it leaves the batches alone.

    This foresees ranks/worker/batching/suitability.py, which has the loaded model to go by.
    """
    model = training.model
    arguments = spec.training
    is_off = spec.task not in _TASKS or arguments.get("regroup") is False
    has_own_code = any(spec.trainer.get(part) for part in ("class", "collator", "loss"))
    has_no_padding = arguments.get("packing") or arguments.get("padding_free")
    has_other_kernels = spec.model.get("unsloth") or arguments.get("use_liger_kernel")
    has_own_order = arguments.get("train_sampling_strategy", "random") not in ("random", "sequential")
    has_own_batches = has_own_order or "accelerator_config" in arguments or arguments.get("parallelism_config")
    if is_off or has_own_code or has_no_padding or has_other_kernels or has_own_batches:
        return None
    if with_images or model.has_experts or arguments.get("neftune_noise_alpha"):
        return None
    keeps_rows_apart = model.attention_only and not training.holds_scores and not arguments.get("torch_compile")
    if spec.task in ("sft", "dpo") and keeps_rows_apart:
        return "flat"
    return "padded"


def passes(training: Training, work: Workload) -> tuple[Training, Batch]:
    """The micro-batches of a usual step, as a training and the lengths of its rows."""
    usual = work.usual_batch(training)
    if training.layout is None or work.lengths is None:
        return training, usual
    mean = work.longest_of(1)
    share = REAL_SHARES[training.layout]
    length = min(usual.length, mean.length / share)
    source_length = min(usual.source_length, mean.source_length / share)
    if training.layout == "padded":
        return training, Batch(length, source_length)

    # A piece is filled up to the positions of a micro-batch of the step's longest row, so there are fewer.
    rows = training.batch_size * training.accumulation
    most_positions = training.batch_size * work.longest_of(training.global_batch_size).length
    pieces = min(training.accumulation, math.ceil(rows * length / most_positions))
    piece_rows = math.ceil(rows / pieces)
    return training._replace(batch_size=piece_rows, accumulation=pieces), Batch(length * rows / (pieces * piece_rows))
