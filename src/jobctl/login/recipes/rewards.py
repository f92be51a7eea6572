"""The reward functions that TRL's and open-r1's scripts know by name, as `rewards`."""

import re

from jobctl.core.errors import suggest
from jobctl.core.store.files import Json
from jobctl.login.config.values import AnyValue, Listed, Number
from jobctl.login.recipes.draft import Draft
from jobctl.login.recipes.ledger import Ledger
from jobctl.login.recipes.origin import OPEN_R1

_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_TAGS = (r"<think>\n", r"\n</think>\n", r"\n<answer>\n", r"\n</answer>")
_FORMAT = r"(?m)\A<think>\n.*?\n</think>\n<answer>\n{}\n</answer>$"
# open-r1's function, and its arguments by the recipe's keys, with the recipe's defaults.
_EXECUTION = {"num_parallel": ("parallel_code_exec_per_proc", 2), "provider_type": ("code_provider", "e2b")}
_BATCH = {"test_batch_size": ("code_eval_test_batch_size", 1)}
_OPEN_R1_FUNCTIONS: dict[str, tuple[str, Json]] = {
    "reasoning_steps": ("reasoning_steps_reward", {}),
    "length": ("len_reward", {}),
    "code": ("code_reward", _EXECUTION),
    "binary_code": ("binary_code_reward", _EXECUTION),
    "ioi_code": ("ioi_code_reward", _BATCH | {"provider_type": ("ioi_provider", "piston")}),
    "cf_code": ("cf_code_reward", _BATCH | {"scoring_mode": ("code_eval_scoring_mode", "weighted_sum")}),
}
# The rewards that a factory makes, which an experiment cannot name: the factory, and a pattern of its keys.
_OPEN_R1_FACTORIES = {
    "cosine": ("get_cosine_scaled_reward", "cosine_(min|max)_value_(wrong|correct)|cosine_max_len"),
    "repetition_penalty": ("get_repetition_penalty_reward", "repetition_(n_grams|max_penalty)"),
    "soft_overlong_punishment": ("get_soft_overlong_punishment", "max_completion_len|soft_punish_cache"),
}
_OWN_FILE = "in a file of your own, set NAME = {}(…), and add FILE.py:NAME to rewards"


def convert(draft: Draft) -> None:
    recipe = draft.recipe
    default_names = []
    convert_reward = _trl_reward
    if draft.project == OPEN_R1:
        default_names = ["accuracy", "format", "tag_count"]
        convert_reward = _open_r1_reward
    names = recipe.get("reward_funcs", Listed[str], default_names)
    recipe.lost("reward_model_name_or_path", "jobctl's rewards are functions; call the model from one of your own")
    if not names and "reward_model_name_or_path" not in recipe:
        recipe.refuse("reward_funcs", "is missing", "add it, or pass 'reward_funcs=[NAME]' after the file")
    weights = _weights(recipe, len(names))

    rewards = []
    for index, (name, weight) in enumerate(zip(names, weights, strict=False)):
        ledger, key = recipe.item("reward_funcs", index)
        ledger.carried(key, "rewards")
        rewards += [_weighted(reward, weight) for reward in convert_reward(draft, ledger, key, name)]
    short_forms = [reward["name"] if len(reward) == 1 else reward for reward in rewards]
    if "reward_funcs" not in recipe:
        draft.add("rewards", short_forms, f"open-r1's default: {', '.join(default_names)}")
    elif rewards:
        draft.set("rewards", short_forms)
    if any("accuracy_reward" in reward["name"] for reward in rewards) and draft.installed.lacks("math_verify"):
        draft.notes.append("the accuracy reward fails in the job until you pip install math-verify")


def _weights(recipe: Ledger, count: int) -> list[float]:
    """The weights of the recipe's `count` reward functions."""
    weights: list[float] | None = recipe.take("reward_weights", "rewards", Listed[Number])
    if weights is None:
        return [1.0] * count
    if "reward_model_name_or_path" in recipe:  # the model's weight comes first
        weights = weights[1:]
    if len(weights) != count:
        recipe.refuse("reward_weights", "does not match reward_funcs", "give one weight for each reward")
    return weights


def _weighted(reward: Json, weight: float) -> Json:
    """The reward with its own weight multiplied by the recipe's. A weight of 1 is not written."""
    arguments = dict(reward)
    weighted = {"name": arguments.pop("name")}
    weight *= arguments.pop("weight", 1)
    if weight != 1:
        weighted["weight"] = weight
    return weighted | arguments


def _trl_reward(draft: Draft, ledger: Ledger, key: str, name: str) -> list[Json]:
    if name in _TRL_REWARDS:
        return [{"name": f"trl.rewards:{name}"}]
    if name == "get_soft_overlong_punishment":
        ledger.lost(key, _OWN_FILE.format(f"trl.rewards.{name}"))
        return []
    module, _, function = name.rpartition(".")
    if not module:
        ledger.refuse(key, f"is not a reward of TRL's: {name}", suggest(name, _TRL_REWARDS))
        return []
    if "." not in module:
        file = draft.find(f"{module}.py")
        if file:
            return [{"name": f"{draft.relative(file)}:{function}"}]
    return [{"name": f"{module}:{function}"}]


def _open_r1_reward(draft: Draft, ledger: Ledger, key: str, name: str) -> list[Json]:
    """The rewards that give the same scores. open-r1 pins an old TRL, so its package is the last resort."""
    recipe = draft.recipe
    if name == "format":
        return [{"name": "regex", "pattern": _FORMAT.format(".*?")}]
    if name == "code_format":
        language = recipe.take("code_language", "rewards", str, "python")
        ledger.changed(key, "rewards", f"it asks for {language} in every row, whatever a `language` column says")
        return [{"name": "regex", "pattern": _FORMAT.format(f".*?```{language}.*?```.*?")}]
    if name == "tag_count":  # a quarter for each tag that stands exactly once
        return [{"name": "regex", "weight": 0.25, "pattern": rf"\A(?!(?:.*?{tag}){{2}}).*?{tag}"} for tag in _TAGS]
    if name == "accuracy":
        ledger.changed(
            key, "rewards", "TRL's accuracy_reward stands in; it too compares with `solution` by math-verify"
        )
        return [{"name": "trl.rewards:accuracy_reward"}]
    if name in _OPEN_R1_FACTORIES:
        factory, its_keys = _OPEN_R1_FACTORIES[name]
        ledger.lost(key, _OWN_FILE.format(f"open_r1.rewards.{factory}"))
        for recipe_key in recipe.open_keys():
            if re.fullmatch(its_keys, recipe_key):
                recipe.lost(recipe_key, f"pass it to {factory}")
        return []
    if name not in _OPEN_R1_FUNCTIONS:
        known = ("accuracy", "format", "code_format", "tag_count", *_OPEN_R1_FUNCTIONS, *_OPEN_R1_FACTORIES)
        ledger.refuse(key, f"is not a reward of open-r1's: {name}", suggest(name, known))
        return []
    function, arguments = _OPEN_R1_FUNCTIONS[name]
    if draft.installed.lacks("open_r1"):
        draft.notes.append(f"the reward {name} needs open-r1's package; install it with --no-deps, as it pins TRL")
    reward = {"name": f"open_r1.rewards:{function}"}
    for argument, (recipe_key, default) in arguments.items():
        reward[argument] = recipe.take(recipe_key, "rewards", AnyValue, default)
    return [reward]
