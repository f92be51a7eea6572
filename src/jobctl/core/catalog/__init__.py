"""The names that an experiment may use. Import strings keep the training stack off the login node."""

from __future__ import annotations

import re
from typing import NamedTuple


class Task(NamedTuple):
    summary: str
    implementation: str
    config_module: str
    config_class: str
    default_metrics: tuple[str, ...] = ("loss", "perplexity")
    own_arguments: tuple[str, ...] = ()  # under `training`, where the trainer has no name for them
    rewarded: bool = False


class Metric(NamedTuple):
    summary: str
    higher_is_better: bool
    tasks: tuple[str, ...]
    generates: bool = False
    package: str | None = None


class Function(NamedTuple):
    summary: str
    reference: str


SCRIPT_TASK = "script"
BATCH_LAUNCHER = "sbatch"  # the `launcher` of a `script` that is a batch script
GENERATE_TASK = "generate"
SCRIPT_SUMMARY = "your own program on every rank, or under torchrun or accelerate"

_SFT = ("trl.trainer.sft_config", "SFTConfig")
_LOADING = ("max_length", "model_init_kwargs")
# Of the trainer's arguments. A run's examples are made anew if one of these changes.
ARGUMENTS_THAT_SHAPE_TOKENS = (
    "max_length",
    "max_target_length",
    "truncation_mode",
    "packing",
    "packing_strategy",
    "shuffle_dataset",
    "seed",
    "eos_token",
    "pad_token",
    "completion_only_loss",
    "assistant_only_loss",
    "chat_template_path",
    "dataset_kwargs",
)
ARGUMENTS_THAT_SHAPE_ROWS = ("dataset_text_field", "chat_template_kwargs")

TASKS = {
    "sft": Task("supervised fine-tuning on text, completions, chats or images", "sft:Sft", *_SFT),
    "dpo": Task(
        "direct preference optimisation on chosen and rejected answers",
        "dpo:Dpo",
        "trl.trainer.dpo_config",
        "DPOConfig",
        ("loss", "reward_accuracy"),
    ),
    "grpo": Task(
        "reinforcement learning from weighted reward functions",
        "grpo:Grpo",
        "trl.trainer.grpo_config",
        "GRPOConfig",
        ("reward",),
        rewarded=True,
    ),
    "pretrain": Task("causal language modelling on an endless stream of token blocks", "pretrain:Pretrain", *_SFT),
    "seq2seq": Task(
        "an encoder-decoder model, from prompt to completion",
        "seq2seq:Seq2Seq",
        "transformers.training_args_seq2seq",
        "Seq2SeqTrainingArguments",
        own_arguments=(*_LOADING, "max_target_length"),
    ),
    "classification": Task(
        "one label for each text",
        "classification:Classification",
        "transformers.training_args",
        "TrainingArguments",
        ("loss", "accuracy", "f1"),
        _LOADING,
    ),
    "iterative_sft": Task(
        "rounds of generating, scoring, keeping the best and fine-tuning",
        "iterative_sft:IterativeSft",
        *_SFT,
        ("reward",),
        rewarded=True,
    ),
    GENERATE_TASK: Task("answers a file of prompts, or predicts its labels", "", "", "", ()),
}
TRAINING_TASKS = {name: task for name, task in TASKS.items() if name != GENERATE_TASK}

_BY_TOKEN = ("sft", "pretrain", "seq2seq")
_WRITING = ("sft", "dpo", "grpo", "seq2seq", "iterative_sft")
METRICS = {
    "loss": Metric("the mean loss, by token, pair or row", False, (*_BY_TOKEN, "dpo", "classification")),
    "perplexity": Metric("the exponential of the loss by token", False, _BY_TOKEN),
    "accuracy": Metric("the share of labels, or of next tokens, that are right", True, (*_BY_TOKEN, "classification")),
    "f1": Metric("macro F1 over labels, or F1 of the generated words", True, (*_WRITING, "classification"), True),
    "exact_match": Metric("the share of generations that equal the reference", True, _WRITING, True),
    "bleu": Metric("corpus BLEU by sacrebleu, from 0 to 100", True, _WRITING, True, "sacrebleu"),
    "rouge1": Metric("ROUGE-1 F-measure, in any script", True, _WRITING, True, "rouge_score"),
    "rouge2": Metric("ROUGE-2 F-measure, in any script", True, _WRITING, True, "rouge_score"),
    "rougeL": Metric("ROUGE-L F-measure, in any script", True, _WRITING, True, "rouge_score"),
    "reward_accuracy": Metric("the share of pairs whose chosen answer has the higher DPO reward", True, ("dpo",)),
    "reward": Metric("the mean weighted reward of the generations", True, _WRITING, True),
}
METRIC_GROUPS = {"rouge": ("rouge1", "rouge2", "rougeL")}


def _built_in(module: str, **summaries: str) -> dict[str, Function]:
    return {name: Function(summary, f"{module}:{name}") for name, summary in summaries.items()}


REWARDS = _built_in(
    "jobctl.scores.rewards",
    exact_match="1 if the completion equals the row's answer",
    contains="1 if the completion holds the row's answer, or `text`",
    word_f1="F1 of the completion's words against the row's answer",
    number_match="1 if the completion's last number equals the answer's",
    regex="1 if `pattern` is found in the completion",
    think_format="1 for <think>…</think> followed by an answer",
    length="0 at `target` tokens, and falling with the distance from it",
)

PREPROCESS = _built_in(
    "jobctl.records.preprocess",
    join="its arguments, with `sep` (a space) between those that are not empty",
    format="a template with {} or {name}, filled in",
    clean="without control characters, runs of spaces or blank ends, in Unicode's NFC",
    strip="without white space at its ends",
    strip_html="without tags, and with entities decoded",
    lower="in lower case",
    replace="with each match of a regular expression replaced",
    truncate="its first so many characters",
    get="an item of a list or mapping",
    chat="a conversation from alternating user and assistant texts",
)

GPU_MODELS = ("v100-16", "v100-32", "a100-40", "a100-80", "h100", "h200")

DEEPSPEED_PRESETS = {
    "zero1": "shards the optimizer",
    "zero2": "shards the optimizer and the gradients",
    "zero3": "shards the optimizer, the gradients and the weights",
    "zero1_offload": "zero1, with the optimizer in host memory",
    "zero2_offload": "zero2, with the optimizer in host memory",
    "zero3_offload": "zero3, with the optimizer and the weights in host memory",
}


def input_key(task: str | None) -> str:
    """The key under `data` that names what the task works through."""
    if task == GENERATE_TASK:
        return "prompts"
    return "train"


def higher_is_better(name: str) -> bool:
    """For a score that jobctl does not compute, by what its name suggests."""
    metric = name.rpartition("/")[2]
    if metric in METRICS:
        return METRICS[metric].higher_is_better
    words = set(re.split(r"[\W_]+", metric.lower()))
    return not words & {"loss", "perplexity", "ppl", "error", "bits", "wer", "cer", "ter", "mse", "rmse", "mae"}
