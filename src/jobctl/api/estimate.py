"""What a model needs, without an experiment."""

import json
import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from jobctl.core.errors import refuse, suggest
from jobctl.core.hub import Denied, Hub, Unanswered
from jobctl.core.store import homes
from jobctl.core.store.files import Json
from jobctl.login.checks.job_python import JobPython
from jobctl.login.checks.tracing import CachedTracer
from jobctl.login.config.load import load_profile
from jobctl.login.config.profile_schema import GpuType, Profile
from jobctl.login.estimate import NoEstimate, adapters, arguments, gpus, remarks, search, speed, table, traced
from jobctl.login.estimate.gpus import Gpu
from jobctl.login.estimate.model import Model
from jobctl.login.estimate.run import as_json
from jobctl.login.estimate.training import PRESETS, Batch, Training

_TASKS = ("sft", "pretrain", "dpo", "seq2seq", "classification")
_QUANTIZATIONS = {"4bit": 4, "8bit": 8}
_ATTENTIONS = ("sdpa", "flash", "eager")
_LOGITS = ("tiled", "whole")
_LENGTH = 2048
_SEQ2SEQ_LENGTH = 512
_TARGET_LENGTH = 128
_TOKENS = 1e8
_NODE_SIZE = 8


def estimate_model(
    model: str | os.PathLike[str],
    *,
    task: str | None = None,
    gpu: str | None = None,
    gpus: Sequence[int] = (),
    gpus_per_node: int | None = None,
    length: int | None = None,
    target_length: int | None = None,
    tokens: float | None = None,
    rows: int | None = None,
    epochs: float = 1,
    batch_size: int | None = None,
    global_batch_size: int = 128,
    deepspeed: str | None = None,
    checkpointing: bool | None = None,
    lora: int | None = None,
    lora_dropout: float = 0,
    quantization: str | None = None,
    attention: str | None = None,
    logits: str | None = None,
    revision: str | None = None,
    cluster: str | None = None,
) -> Json:
    """One row for each number of GPUs. What is not given of batch size, sharding and checkpointing is chosen."""
    amounts = {
        "gpus": min(gpus, default=None), "gpus-per-node": gpus_per_node, "length": length, "tokens": tokens,
        "target-length": target_length, "rows": rows, "epochs": epochs, "batch-size": batch_size, "lora": lora,
        "global-batch-size": global_batch_size,
    }  # fmt: skip
    for name, amount in amounts.items():
        if amount is not None and not 0 < amount < 1e16:
            raise refuse(f"--{name} cannot be {amount}", "give a number above 0")
    _check_choices(task=task, deepspeed=deepspeed, quantization=quantization, attention=attention, logits=logits)
    _check_adapter(lora, lora_dropout, quantization, deepspeed)
    if tokens and rows:
        raise refuse("--tokens and --rows both give the size of the data", "leave one out")
    profile = load_profile(cluster, Path.cwd())
    gpu = gpu or profile.resources.gpu_type
    entry = profile.gpu_type(gpu)
    device = _gpu(gpu, entry)
    shape = _shape(_config(os.fspath(model), revision, profile), profile, gpu, task, attention)
    training = _training(shape, task, lora, lora_dropout)
    training = training._replace(quantized_bits=_QUANTIZATIONS.get(quantization or ""), attention=attention)
    if logits:
        training = training._replace(whole_logits=logits == "whole")
    longest = _longest_row(training, length)
    batch = Batch(longest)
    if shape.has_encoder:
        batch = Batch(target_length or _TARGET_LENGTH, longest)
    node_size = gpus_per_node or entry.resources.gpus_per_node or profile.resources.gpus_per_node or _NODE_SIZE
    for count in gpus:
        if count > node_size and count % node_size:
            raise refuse(f"{count} GPUs are not whole nodes of {node_size}", "change --gpus or --gpus-per-node")
    if rows:
        tokens = rows * sum(batch) * (1 + training.pairs)
    work = epochs * (tokens or _TOKENS)
    network_gbit = profile.network_gbit or speed.NETWORK_GBIT
    question = table.Question(
        training, batch, work, device, node_size, network_gbit, global_batch_size, batch_size, deepspeed, checkpointing
    )
    return {
        "model": os.fspath(model),
        "architecture": shape.architecture,
        "parameters": shape.parameters,
        "trained_parameters": training.trained,
        "gpu": device.name,
        "gpu_capacity_gib": device.memory_gib,  # of the smaller kind, where the name fits two
        "length": longest,
        "target_length": batch.length if shape.has_encoder else None,
        "tokens": math.ceil(work),
        "gpus_per_node": node_size,
        "network_gbit": network_gbit,
        "assumptions": [*_method_assumptions(training), *remarks.model_assumptions(shape)],
        "warnings": remarks.stored_form_warnings(shape),
        "rows": as_json([table.row(question, count) for count in gpus or _counts(node_size)]),
    }


