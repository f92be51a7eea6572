"""The rest of a recipe is the trainer's arguments, by the names and defaults of the library that it was written for."""

from typing import Annotated, Any

from pydantic import AfterValidator

from jobctl.core.catalog import TASKS
from jobctl.core.errors import closest_name
from jobctl.login.config.document import passed_through, typed
from jobctl.login.config.validation import Invalid
from jobctl.login.config.values import Number, one_of
from jobctl.login.jobspec import schedule
from jobctl.login.recipes.draft import Draft
from jobctl.login.recipes.origin import HANDBOOK, OPEN_R1, TRL

_RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "max_seq_length": "max_length",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "preprocessing_num_workers": "dataset_num_proc",
    "text_column": "dataset_text_field",
    "use_liger": "use_liger_kernel",
    "use_liger_loss": "use_liger_kernel",
}
_RESPELLED: dict[tuple[str, Any], Any] = {("packing_strategy", "ffd"): "bfd", ("top_k", None): 0}
_UNNEEDED = {
    **dict.fromkeys(("overwrite_output_dir", "logging_dir"), "each run has a folder of its own"),
    **dict.fromkeys(("do_train", "do_eval", "do_predict"), "jobctl trains, and evaluates if there is data for it"),
    "save_safetensors": "weights are always saved as safetensors",
    "local_rank": "jobctl starts the ranks",
}
_LOST = {
    "max_prompt_length": "TRL no longer shortens prompts",
    "benchmarks": "name them under evaluation.lm_eval or evaluation.commands",
    "hub_model_revision": "training.hub_revision names the branch that the final model is pushed to",
    "callbacks": "name your own under trainer.callbacks",
}
# Where the defaults of open-r1's TRL 0.18, and of the handbook's 0.19, train otherwise than today's.
_DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {
    (HANDBOOK, "dpo"): {"truncation_mode": "keep_end"},
    (OPEN_R1, "sft"): {"average_tokens_across_devices": False},
    (OPEN_R1, "grpo"): {
        "beta": 0.04,
        "loss_type": "bnpo",
        "max_completion_length": 256,
        "use_bias_correction_kl": False,
    },
}
_DEFAULTS_BESIDE_A_MIXER: dict[str, dict[str, Any]] = {"sft": {"packing": True}, "dpo": {"optim": "rmsprop"}}
_STRATEGIES = {"eval_strategy": ("no", "steps", "epoch"), "save_strategy": ("no", "steps", "epoch", "best")}
_METRICS = {"rewards/accuracies": "reward_accuracy"}
_YAML_1_1 = {"yes": True, "on": True, "no": False, "off": False}


def convert(draft: Draft) -> None:
    recipe = draft.recipe
    for key, reason in _UNNEEDED.items():
        recipe.unneeded(key, reason)
    _convert_vllm(draft)
    for key in sorted(recipe.open_keys(), key=lambda key: key in _RENAMED):  # an older name counted over the newer
        if key != "warmup_ratio":
            _convert_argument(draft, key)
    _convert_warm_up(draft)
    _convert_intervals(draft)
    _convert_best_metric(draft)
    _add_old_defaults(draft)
    if draft.get("training.use_liger_kernel") and draft.installed.lacks("liger_kernel"):
        reason = "Liger is not installed, so a step takes more memory; pip install 'jobctl[liger]' and import again"
        _withdraw(draft, "use_liger_kernel", reason, lost=True)
    if draft.get("data.streaming"):
        _withdraw(draft, "dataloader_num_workers", "a stream is read ahead by a thread of each rank")
    if draft.get("training.push_to_hub") and draft.get("training.hub_strategy") not in (None, "end"):
        _withdraw(draft, "hub_strategy", "jobctl pushes only the final model", lost=True)
    template = draft.get("training.chat_template_path")
    if template:
        draft.set("training.chat_template_path", draft.hub_or_path(str(template)))


def _convert_argument(draft: Draft, key: str) -> None:
    recipe = draft.recipe
    name = _RENAMED.get(key, key)  # today's
    annotation = (draft.arguments or {}).get(name, "")
    value = recipe.get(key, _type_of_argument(name, annotation))
    if name == "group_by_length" and value:
        name = "train_sampling_strategy"
        value = "group_by_length"

    is_unknown = "." in name or (draft.arguments is not None and name not in draft.arguments)
    if name in _LOST or is_unknown:
        if value not in (None, "", [], {}):
            recipe.lost(key, _LOST.get(name) or _no_such_argument(draft, name))
        return
    reason = schedule.why_refused(name, value)
    if reason:
        recipe.lost(key, f"it conflicts with what jobctl does itself: {reason}")
        return
    if name != key and draft.get(f"training.{name}") not in (None, value):
        recipe.unneeded(name, f"{key} counts instead, as it did there")
    recipe.carried(key, f"training.{name}")
    if value is None or isinstance(value, str):
        value = _RESPELLED.get((name, value), value)
    draft.set(f"training.{name}", value)


def _no_such_argument(draft: Draft, name: str) -> str:
    reason = f"{TASKS[draft.task].config_class} has no such argument"
    meant = closest_name(name, draft.arguments or ())
    if meant:
        reason += f"; did you mean {meant}?"
    return reason


def _type_of_argument(name: str, annotation: str) -> Any:
    """The type that reads a value as TRL does: by YAML 1.1, after which argparse makes a text the argument's type."""
    types = {part.strip() for part in annotation.split("|")} - {"None"}
    if types == {"bool"}:
        return bool
    if types <= {"int", "float"}:
        return Annotated[str, AfterValidator(lambda text: _parse_number(text, allows_fraction="float" in types))]
    if name in _STRATEGIES:
        return Annotated[str, one_of(*_STRATEGIES[name])]
    if name.endswith("_strategy"):
        return str
    return Annotated[Any, AfterValidator(lambda written: passed_through(written, _typed_by_yaml_1_1))]


