"""JobSpec → Training, with the defaults that the worker and the trainers would fill in."""

import math
from typing import Any

from jobctl.core.store.files import Json
from jobctl.core.store.spec import JobSpec
from jobctl.login.estimate import NoEstimate, adapters, architectures
from jobctl.login.estimate.training import Training

NEW_TOKENS = 256  # where jobctl itself generates
_GRPOS_NEW_TOKENS, _VLLMS_SHARE = 512, 0.3
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# Bytes for each weight, by a word in the optimizer's name. The first that fits counts.
_MOMENT_BYTES = {
    "lion_8bit": 1, "lion": 4, "ademamix_8bit": 3, "ademamix": 12, "4bit": 1, "8bit": 2, "adafactor": 0, "sgd": 0,
    "rmsprop": 4, "adagrad": 4,
}  # fmt: skip


def number(given: Json, name: str, default: float) -> float:
    """Under --no-check, nothing has looked at these values yet."""
    value = given.get(name)
    return value if isinstance(value, int | float) and math.isfinite(value) and value > 0 else default


def training_of(spec: JobSpec, config: Json, *, on_gpu: bool) -> Training:
    given, settings, by_trl = spec.training, spec.model, spec.task not in ("seq2seq", "classification")
    labels = (
        max(2, len(spec.data.get("labels") or _section(config, "id2label"))) if spec.task == "classification" else None
    )
    model = architectures.read(config, labels)
    if model.has_encoder != (spec.task == "seq2seq"):
        raise NoEstimate(f"task: {spec.task} is not for a model of the architecture {model.architecture}")
    lora, loading = settings["lora"], _section(given, "model_init_kwargs")
    adapter = None if lora is None else adapters.of(model, lora, new_tokens=bool(settings["special_tokens"]))
    quantization, optimizer = settings["quantization"], str(given.get("optim") or "")
    eight_bits = quantization.get("load_in_8bit") if isinstance(quantization, dict) else quantization == "8bit"
    chosen = (given.get(name) for name in ("gradient_checkpointing", "activation_checkpointing"))
    dtype = settings["dtype"] or loading.get("dtype")
    stored_dtype = config.get("dtype") or config.get("torch_dtype")
    training = Training(
        model,
        batch_size=given["per_device_train_batch_size"],
        accumulation=given["gradient_accumulation_steps"],
        nodes=spec.train.nodes,
        ranks_per_node=spec.train.ranks_per_node,
        half=bool(given.get("bf16") or given.get("fp16") or (on_gpu and given.get("bf16") is None)),
        loaded_bytes=_DTYPE_BYTES.get(str(stored_dtype if dtype == "auto" else dtype)),
        tf32=bool(given.get("tf32")),
        moment_bytes=next((size for word, size in _MOMENT_BYTES.items() if word in optimizer), None),
        fused=optimizer != "adamw_torch" or "optimizer" in (spec.deepspeed or {}),
        adapter=adapter,
        quantized_bits=(8 if eight_bits else 4) if quantization else None,
        checkpointing=bool(next((each for each in chosen if each is not None), by_trl)),
        attention=settings["attn_implementation"] or loading.get("attn_implementation"),
        whole_logits=not by_trl,
        pairs=spec.task == "dpo",
    )
    training = _sharded(training, spec)
    if not (training.half and adapter):  # the worker keeps float32 weights, whatever model.dtype says
        training = training._replace(loaded_bytes=None)
    return _with_task(training._replace(has_float32_adapter=True), spec)


def _sharded(training: Training, spec: JobSpec) -> Training:
    if spec.deepspeed is not None:
        zero = _section(spec.deepspeed, "zero_optimization")
        stage = zero.get("stage") or 0

        def offloads(name: str) -> bool:
            if (device := _section(zero, name).get("device")) == "nvme":
                raise NoEstimate("jobctl does not estimate offloading to NVMe")
            return device == "cpu"

        return training._replace(
            engine="deepspeed",
            stage=stage,
            offloads_optimizer=stage > 0 and (offloads("offload_optimizer") or zero.get("cpu_offload") is True),
            offloads_weights=stage == 3 and offloads("offload_param"),
            bucket=int(number(zero, "reduce_bucket_size", 0 if "reduce_bucket_size" in zero else 5e8)) or None,
        )
    if (spec.accelerate or {}).get("distributed_type") != "FSDP":
        return training
    fsdp = _section(spec.accelerate or {}, "fsdp_config")
    strategy = str(fsdp.get("fsdp_reshard_after_forward", fsdp.get("fsdp_sharding_strategy", True))).upper()
    if "HYBRID" in strategy:
        raise NoEstimate("jobctl does not estimate FSDP's hybrid sharding")
    stage = 3 if strategy in ("TRUE", "FULL_SHARD", "1") else 0 if strategy in ("NO_SHARD", "3") else 2
    offloaded = bool(fsdp.get("fsdp_offload_params"))
    return training._replace(
        engine="fsdp",
        stage=stage,
        offloads_optimizer=offloaded,
        offloads_weights=offloaded,
        checkpointing=training.checkpointing or bool(fsdp.get("fsdp_activation_checkpointing")),
    )


def _with_task(training: Training, spec: JobSpec) -> Training:
    given = spec.training
    reference = "pass" if training.adapter else "copy"  # with the adapter off, the model is its own reference
    if spec.task == "dpo":
        in_job = spec.evaluating is not None and not spec.evaluating.in_own_job
        return training._replace(
            reference="pass" if given.get("precompute_ref_log_probs") and not in_job else reference
        )
    if spec.task == "grpo":
        vllm, rows = given.get("use_vllm"), training.batch_size
        batch = number(given, "generation_batch_size", 0) / training.ranks
        beside = vllm and given.get("vllm_mode", "colocate") == "colocate"
        return training._replace(
            reference=reference if number(given, "beta", 0) else None,
            generated=int(number(given, "max_completion_length", _GRPOS_NEW_TOKENS)),
            generation_rows=math.ceil(batch or rows * number(given, "steps_per_generation", training.accumulation)),
            vllm=bool(vllm),
            vllm_share=number(given, "vllm_gpu_memory_utilization", _VLLMS_SHARE) if beside else 0,
        )
    if spec.task == "iterative_sft":
        return training._replace(
            generated=int(number(_section(spec.iterative, "generation"), "max_new_tokens", NEW_TOKENS)),
            generation_rows=evaluation_batch_size(spec),
        )
    return training


def evaluation_batch_size(spec: JobSpec) -> int:
    return math.ceil(number(spec.training, "per_device_eval_batch_size", 8))


def _section(mapping: Json, name: str) -> Json:
    found: Any = mapping.get(name)
    return found if isinstance(found, dict) else {}
