"""Whose recipe a file is, and for which trainer: neither is written in it."""

import re
from pathlib import Path

from jobctl.login.config import readers
from jobctl.login.recipes.ledger import Ledger

TRL, HANDBOOK, OPEN_R1 = PROJECTS = ("trl", "handbook", "open-r1")
TASKS = ("sft", "dpo", "grpo")
_OTHER_TRAINERS = ("orpo", "kto", "cpo", "simpo", "rloo", "ppo", "gkd", "bco", "xpo")
_OTHER_TRAINERS_KEYS = "desirable_weight undesirable_weight cpo_alpha center_rewards_coefficient lmbda"
_KEYS_OF_TASK = {
    "grpo": "reward_funcs reward_model_name_or_path reward_weights num_generations use_vllm dataset_prompt_column",
    "sft": "packing dataset_text_field max_seq_length assistant_only_loss completion_only_loss chat_template_path",
    "dpo": "precompute_ref_log_probs label_smoothing f_divergence_type rpo_alpha ld_alpha",
}
_OPEN_R1_KEYS = "dataset_prompt_column system_prompt benchmarks callbacks wandb_entity wandb_project wandb_run_group"
_CHECKOUTS = {"open-r1": OPEN_R1, "alignment-handbook": HANDBOOK}
_HANDBOOK_KEYS = "dataset_mixture dataset_mixer chat_template hub_model_revision"


def task_of(recipe: Ledger, file: Path) -> tuple[str, str]:
    """With the evidence."""
    names = (file.stem, file.parent.name, Path(recipe.get("output_dir", default="")).name)
    words = [word for name in names for word in reversed(re.split(r"[^a-z]+", name.lower()))]
    named = next((word for word in words if word in (*TASKS, *_OTHER_TRAINERS)), None)
    remedy = "run its own program as task: script; if it is for SFT, DPO or GRPO after all, pass --task"
    if key := _first(recipe, _OTHER_TRAINERS_KEYS):
        recipe.refuse(key, "belongs to a trainer that jobctl does not have", remedy)
    elif named in _OTHER_TRAINERS:  # whose keys are those of DPO or GRPO, and whose loss is not
        recipe.findings.add((), f"by its name this recipe is for {named.upper()}, which jobctl does not have", remedy)
    for task, keys in _KEYS_OF_TASK.items():
        if key := _first(recipe, keys):
            return task, f"it has {key}"
    if key := _first(recipe, "beta max_prompt_length"):
        return ("grpo", "its name says so") if named == "grpo" else ("dpo", f"it has {key}")
    return (named, "its name says so") if named else ("sft", "nothing points to another")


def project_of(recipe: Ledger, file: Path, task: str) -> tuple[str, str]:
    """With the evidence."""
    if key := _first(recipe, _OPEN_R1_KEYS):
        return OPEN_R1, f"it has {key}"
    rewards = recipe.get("reward_funcs", readers.listed(readers.text), [])
    if short := [name for name in rewards if "." not in name and not re.fullmatch(r"get_\w+|\w+_reward", name)]:
        return OPEN_R1, f"it has the reward {short[0]}"
    if folder := next((name for name in reversed(file.parts) if name in _CHECKOUTS), None):
        return _CHECKOUTS[folder], f"it lies in {folder}/"
    if key := _first(recipe, _HANDBOOK_KEYS):
        return OPEN_R1 if task == "grpo" else HANDBOOK, f"it has {key}"
    return TRL, "it has no other project's keys"


def _first(recipe: Ledger, keys: str) -> str | None:
    return next((key for key in keys.split() if key in recipe), None)