def _typed_by_yaml_1_1(text: str) -> Any:
    return _YAML_1_1.get(text.lower(), typed(text))


def _parse_number(text: str, *, allows_fraction: bool) -> Any:
    text = text.replace("_", "")
    value = typed(text)
    if type(value) is int or (allows_fraction and type(value) is float):
        return value
    expected = "a number" if allows_fraction else "a whole number"
    raise Invalid(f"must be {expected}, not {text!r}", "write it without units or commas")


def _withdraw(draft: Draft, name: str, reason: str, *, lost: bool = False) -> None:
    """Takes an argument out of the experiment again, as lost or else as not needed."""
    if name not in draft.experiment["training"]:
        return
    del draft.experiment["training"][name]
    older_names = [old for old, new in _RENAMED.items() if new == name]
    for key in (name, *older_names):
        if lost:
            draft.recipe.lost(key, reason)
        else:
            draft.recipe.unneeded(key, reason)


def _convert_warm_up(draft: Draft) -> None:
    share = draft.recipe.take("warmup_ratio", "training.warmup_steps", Number)
    if share is not None and not 0 <= share < 1:
        draft.recipe.refuse("warmup_ratio", f"cannot be {share:g}", "give a share of the run below 1")
    elif draft.get("training.warmup_steps"):
        draft.recipe.unneeded("warmup_ratio", "warmup_steps counts instead, as it did there")
    elif share:
        draft.set("training.warmup_steps", share)


def _convert_intervals(draft: Draft) -> None:
    if draft.get("training.save_strategy") == "best":
        draft.recipe.changed("save_strategy", None, "jobctl saves at each evaluation, and always keeps the best")
        del draft.experiment["training"]["save_strategy"]
    # The trainer heeds a number of steps only under its strategy, where jobctl always does.
    for action, default in (("save", "steps"), ("eval", "no")):
        if (draft.get(f"training.{action}_strategy") or default) != "steps":
            _withdraw(draft, f"{action}_steps", f"{action}_strategy is not steps")
    if not (draft.get("data.eval") or draft.get("data.holdout")):
        for name in ("eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end"):
            if draft.get(f"training.{name}") not in (None, False, "no"):
                _withdraw(draft, name, "the recipe has no data to evaluate on", lost=True)
    elif draft.get("training.eval_strategy") is None:
        draft.add("training.eval_strategy", "no", "the trainer's default; jobctl then evaluates only at the end")


def _convert_best_metric(draft: Draft) -> None:
    written = draft.get("training.metric_for_best_model")
    if not written:
        return
    metric = str(written).removeprefix("eval_")
    metric = _METRICS.get(metric, metric)
    task_metrics = TASKS[draft.task].default_metrics
    if metric in task_metrics:
        draft.set("training.metric_for_best_model", metric)
        return
    for name in ("metric_for_best_model", "greater_is_better"):
        _withdraw(draft, name, f"the best is chosen by {task_metrics[0]}, unless you set evaluation.best", lost=True)


def _convert_vllm(draft: Draft) -> None:
    recipe = draft.recipe
    if not recipe.get("use_vllm", bool):
        return
    vllm_keys = [key for key in recipe.open_keys() if key.startswith(("use_vllm", "vllm_"))]
    default_mode = "server" if draft.project == OPEN_R1 else "colocate"
    mode = recipe.get("vllm_mode", default=default_mode)
    if draft.installed.lacks("vllm"):
        for key in vllm_keys:
            recipe.lost(key, "vLLM is not installed, so transformers generates, which is slower")
        return
    names_a_server = "vllm_server_host" in vllm_keys or "vllm_server_base_url" in vllm_keys
    if mode == "server" and not names_a_server:
        draft.set("training.use_vllm", True)
        draft.set("training.vllm_mode", "colocate")
        for key in ("use_vllm", "vllm_mode"):
            recipe.changed(key, "training.vllm_mode", "jobctl starts no vLLM server, so vLLM shares the training GPUs")


def _add_old_defaults(draft: Draft) -> None:
    recipe = draft.recipe
    if draft.project == TRL:
        if "torch_dtype" in recipe:
            draft.notes.append(
                "torch_dtype is an older TRL's key, but what the recipe leaves out gets today's defaults"
            )
        return
    for name, value in _old_defaults(draft).items():
        is_unset = recipe.node(name) is None and name not in draft.experiment["training"]
        if is_unset and (draft.arguments is None or name in draft.arguments):
            draft.add(f"training.{name}", value, "the default when the recipe was written")
    if draft.task != "sft" and recipe.node("max_prompt_length") is None:
        draft.notes.append("the recipe's TRL cut prompts to their last 512 tokens by default, which today's does not")


def _old_defaults(draft: Draft) -> dict[str, Any]:
    """The defaults of the recipe's own TRL, where they differ from today's."""
    recipe = draft.recipe
    has_mixer = "dataset_mixer" in recipe
    defaults = _DEFAULTS.get((draft.project, draft.task), {}).copy()
    if has_mixer:
        defaults |= _DEFAULTS_BESIDE_A_MIXER.get(draft.task, {})
    if "activation_checkpointing" not in recipe:
        defaults["gradient_checkpointing"] = False
    packs = recipe.get("packing", bool, defaults.get("packing"))
    if packs and (has_mixer or draft.project == OPEN_R1):
        defaults["packing_strategy"] = "wrapped"
    if draft.get("training.use_vllm"):
        defaults["vllm_importance_sampling_correction"] = False
    return defaults
