"""The rest of a recipe is the trainer's arguments, by the names and defaults of the library that it was written for."""

import re
from typing import Any

from jobctl.core.catalog import TASKS
from jobctl.core.errors import suggest
from jobctl.login.config import readers, values
from jobctl.login.config.document import KeyPath, Node, typed
from jobctl.login.config.findings import Findings
from jobctl.login.config.readers import Invalid, boolean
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
    _generation(draft)
    for key in sorted(recipe.open_keys(), key=_RENAMED.__contains__):  # an older name counted over the newer
        if key != "warmup_ratio":
            _argument(draft, key, _RENAMED.get(key, key))
    _warm_up(draft)
    _intervals(draft)
    _best(draft)
    _defaults(draft)
    if draft.get("training.use_liger_kernel") and draft.installed.lacks("liger_kernel"):
        reason = "Liger is not installed, so a step takes more memory; pip install 'jobctl[liger]' and import again"
        _withdraw(draft, "use_liger_kernel", reason, lost=True)
    if draft.get("data.streaming"):
        _withdraw(draft, "dataloader_num_workers", "a stream is read ahead by a thread of each rank")
    if draft.get("training.push_to_hub") and draft.get("training.hub_strategy") not in (None, "end"):
        _withdraw(draft, "hub_strategy", "jobctl pushes only the final model", lost=True)
    if template := draft.get("training.chat_template_path"):
        draft.set("training.chat_template_path", draft.hub_or_path(str(template)))


def _argument(draft: Draft, key: str, name: str) -> None:
    recipe, known = draft.recipe, draft.arguments
    annotation = (known or {}).get(name, "")
    value = recipe.get(key, lambda *place: _value(name, annotation, *place))
    if name == "group_by_length" and value:
        name, value = "train_sampling_strategy", "group_by_length"
    if name in _LOST or (known is not None and name not in known) or "." in name:
        hint = suggest(name, known or ())
        gone = f"{TASKS[draft.task].config_class} has no such argument" + (f"; {hint}" if hint.endswith("?") else "")
        if value or value is False or value == 0:
            recipe.lost(key, _LOST.get(name, gone))
    elif remedy := _conflict(name, value, recipe.findings.root):
        recipe.lost(key, f"it conflicts with what jobctl does itself: {remedy.removeprefix('remove it; ')}")
    else:
        if name != key and draft.get(f"training.{name}") not in (None, value):
            recipe.unneeded(name, f"{key} counts instead, as it did there")
        recipe.carried(key, f"training.{name}")
        is_plain = isinstance(value, str | None)
        draft.set(f"training.{name}", _RESPELLED.get((name, value), value) if is_plain else value)


def _value(name: str, annotation: str, node: Node, path: KeyPath, findings: Findings) -> Any:
    """As TRL reads it: by YAML 1.1, after which argparse makes a text the argument's type."""
    kinds = {part.strip() for part in annotation.split("|")} - {"None"}
    if kinds == {"bool"}:
        return boolean(node, path, findings)
    if kinds <= {"int", "float"}:
        number = typed(written := readers.text(node, path, findings).replace("_", ""))
        if type(number) not in ((int, float) if "float" in kinds else (int,)):
            what = "a number" if "float" in kinds else "a whole number"
            raise Invalid(f"must be {what}, not {written!r}", "write it without units or commas")
        return number
    if name in _STRATEGIES:
        return readers.one_of(*_STRATEGIES[name])(node, path, findings)
    if name.endswith("_strategy"):
        return readers.text(node, path, findings)
    return readers.passed_through(node, lambda text: _YAML_1_1.get(text.lower(), typed(text)))


def _conflict(name: str, value: Any, root: Node) -> str | None:
    findings = Findings(root, [], [])
    schedule.for_trainer({name: value}, findings)
    return next((problem.remedy for problem in findings.problems), None)


def _withdraw(draft: Draft, name: str, reason: str, *, lost: bool = False) -> None:
    if name in draft.experiment["training"]:
        del draft.experiment["training"][name]
        for key in (name, *(old for old, new in _RENAMED.items() if new == name)):
            (draft.recipe.lost if lost else draft.recipe.unneeded)(key, reason)


