"""JobSpec → Training, with the defaults that the worker and the trainers would fill in."""

import math

from jobctl.core.store.files import Json
from jobctl.core.store.spec import JobSpec
from jobctl.login.estimate import NoEstimate, adapters, traced
from jobctl.login.estimate.adapters import Adapter
from jobctl.login.estimate.model import Model
from jobctl.login.estimate.training import Training

DEFAULT_NEW_TOKENS = 256  # where jobctl itself generates
_GRPO_DEFAULT_NEW_TOKENS = 512
_VLLM_DEFAULT_SHARE = 0.3
_TASKS_WITHOUT_TRL = ("seq2seq", "classification")
_DEEPSPEED_DEFAULT_BUCKET = 5e8
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# Bytes for each weight, by a word in the optimizer's name. The first that fits counts.
_MOMENT_BYTES = {
    "lion_8bit": 1, "lion": 4, "ademamix_8bit": 3, "ademamix": 12, "4bit": 1, "8bit": 2, "adafactor": 0, "sgd": 0,
    "rmsprop": 4, "adagrad": 4,
}  # fmt: skip


def positive_number(arguments: Json, name: str, default: float) -> float:
    """The argument if it is a number above 0, else `default`. Under --no-check, nothing has looked at it yet."""
    value = arguments.get(name)
    if isinstance(value, int | float) and math.isfinite(value) and value > 0:
        return value
    return default


def evaluation_batch_size(spec: JobSpec) -> int:
    return math.ceil(positive_number(spec.training, "per_device_eval_batch_size", 8))


def read_model(spec: JobSpec, config: Json, tracer: traced.Tracer, *, with_images: bool, on_gpu: bool) -> Model:
    labels = None
    if spec.task == "classification":
        labels = max(2, len(spec.data.get("labels") or _section(config, "id2label")))
    eager = _attention(spec) == "eager"
    half = _is_half(spec.training, on_gpu=on_gpu)
    model = traced.model_of(config, tracer, labels=labels, with_images=with_images, eager=eager, half=half)
    if model.has_encoder != (spec.task == "seq2seq"):
        raise NoEstimate(f"task: {spec.task} is not for a model of the architecture {model.architecture}")
    return model


def holds_whole_logits(task: str) -> bool:
    """TRL's trainers compute the logits a tile at a time, and transformers' own do not."""
    return task in _TASKS_WITHOUT_TRL


def read_training(spec: JobSpec, model: Model, config: Json, *, on_gpu: bool) -> Training:
    """How the spec trains the model, whose config.json is `config`."""
    arguments = spec.training
    adapter = _adapter(spec, model)
    uses_trl = spec.task not in _TASKS_WITHOUT_TRL
    half = _is_half(arguments, on_gpu=on_gpu)
    optimizer = str(arguments.get("optim") or "")
    loading = _section(arguments, "model_init_kwargs")
    loaded_bytes = None
    if half and adapter:  # otherwise the worker keeps float32 weights, whatever model.dtype says
        loaded_bytes = _dtype_bytes(spec.model["dtype"] or loading.get("dtype"), config)
    training = Training(
        model,
        batch_size=arguments["per_device_train_batch_size"],
        accumulation=arguments["gradient_accumulation_steps"],
        nodes=spec.train.nodes,
        ranks_per_node=spec.train.ranks_per_node,
        half=half,
        loaded_bytes=loaded_bytes,
        tf32=bool(arguments.get("tf32")),
        moment_bytes=_moment_bytes(optimizer),
        fused=optimizer != "adamw_torch" or "optimizer" in (spec.deepspeed or {}),
        adapter=adapter,
        quantized_bits=_quantized_bits(spec.model["quantization"]),
        checkpointing=_uses_checkpointing(arguments, default=uses_trl),
        attention=_attention(spec),
        whole_logits=holds_whole_logits(spec.task) or bool(spec.trainer.get("loss")),  # which is handed them
        pairs=spec.task == "dpo",
    )
    return _with_task(_with_sharding(training, spec), spec)


def _is_half(arguments: Json, *, on_gpu: bool) -> bool:
    return bool(arguments.get("bf16") or arguments.get("fp16") or (on_gpu and arguments.get("bf16") is None))


def _attention(spec: JobSpec) -> str | None:
    loading = _section(spec.training, "model_init_kwargs")
    name: str | None = spec.model["attn_implementation"] or loading.get("attn_implementation")
    return name


def _adapter(spec: JobSpec, model: Model) -> Adapter | None:
    if spec.model["lora"] is None:
        return None
    return adapters.from_lora(model, spec.model["lora"], new_tokens=bool(spec.model["special_tokens"]))


def _dtype_bytes(dtype: str | None, config: Json) -> int | None:
    if dtype == "auto":
        dtype = config.get("dtype") or config.get("torch_dtype")
    return _DTYPE_BYTES.get(str(dtype))


