"""A run's reward functions, bound to their arguments, and their weighted sum."""

import inspect
import json
import math
from collections.abc import Callable
from typing import Any

from jobctl.core.catalog import REWARDS, references
from jobctl.core.data import Record, conformed


def columns_of(extras: list[str]) -> dict[str, list[Any]]:
    """The rows' extra columns, which each row keeps as JSON. A row that lacks a column has None there."""
    rows = [json.loads(text) for text in extras]
    columns = {}
    for row in rows:
        for name in row:
            if name not in columns:
                columns[name] = [other.get(name) for other in rows]
    return columns


def call_with_accepted(function: Callable[..., Any], offered: Record) -> Any:
    """Calls the function with those of the offered arguments that it takes."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return function(**offered)
    accepted = {name: value for name, value in offered.items() if name in parameters}
    return function(**accepted)


def bind_reward(reward: Record) -> Callable[..., list[float | None]]:
    """The reward as a function that TRL can call, with the experiment's arguments filled in."""
    function = references.load(reward["name"], "rewards", REWARDS)

    def score(extras: list[str], **given: Any) -> list[float | None]:
        scores = call_with_accepted(function, columns_of(extras) | given | reward["args"])
        if inspect.iscoroutine(scores):
            import asyncio  # slow to import

            scores = asyncio.run(scores)
        if len(scores) != len(extras):
            raise ValueError(f"the reward {score.__name__} gave {len(scores)} scores for {len(extras)} completions")
        return list(scores)

    score.__name__ = references.short_name(reward["name"])  # TRL logs each reward under this
    return score


def totals(rewards: list[Record], rows: list[Record], texts: list[str], ids: list[list[int]]) -> list[float]:
    """Each row's weighted sum of rewards. The functions are called as GRPO would, and None and NaN count as 0."""
    prompts = [conformed.prompt_of(row) for row in rows]
    given = {
        "prompts": prompts,
        "completions": [as_completion(prompt, text) for prompt, text in zip(prompts, texts, strict=True)],
        "completion_ids": ids,
        "answer": [conformed.reference_of(row) for row in rows],
        "extras": [row[conformed.EXTRAS] for row in rows],
        "trainer_state": None,
        "log_extra": lambda *_: None,
        "log_metric": lambda *_: None,
    }
    by_reward = []
    for reward in rewards:
        scores = bind_reward(reward)(**given)
        by_reward.append([reward["weight"] * float(score or 0) for score in scores])
    sums = []
    for row_scores in zip(*by_reward, strict=True):
        sums.append(sum(score for score in row_scores if not math.isnan(score)))
    return sums


def as_completion(prompt: Any, text: str) -> Any:
    """The text in the prompt's form: a turn after a conversation, else plain text."""
    if isinstance(prompt, list):
        return [{"role": "assistant", "content": text}]
    return text
