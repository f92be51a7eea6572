"""A run's reward functions, bound to their arguments, and their weighted sum."""

import inspect
import json
import math
from collections.abc import Callable
from typing import Any

from jobctl.core.catalog import REWARDS, references
from jobctl.core.data import Record, conformed


def columns_of(extras: list[str]) -> dict[str, list[Any]]:
    rows = [json.loads(each) for each in extras]
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def call_with_accepted(function: Callable[..., Any], offered: Record) -> Any:
    """A function need not take the arguments that it has no use for."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return function(**{name: value for name, value in offered.items() if takes_all or name in parameters})


def bind_reward(reward: Record) -> Callable[..., list[float | None]]:
    function = references.load(reward["name"], "rewards", REWARDS)

    def score(extras: list[str], **given: Any) -> list[float | None]:
        scores = call_with_accepted(function, columns_of(extras) | given | reward["args"])
        if inspect.iscoroutine(scores):
            import asyncio

            scores = asyncio.run(scores)
        if len(scores) != len(extras):
            raise ValueError(f"the reward {score.__name__} gave {len(scores)} scores for {len(extras)} completions")
        return list(scores)

    score.__name__ = references.short_name(reward["name"])  # TRL logs each reward under this
    return score


def totals(rewards: list[Record], rows: list[Record], texts: list[str], ids: list[list[int]]) -> list[float]:
    """Calls each function as GRPO would. As there, None counts as 0."""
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
    weighted = [[reward["weight"] * float(score or 0) for score in bind_reward(reward)(**given)] for reward in rewards]
    return [sum(score for score in scores if not math.isnan(score)) for scores in zip(*weighted, strict=True)]


def as_completion(prompt: Any, text: str) -> Any:
    return [{"role": "assistant", "content": text}] if isinstance(prompt, list) else text