def _check_choices(**choices: str | None) -> None:
    known: dict[str, Collection[str]] = {
        "task": _TASKS,
        "deepspeed": PRESETS,
        "quantization": _QUANTIZATIONS,
        "attention": _ATTENTIONS,
        "logits": _LOGITS,
    }
    task = choices["task"]
    if task in ("grpo", "iterative_sft"):
        raise refuse(f"the cost of {task} depends on what it generates", "write the experiment and run `jobctl plan`")
    for name, value in choices.items():
        if value is not None and value not in known[name]:
            raise refuse(f"--{name} cannot be {value!r}", suggest(value, known[name]))


def _check_adapter(lora: int | None, dropout: float, quantization: str | None, deepspeed: str | None) -> None:
    if not 0 <= dropout < 1:
        raise refuse(f"--lora-dropout cannot be {dropout}", "give a share below 1, such as 0.05")
    if dropout and not lora:
        raise refuse("--lora-dropout is for an adapter", "add --lora 16")
    if quantization and not lora:
        raise refuse("quantized weights cannot be trained", "add --lora 16, for QLoRA")
    if quantization and "3" in (deepspeed or ""):
        raise refuse("quantized weights are not sharded", "use --deepspeed zero2")


def _longest_row(training: Training, length: int | None) -> int:
    model = training.model
    if length and model.positions and length > model.positions:
        raise refuse(f"--length is {length}, but the model has {model.positions} positions", "lower it")
    usual = _SEQ2SEQ_LENGTH if model.has_encoder else _LENGTH
    return length or min(usual, model.positions or usual)


def _config(model: str, revision: str | None, profile: Profile) -> Json:
    home = homes.home_for(profile.home)
    name = model
    path = os.path.expanduser(model)
    if os.path.exists(path) or model.startswith(("/", ".", "~")) or model.endswith(".json"):
        name = os.path.abspath(path)
    instead = "or give the path of a folder that holds its config.json"
    try:
        hub = Hub(os.environ, home / "cache" if home.is_dir() else None)
        content = hub.read(name, revision, "config.json")
    except Denied as error:
        remedy = "check its name and HF_TOKEN"
        if error.code == "GatedRepo":
            remedy = "accept its licence and export HF_TOKEN"
        raise refuse(f"the hub does not give out {model} ({error.code})", f"{remedy}, {instead}") from None
    except Unanswered as error:
        raise refuse(f"the config of {model} cannot be fetched: {error}", f"try again, {instead}") from None
    if content is None:
        raise refuse(f"{model} has no config.json", "give a model on the hub, a model's folder, or a config.json")
    try:
        config = json.loads(content)
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise refuse(f"the config of {model} is not a JSON object", "give the config.json that transformers wrote")
    return config


def _shape(config: Json, profile: Profile, gpu: str | None, task: str | None, attention: str | None) -> Model:
    home = homes.home_for(profile.home)
    tracer = CachedTracer(JobPython.from_profile(profile, gpu, home), home)
    classifies = task == "classification" or (task is None and "bert" in str(config.get("model_type")))
    try:
        model = traced.model_of(config, tracer, labels=2 if classifies else None, eager=attention == "eager")
    except NoEstimate as error:
        remedy = "check that the job's Python can load this model, or estimate a model of a similar size"
        raise refuse(f"no estimate: {error}", remedy) from None
    if task and model.has_encoder != (task == "seq2seq"):
        raise refuse(f"--task {task} is not for a model of the architecture {model.architecture}", "leave --task out")
    return model


def _training(model: Model, task: str | None, lora: int | None, lora_dropout: float) -> Training:
    adapter = None
    if lora:
        try:
            adapter = adapters.from_lora(model, search.LORA | {"r": lora, "lora_dropout": lora_dropout})
        except NoEstimate as error:
            raise refuse(f"no estimate: {error}", "leave --lora out") from None
    reference = None
    if task == "dpo":
        reference = "pass" if adapter else "copy"
    if model.has_encoder:
        task = "seq2seq"
    whole_logits = arguments.holds_whole_logits(task or "sft")
    return Training(model, adapter=adapter, whole_logits=whole_logits, pairs=task == "dpo", reference=reference)


def _method_assumptions(training: Training) -> list[str]:
    if training.whole_logits or training.model.labels:
        return []
    return ["logits are computed in tiles; --logits whole is for a trainer that holds them all"]


def _gpu(name: str | None, entry: GpuType) -> Gpu:
    if not name:
        return gpus.KNOWN["a100-80"]
    gpu = gpus.described(name, entry)
    if gpu is None:
        known = ", ".join(gpus.KNOWN)
        remedy = f"choose --gpu from {known}, or give its memory_gib and tflops in the profile's gpu_types"
        raise refuse(f"jobctl does not know the GPU {name}", remedy)
    return gpu


def _counts(node_size: int) -> list[int]:
    within = [count for count in (1, 2, 4, 8) if count < node_size]
    return [*within, *(node_size * nodes for nodes in (1, 2, 4, 8, 16) if nodes == 1 or node_size * nodes <= 64)]