def _warm_up(draft: Draft) -> None:
    share = draft.recipe.take("warmup_ratio", "training.warmup_steps", readers.scalar(values.number, "a number"))
    if share is not None and not 0 <= share < 1:
        draft.recipe.refuse("warmup_ratio", f"cannot be {share:g}", "give a share of the run below 1")
    elif draft.get("training.warmup_steps"):
        draft.recipe.unneeded("warmup_ratio", "warmup_steps counts instead, as it did there")
    elif share:
        draft.set("training.warmup_steps", share)


def _intervals(draft: Draft) -> None:
    """The trainer heeds a number of steps only under its strategy, where jobctl always does."""
    if draft.get("training.save_strategy") == "best":
        draft.recipe.changed("save_strategy", None, "jobctl saves at each evaluation, and always keeps the best")
        del draft.experiment["training"]["save_strategy"]
    for action, default in (("save", "steps"), ("eval", "no")):
        if (draft.get(f"training.{action}_strategy") or default) != "steps":
            _withdraw(draft, f"{action}_steps", f"{action}_strategy is not steps")
    if not (draft.get("data.eval") or draft.get("data.holdout")):
        for name in ("eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end"):
            if draft.get(f"training.{name}") not in (None, False, "no"):
                _withdraw(draft, name, "the recipe has no data to evaluate on", lost=True)
    elif draft.get("training.eval_strategy") is None:
        draft.add("training.eval_strategy", "no", "the trainer's default; jobctl then evaluates only at the end")


def _best(draft: Draft) -> None:
    if given := draft.get("training.metric_for_best_model"):
        metric, metrics = str(given).removeprefix("eval_"), TASKS[draft.task].default_metrics
        if _METRICS.get(metric, metric) in metrics:
            draft.set("training.metric_for_best_model", _METRICS.get(metric, metric))
            return
        for name in ("metric_for_best_model", "greater_is_better"):
            _withdraw(draft, name, f"the best is chosen by {metrics[0]}, unless you set evaluation.best", lost=True)


def _generation(draft: Draft) -> None:
    recipe = draft.recipe
    if not recipe.get("use_vllm", boolean):
        return
    own = [key for key in recipe.open_keys() if re.match("use_vllm|vllm_", key)]
    mode = recipe.get("vllm_mode", default="server" if draft.project == OPEN_R1 else "colocate")
    if draft.installed.lacks("vllm"):
        for key in own:
            recipe.lost(key, "vLLM is not installed, so transformers generates, which is slower")
        return
    if mode == "server" and not {"vllm_server_host", "vllm_server_base_url"} & set(own):
        draft.set("training.use_vllm", True)
        draft.set("training.vllm_mode", "colocate")
        for key in ("use_vllm", "vllm_mode"):
            recipe.changed(key, "training.vllm_mode", "jobctl starts no vLLM server, so vLLM shares the training GPUs")


def _defaults(draft: Draft) -> None:
    if draft.project == TRL:
        if "torch_dtype" in draft.recipe:
            draft.notes.append(
                "torch_dtype is an older TRL's key, but what the recipe leaves out gets today's defaults"
            )
        return
    has_mixer = "dataset_mixer" in draft.recipe
    defaults = _DEFAULTS.get((draft.project, draft.task), {}).copy()
    defaults |= _DEFAULTS_BESIDE_A_MIXER.get(draft.task, {}) if has_mixer else {}
    if "activation_checkpointing" not in draft.recipe:
        defaults["gradient_checkpointing"] = False
    if draft.recipe.get("packing", boolean, defaults.get("packing")) and (has_mixer or draft.project == OPEN_R1):
        defaults["packing_strategy"] = "wrapped"
    if draft.get("training.use_vllm"):
        defaults["vllm_importance_sampling_correction"] = False
    for name, value in defaults.items():
        is_open = draft.recipe.node(name) is None and name not in draft.experiment["training"]
        if is_open and (draft.arguments is None or name in draft.arguments):
            draft.add(f"training.{name}", value, "the default when the recipe was written")
    if draft.task != "sft" and draft.recipe.node("max_prompt_length") is None:
        draft.notes.append("the recipe's TRL cut prompts to their last 512 tokens by default, which today's does not")
