"""Settings of a built-in trainer that cannot go together."""

from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec import batch, deepspeed

TRAINERS_GENERATIONS = 8
_GENERATION_BATCH = ("num_generations", "generation_batch_size", "steps_per_generation")


def check(loaded: LoadedExperiment) -> None:
    experiment = loaded.experiment
    _check_model(loaded)
    _check_data(loaded)
    if experiment.data.streaming or experiment.task == "pretrain":
        _check_stream(loaded)
    if experiment.task == "grpo":
        _check_generation_batch(loaded)


def _shards_weights(loaded: LoadedExperiment) -> bool:
    is_fsdp = (loaded.inputs.accelerate or {}).get("distributed_type") == "FSDP"
    return is_fsdp or deepspeed.stage_of(loaded.inputs.deepspeed) == 3


def _check_model(loaded: LoadedExperiment) -> None:
    model = loaded.experiment.model
    task = loaded.experiment.task
    has_adapter = model.lora is not None

    def refuse(key: str, cause: str, remedy: str) -> None:
        if getattr(model, key):
            loaded.findings.add(("model", key), f"model.{key} is set, but {cause}", remedy)

    if has_adapter:
        refuse("from_scratch", "an adapter on random weights learns little", "remove model.lora")
    else:
        refuse("merge_lora", "there is no adapter to merge", "add model.lora, or remove it")
        refuse("quantization", "quantized weights cannot be trained", "add model.lora: {r: 16}, for QLoRA")
    if _shards_weights(loaded):
        refuse("quantization", "quantized weights are not sharded", "use deepspeed: zero2")
        refuse("unsloth", "Unsloth does not shard weights", "use deepspeed: none")
    unknown_to_unsloth = {
        "model.class": model.class_,
        "model.config": model.config,
        "model.attn_implementation": model.attn_implementation,
        "model.from_scratch": model.from_scratch,
        "training.model_init_kwargs": loaded.experiment.training.get("model_init_kwargs"),
    }
    for key, value in unknown_to_unsloth.items():
        if value:
            refuse("unsloth", f"Unsloth would not be given {key}", f"remove {key}, or model.unsloth")
    if task in ("seq2seq", "classification"):
        refuse("unsloth", f"Unsloth is not for task: {task}", "remove it")


def _check_data(loaded: LoadedExperiment) -> None:
    data = loaded.experiment.data
    task = loaded.experiment.task
    findings = loaded.findings
    if data.labels and task != "classification":
        findings.add(("data", "labels"), f"task: {task} does not use data.labels", "remove it")
    if data.layout and task in ("pretrain", "classification"):
        findings.add(("data", "layout"), f"task: {task} has no prompts to lay out", "remove it")
    if data.layout == "chat" and task == "seq2seq":
        findings.add(("data", "layout"), "task: seq2seq uses no chat template", "write plain or text")
    sorts_rows = loaded.experiment.training.get("train_sampling_strategy") in ("batch_rebalance", "group_by_length")
    if sorts_rows and task == "dpo":
        cause = "the trainer cannot sort the pairs of task: dpo by length"
        findings.add(("training", "train_sampling_strategy"), cause, "remove it")
    if data.long_rows and task == "pretrain":
        findings.add(("data", "long_rows"), "task: pretrain cuts its text into blocks, and loses none", "remove it")
    if data.long_rows and task == "grpo":
        findings.add(("data", "long_rows"), "task: grpo has no max_length", "drop long prompts in data.preprocess")


def _check_stream(loaded: LoadedExperiment) -> None:
    data = loaded.experiment.data
    task = loaded.experiment.task
    training = loaded.experiment.training
    findings = loaded.findings
    streaming = ("data", "streaming")
    has_steps = isinstance(training.get("max_steps"), int) and training["max_steps"] > 0
    if not (has_steps or training.get("num_train_epochs")):
        remedy = "set training.max_steps, or num_train_epochs to have the data counted first"
        findings.add(streaming if data.streaming else ("task",), "a stream has no end", remedy)
    if task == "iterative_sft":
        findings.add(streaming, "task: iterative_sft needs all the rows at hand", "remove data.streaming")
    elif training.get("precompute_ref_log_probs"):
        findings.add(streaming, "precompute_ref_log_probs needs all the rows at hand", "remove data.streaming")
    if task == "classification" and not data.labels:
        findings.add(streaming, "a stream's labels are not known ahead", "list them as data.labels")
    if data.holdout and data.holdout >= 1:
        findings.add(("data", "holdout"), "a stream's rows are not counted", "give a share, such as 0.001")
    if training.get("dataloader_num_workers"):
        cause = "a stream is read ahead by a thread of each rank, which knows its place in it"
        findings.add(("training", "dataloader_num_workers"), cause, "remove training.dataloader_num_workers")


def _check_generation_batch(loaded: LoadedExperiment) -> None:
    training = loaded.experiment.training
    for key in (batch.TOTAL, batch.ACCUMULATION, *_GENERATION_BATCH):
        if loaded.findings.has_problem("training", key) or not isinstance(training.get(key), int | None):
            return
    if not (training.get(batch.TOTAL) and training.get(batch.ACCUMULATION)):
        return
    rows_at_once = training[batch.TOTAL] // training[batch.ACCUMULATION]
    steps = training.get("steps_per_generation") or training[batch.ACCUMULATION]
    size = training.get("generation_batch_size") or rows_at_once * steps
    generations = training.get("num_generations") or TRAINERS_GENERATIONS
    if generations < 2 or size % generations:
        cause = f"a generation batch of {size} does not split into groups of {generations} generations, two or more"
        remedy = "make global_batch_size a multiple of num_generations"
        loaded.findings.add(("training", "num_generations"), cause, remedy)
