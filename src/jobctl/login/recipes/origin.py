"""Whose recipe a file is, and for which trainer: neither is written in it."""

import re
from pathlib import Path
from typing import NamedTuple

from jobctl.login.config.values import Listed
from jobctl.login.recipes.ledger import Ledger

TRL = "trl"
HANDBOOK = "handbook"
OPEN_R1 = "open-r1"
PROJECTS = (TRL, HANDBOOK, OPEN_R1)
TASKS = ("sft", "dpo", "grpo")
_OTHER_TRAINERS = ("orpo", "kto", "cpo", "simpo", "rloo", "ppo", "gkd", "bco", "xpo")
_OTHER_TRAINERS_KEYS = ("desirable_weight", "undesirable_weight", "cpo_alpha", "center_rewards_coefficient", "lmbda")
_KEYS_OF_TASK = {
    "grpo": (
        "reward_funcs", "reward_model_name_or_path", "reward_weights", "num_generations", "use_vllm",
        "dataset_prompt_column",
    ),
    "sft": (
        "packing", "dataset_text_field", "max_seq_length", "assistant_only_loss", "completion_only_loss",
        "chat_template_path",
    ),
    "dpo": ("precompute_ref_log_probs", "label_smoothing", "f_divergence_type", "rpo_alpha", "ld_alpha"),
}  # fmt: skip
_DPO_OR_GRPO_KEYS = ("beta", "max_prompt_length")
_OPEN_R1_KEYS = (
    "dataset_prompt_column", "system_prompt", "benchmarks", "callbacks", "wandb_entity", "wandb_project",
    "wandb_run_group",
)  # fmt: skip
_HANDBOOK_KEYS = ("dataset_mixture", "dataset_mixer", "chat_template", "hub_model_revision")
_CHECKOUTS = {"open-r1": OPEN_R1, "alignment-handbook": HANDBOOK}


class Guess(NamedTuple):
    name: str
    evidence: str


def guess_task(recipe: Ledger, file: Path) -> Guess:
    named_trainer = _trainer_in_names(recipe, file)
    _refuse_other_trainers(recipe, named_trainer)
    for task, keys in _KEYS_OF_TASK.items():
        key = _first_present(recipe, keys)
        if key:
            return Guess(task, f"it has {key}")
    key = _first_present(recipe, _DPO_OR_GRPO_KEYS)
    if key and named_trainer != "grpo":
        return Guess("dpo", f"it has {key}")
    if named_trainer:
        return Guess(named_trainer, "its name says so")
    return Guess("sft", "nothing points to another")


def guess_project(recipe: Ledger, file: Path, task: str) -> Guess:
    key = _first_present(recipe, _OPEN_R1_KEYS)
    if key:
        return Guess(OPEN_R1, f"it has {key}")
    for reward in recipe.get("reward_funcs", Listed[str], []):
        is_named_as_in_trl = "." in reward or re.fullmatch(r"get_\w+|\w+_reward", reward)
        if not is_named_as_in_trl:
            return Guess(OPEN_R1, f"it has the reward {reward}")
    for folder in reversed(file.parts):
        if folder in _CHECKOUTS:
            return Guess(_CHECKOUTS[folder], f"it lies in {folder}/")
    key = _first_present(recipe, _HANDBOOK_KEYS)
    if key:
        return Guess(OPEN_R1 if task == "grpo" else HANDBOOK, f"it has {key}")
    return Guess(TRL, "it has no other project's keys")


def _trainer_in_names(recipe: Ledger, file: Path) -> str | None:
    """The trainer that is a word in the name of the file, of its folder or of its output_dir."""
    output_name = Path(recipe.get("output_dir", default="")).name
    for name in (file.stem, file.parent.name, output_name):
        for word in reversed(re.split(r"[^a-z]+", name.lower())):
            if word in TASKS or word in _OTHER_TRAINERS:
                return word
    return None


def _refuse_other_trainers(recipe: Ledger, named_trainer: str | None) -> None:
    remedy = "run its own program as task: script; if it is for SFT, DPO or GRPO after all, pass --task"
    key = _first_present(recipe, _OTHER_TRAINERS_KEYS)
    if key:
        recipe.refuse(key, "belongs to a trainer that jobctl does not have", remedy)
    elif named_trainer in _OTHER_TRAINERS:  # whose keys are those of DPO or GRPO, and whose loss is not
        cause = f"by its name this recipe is for {named_trainer.upper()}, which jobctl does not have"
        recipe.findings.add((), cause, remedy)


def _first_present(recipe: Ledger, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in recipe), None)