def _moment_bytes(optimizer: str) -> int | None:
    for word, size in _MOMENT_BYTES.items():
        if word in optimizer:
            return size
    return None


def _quantized_bits(quantization: str | Json | None) -> int | None:
    if not quantization:
        return None
    if quantization == "8bit" or (isinstance(quantization, dict) and quantization.get("load_in_8bit")):
        return 8
    return 4


def _uses_checkpointing(arguments: Json, *, default: bool) -> bool:
    for name in ("gradient_checkpointing", "activation_checkpointing"):
        if arguments.get(name) is not None:
            return bool(arguments[name])
    return default


def _with_sharding(training: Training, spec: JobSpec) -> Training:
    if spec.deepspeed is not None:
        return _with_deepspeed(training, _section(spec.deepspeed, "zero_optimization"))
    if spec.accelerate and spec.accelerate.get("distributed_type") == "FSDP":
        return _with_fsdp(training, _section(spec.accelerate, "fsdp_config"))
    return training


def _with_deepspeed(training: Training, zero: Json) -> Training:
    stage = zero.get("stage") or 0
    bucket = _DEEPSPEED_DEFAULT_BUCKET
    if "reduce_bucket_size" in zero:
        bucket = positive_number(zero, "reduce_bucket_size", 0)  # 0 for "auto"
    return training._replace(
        engine="deepspeed",
        stage=stage,
        offloads_optimizer=stage > 0 and (_offloads(zero, "offload_optimizer") or zero.get("cpu_offload") is True),
        offloads_weights=stage == 3 and _offloads(zero, "offload_param"),
        bucket=int(bucket) or None,
    )


def _offloads(zero: Json, name: str) -> bool:
    device = _section(zero, name).get("device")
    if device == "nvme":
        raise NoEstimate("jobctl does not estimate offloading to NVMe")
    return device == "cpu"


def _with_fsdp(training: Training, fsdp: Json) -> Training:
    offloads = bool(fsdp.get("fsdp_offload_params"))
    return training._replace(
        engine="fsdp",
        stage=_fsdp_stage(fsdp),
        offloads_optimizer=offloads,
        offloads_weights=offloads,
        checkpointing=training.checkpointing or bool(fsdp.get("fsdp_activation_checkpointing")),
    )


def _fsdp_stage(fsdp: Json) -> int:
    """The ZeRO stage that FSDP's strategy amounts to."""
    strategy = str(fsdp.get("fsdp_reshard_after_forward", fsdp.get("fsdp_sharding_strategy", True))).upper()
    if "HYBRID" in strategy:
        raise NoEstimate("jobctl does not estimate FSDP's hybrid sharding")
    if strategy in ("TRUE", "FULL_SHARD", "1"):
        return 3
    if strategy in ("NO_SHARD", "3"):
        return 0
    return 2


def _with_task(training: Training, spec: JobSpec) -> Training:
    if spec.task == "dpo":
        evaluates_in_job = spec.evaluating is not None and not spec.evaluating.in_own_job
        if spec.training.get("precompute_ref_log_probs") and not evaluates_in_job:
            return training._replace(reference="pass")
        return _with_reference(training)
    if spec.task == "grpo":
        return _with_grpo(training, spec.training)
    if spec.task == "iterative_sft":
        generation = _section(spec.iterative, "generation")
        return training._replace(
            generated=int(positive_number(generation, "max_new_tokens", DEFAULT_NEW_TOKENS)),
            generation_rows=evaluation_batch_size(spec),
        )
    return training


def _with_reference(training: Training) -> Training:
    if training.adapter:  # with the adapter off, the model is its own reference
        return training._replace(reference="pass")
    return training._replace(reference="copy")


def _with_grpo(training: Training, arguments: Json) -> Training:
    if positive_number(arguments, "beta", 0):
        training = _with_reference(training)
    rows = positive_number(arguments, "generation_batch_size", 0) / training.ranks
    if not rows:
        rows = training.batch_size * positive_number(arguments, "steps_per_generation", training.accumulation)
    uses_vllm = bool(arguments.get("use_vllm"))
    vllm_share = 0.0
    if uses_vllm and arguments.get("vllm_mode", "colocate") == "colocate":
        vllm_share = positive_number(arguments, "vllm_gpu_memory_utilization", _VLLM_DEFAULT_SHARE)
    return training._replace(
        generated=int(positive_number(arguments, "max_completion_length", _GRPO_DEFAULT_NEW_TOKENS)),
        generation_rows=math.ceil(rows),
        vllm=uses_vllm,
        vllm_share=vllm_share,
    )


def _section(mapping: Json, name: str) -> Json:
    section = mapping.get(name)
    if not isinstance(section, dict):
        return {}
    return section
