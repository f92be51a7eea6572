"""The reward functions that TRL's and open-r1's scripts know by name, as `rewards`."""

import re

from jobctl.core.errors import suggest
from jobctl.core.store.files import Json
from jobctl.login.config import readers, values
from jobctl.login.config.readers import listed, text
from jobctl.login.recipes.draft import Draft
from jobctl.login.recipes.ledger import Ledger
from jobctl.login.recipes.origin import OPEN_R1

_OF_TRL = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_TAGS = (r"<think>\n", r"\n</think>\n", r"\n<answer>\n", r"\n</answer>")
_FORMAT = r"(?m)\A<think>\n.*?\n</think>\n<answer>\n{}\n</answer>$"
# open-r1's function, and its arguments by the recipe's keys, with the recipe's defaults.
_EXECUTION = {"num_parallel": ("parallel_code_exec_per_proc", 2), "provider_type": ("code_provider", "e2b")}
_BATCH = {"test_batch_size": ("code_eval_test_batch_size", 1)}
_OF_OPEN_R1: dict[str, tuple[str, Json]] = {
    "reasoning_steps": ("reasoning_steps_reward", {}),
    "length": ("len_reward", {}),
    "code": ("code_reward", _EXECUTION),
    "binary_code": ("binary_code_reward", _EXECUTION),
    "ioi_code": ("ioi_code_reward", _BATCH | {"provider_type": ("ioi_provider", "piston")}),
    "cf_code": ("cf_code_reward", _BATCH | {"scoring_mode": ("code_eval_scoring_mode", "weighted_sum")}),
}
# Those that a factory makes, which an experiment cannot name, and the keys that are its arguments.
_MADE = {
    "cosine": ("get_cosine_scaled_reward", "cosine_(min|max)_value_(wrong|correct)|cosine_max_len"),
    "repetition_penalty": ("get_repetition_penalty_reward", "repetition_(n_grams|max_penalty)"),
    "soft_overlong_punishment": ("get_soft_overlong_punishment", "max_completion_len|soft_punish_cache"),
}
_OWN_FILE = "in a file of your own, set NAME = {}(…), and add FILE.py:NAME to rewards"


def convert(draft: Draft) -> None:
    recipe = draft.recipe
    default = ["accuracy", "format", "tag_count"] if draft.project == OPEN_R1 else []
    names = recipe.get("reward_funcs", listed(text), default)
    has_model = "reward_model_name_or_path" in recipe
    recipe.lost("reward_model_name_or_path", "jobctl's rewards are functions; call the model from one of your own")
    if not names and not has_model:
        recipe.refuse("reward_funcs", "is missing", "add it, or pass 'reward_funcs=[NAME]' after the file")
    weights = recipe.take("reward_weights", "rewards", listed(readers.scalar(values.number, "a number")))
    weights = [1.0] * len(names) if weights is None else weights[has_model:]  # the model's comes first
    if len(weights) != len(names):
        recipe.refuse("reward_weights", "does not match reward_funcs", "give one weight for each reward")
    rewards: list[Json | str] = []
    for index, (name, weight) in enumerate(zip(names, weights, strict=False)):
        ledger, key = recipe.item("reward_funcs", index)
        ledger.carried(key, "rewards")
        for part in (_of_open_r1 if draft.project == OPEN_R1 else _of_trl)(draft, ledger, key, name):
            share = weight * part.pop("weight", 1)
            entry = {"name": part["name"], **({} if share == 1 else {"weight": share}), **part}
            rewards.append(entry if len(entry) > 1 else entry["name"])
    if "reward_funcs" not in recipe:
        draft.add("rewards", rewards, f"open-r1's default: {', '.join(default)}")
    elif rewards:
        draft.set("rewards", rewards)
    if any("accuracy_reward" in str(each) for each in rewards) and draft.installed.lacks("math_verify"):
        draft.notes.append("the accuracy reward fails in the job until you pip install math-verify")


def _of_trl(draft: Draft, ledger: Ledger, key: str, name: str) -> list[Json]:
    module, _, function = name.rpartition(".")
    if name in _OF_TRL:
        return [{"name": f"trl.rewards:{name}"}]
    if name == "get_soft_overlong_punishment":
        ledger.lost(key, _OWN_FILE.format(f"trl.rewards.{name}"))
        return []
    if not module:
        ledger.refuse(key, f"is not a reward of TRL's: {name}", suggest(name, _OF_TRL))
        return []
    file = draft.find(module.replace(".", "/") + ".py") if "." not in module else None
    return [{"name": f"{draft.relative(file) if file else module}:{function}"}]


def _of_open_r1(draft: Draft, ledger: Ledger, key: str, name: str) -> list[Json]:
    """open-r1 pins an old TRL, so its package is asked for only where nothing else gives the same scores."""
    recipe = draft.recipe
    if name == "format":
        return [{"name": "regex", "pattern": _FORMAT.format(".*?")}]
    if name == "code_format":
        language = recipe.take("code_language", "rewards", text, "python")
        ledger.changed(key, "rewards", f"it asks for {language} in every row, whatever a `language` column says")
        return [{"name": "regex", "pattern": _FORMAT.format(f".*?```{language}.*?```.*?")}]
    if name == "tag_count":  # a quarter for each tag that stands exactly once
        return [{"name": "regex", "weight": 0.25, "pattern": rf"\A(?!(?:.*?{tag}){{2}}).*?{tag}"} for tag in _TAGS]
    if name == "accuracy":
        ledger.changed(
            key, "rewards", "TRL's accuracy_reward stands in; it too compares with `solution` by math-verify"
        )
        return [{"name": "trl.rewards:accuracy_reward"}]
    if name in _MADE:
        factory, arguments = _MADE[name]
        ledger.lost(key, _OWN_FILE.format(f"open_r1.rewards.{factory}"))
        for argument in filter(re.compile(arguments).fullmatch, recipe.open_keys()):
            recipe.lost(argument, f"pass it to {factory}")
        return []
    if name not in _OF_OPEN_R1:
        known = ("accuracy", "format", "code_format", "tag_count", *_OF_OPEN_R1, *_MADE)
        ledger.refuse(key, f"is not a reward of open-r1's: {name}", suggest(name, known))
        return []
    function, keys = _OF_OPEN_R1[name]
    if draft.installed.lacks("open_r1"):
        draft.notes.append(f"the reward {name} needs open-r1's package; install it with --no-deps, as it pins TRL")
    given = {
        argument: recipe.take(own, "rewards", lambda node, *_: readers.passed_through(node), default)
        for argument, (own, default) in keys.items()
    }
    return [{"name": f"open_r1.rewards:{function}", **given}]
