"""The CUDA paths that one card allows. A case is overrides of one experiment, and what its run must show."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.login.estimate.memory import CONTEXT_GIB

EXPERIMENT = """
model: {name: ./tiny}
data: {train: data/train.jsonl}
training: {learning_rate: 3e-3, lr_scheduler_type: constant, max_steps: 12, logging_steps: 4}
trainer: {callbacks: witness.py:Witness}
recovery: {max_restarts: 0}
"""
_ESTIMATE_TOLERANCE = 0.25
_HALF = "training.bf16=true"
_SCORED = ["data.eval=data/valid.jsonl", "evaluation.max_samples=8", "evaluation.metrics=[loss, f1]"]
_SCORED += ["evaluation.generation.max_new_tokens=4"]
_IN_JOB = [*_SCORED, "evaluation.slurm_eval=false"]
_LORA = ["model.lora={r: 8, target_modules: all-linear}"]
# DeepSpeed's own start, 2**16, overflows for the first steps, which it then skips.
_ZERO2_FP16 = "deepspeed={zero_optimization: {stage: 2}, fp16: {enabled: auto, initial_scale_power: 8}}"
_FSDP = "accelerate={distributed_type: FSDP}"
_FSDP_OFFLOAD = "accelerate.fsdp_config={fsdp_offload_params: true, fsdp_activation_checkpointing: true}"


@dataclass
class Result:
    """A finished run: its details and its logs."""

    details: object
    log: str
    on_gpu: bool

    @property
    def witness(self):
        line = re.search(r"^witness: (.*)", self.log, re.M)
        if line is None:
            return {}
        return json.loads(line[1])


def expect(what, actual, wanted):
    if actual != wanted:
        raise AssertionError(f"{what} is {actual!r}, not {wanted!r}")


def has_run(result, dtype="bfloat16"):
    expect("the state", result.details.state, "completed")
    seen = result.witness
    device = "cuda"
    if not result.on_gpu:
        device = "cpu"
        dtype = "bfloat16"
    expect("the device", seen["device"], device)
    expect("the precision", seen["dtype"], dtype)
    expect("that the losses are finite", all(map(math.isfinite, seen["losses"])), True)
    for evaluation in result.details.evaluations:
        expect("an evaluation's state", evaluation.state, "completed")
        expect("that its loss is finite", math.isfinite(evaluation.metrics["loss"]), True)
    return seen | {"scores": [evaluation.metrics for evaluation in result.details.evaluations]}


def learns(dtype="bfloat16", weights="Parameter", optimizer="AdamW", evaluations=0, is_offloaded=False):
    def judge(result):
        seen = has_run(result, dtype)
        expect("that the loss fell", seen["losses"][-1] < seen["losses"][0], True)
        expect("the kind of weights", seen["weights"], weights)
        expect("the innermost optimizer", seen["optimizers"][-1], optimizer)
        expect("the number of evaluations", len(seen["scores"]), evaluations)
        if is_offloaded:
            expect("the weights' device", seen["weights_on"], "cpu")
        return seen

    return judge


def is_merged(result):
    seen = learns(evaluations=1)(result)
    expect("that model/ is whole", Path(result.details.model, "model.safetensors").exists(), True)
    return seen


def has_gone_on(result):
    expect("where the attempts began", [attempt.resumed_from_step for attempt in result.details.attempts], [None, 4])
    return learns()(result)


def has_answered(result):
    expect("the state", result.details.state, "completed")
    rows = Path(result.details.dir, "generations.jsonl").read_text().splitlines()
    expect("the number of answers", len(rows), 4)
    return {"answers": [json.loads(row)["generation"] for row in rows]}


def is_out_of_memory(result):
    expect("the state", result.details.state, "failed")
    expect("the cause", result.details.attempts[-1].cause, "gpu_oom")
    expect("the number of attempts", len(result.details.attempts), 1)
    return {"reason": result.details.attempts[-1].reason}


def is_flat(result):
    kernel = "torch's variable-length attention" if result.on_gpu else "SDPA, row by row"
    expect("the kernel", re.search(r"without padding \((.*)\)", result.log)[1], kernel)
    expect("the share of real tokens", result.details.performance.real_token_share, 1)
    seen = has_run(result)
    expect("that flat and padded gradients agree", seen["flat_gradient_error"] < 0.05, True)
    return seen


def has_made_room(result):
    expect("the attempts' causes", [attempt.cause for attempt in result.details.attempts], ["gpu_oom", None])
    expect("the micro-batch", result.details.attempts[-1].micro_batch, 4)
    return learns()(result)


def matches_its_estimate(result):
    has_run(result)
    measured = result.details.performance
    estimated_gib = result.details.estimate["gpu_memory_gib"] - CONTEXT_GIB  # which torch does not count as reserved
    figures = vars(measured) | {"estimated_reserved_gib": estimated_gib}
    if result.on_gpu:
        is_in_order = 0 < measured.start_reserved_gib <= measured.peak_reserved_gib <= measured.gpu_memory_gib
        expect(f"that start, peak and capacity are in order in {figures}", is_in_order, True)
        is_counted = result.details.energy.estimated_kwh < result.details.energy.kwh
        expect(f"that part of {result.details.energy} was measured", is_counted, True)
        is_near = abs(estimated_gib / measured.peak_reserved_gib - 1) <= _ESTIMATE_TOLERANCE
        expect(f"that the estimate is within {_ESTIMATE_TOLERANCE:.0%} of the peak in {figures}", is_near, True)
    return figures


@dataclass
class Case:
    overrides: list[str]
    judge: Callable[[Result], dict]
    on_cpus: list[str] = field(default_factory=list)  # what stands in for the parts that need a GPU
    file: str = "exp.yaml"


_NO_FP16 = ["training.fp16=false", _HALF]
_KILLED = ["trainer.callbacks=[witness.py:Witness, witness.py:KillFirstAttempt]", "recovery.max_restarts=1"]
_LARGER = ["model.name=./larger", "data.train=long.jsonl", "training.learning_rate=1e-5", "training.max_steps=4"]
_LARGER += ["training.save_only_model=true", _HALF]
_UNEVEN = ["data.train=uneven.jsonl", "model.config={attention_dropout: 0}"]
# The longest come first: the two with offload compile CPUAdam.
CASES = {
    "zero2_offload": Case(
        ["deepspeed=zero2_offload", _HALF], learns(optimizer="DeepSpeedCPUAdam"), ["deepspeed=zero2_offload.json"]
    ),
    "bf16": Case(_SCORED, learns(evaluations=1), [_HALF]),
    "fp16": Case([*_SCORED, "training.fp16=true"], learns("float16", evaluations=1), _NO_FP16),
    "lora": Case([*_LORA, *_SCORED, "model.merge_lora=true", _HALF], is_merged),
    "estimate": Case(_LARGER, matches_its_estimate),
    "restart": Case([*_KILLED, "deepspeed=zero2", "training.save_steps=4", _HALF], has_gone_on),
    "zero1": Case(["deepspeed=zero1", _HALF], learns()),
    "zero2_fp16": Case([_ZERO2_FP16, "training.fp16=true"], learns("float16"), _NO_FP16),
    "zero3": Case(["deepspeed=zero3", *_IN_JOB, _HALF], learns(weights="ZeRO-3", evaluations=1)),
    "zero3_offload": Case(
        ["deepspeed=zero3_offload", _HALF],
        learns(weights="ZeRO-3", optimizer="DeepSpeedCPUAdam"),
        ["deepspeed=zero3_offload.json"],
    ),
    "fsdp": Case([_FSDP, *_IN_JOB, _HALF], learns(weights="DTensor", evaluations=1)),
    "fsdp_offload": Case([_FSDP, _FSDP_OFFLOAD, _HALF], learns(weights="DTensor", is_offloaded=True)),
    "qlora": Case([*_LORA, "model.quantization=4bit", _HALF], learns(weights="Params4bit")),
    "grpo": Case(
        ["task=grpo", "rewards=[exact_match]", "training.max_completion_length=4", "training.max_steps=4", _HALF],
        has_run,
    ),
    "generate": Case([], has_answered, file="generate.yaml"),
    "flat": Case(
        [*_UNEVEN, "model.attn_implementation=sdpa", "trainer.callbacks=witness.py:FlatWitness", _HALF], is_flat
    ),
    "padded_groups": Case(
        [*_UNEVEN, "model.attn_implementation=eager", "deepspeed=zero3", _HALF], learns(weights="ZeRO-3")
    ),
    "memory_retry": Case(["trainer.callbacks=[witness.py:Witness, witness.py:RoomForHalf]", _HALF], has_made_room),
    "out_of_memory": Case(
        ["trainer.callbacks=witness.py:RunOutOfMemory", "recovery.max_restarts=3", _HALF], is_out_of_memory
    ),
}
