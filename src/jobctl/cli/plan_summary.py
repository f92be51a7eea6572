"""One run's plan, as text that fits a screen."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobctl.cli import estimates, output
from jobctl.core.catalog import BATCH_LAUNCHER, input_key
from jobctl.core.examples import samples
from jobctl.core.units import counted
from jobctl.login.config.document import label

if TYPE_CHECKING:
    from jobctl import Plan
    from jobctl.login.submit.costs import Cost

Json = dict[str, Any]
_SHOWN_SAMPLES = 2
_SAMPLE_CHARACTERS = 210
_SHOWN_STARTS = 3
_BASES = {"budget": "by the budget", "time_limit": "for one whole time limit"}
_BEFORE_REJECTED = re.compile(r"\n(?=rejected: )")  # between the two answers of a pair


def lines(plan: "Plan", *, full: bool) -> list[str]:
    experiment = plan.experiment
    text = [f"{output.visible(experiment['name'])}: {_work(experiment)}"]
    text += estimates.field("resources", _resources(experiment))
    if plan.program and plan.launcher:
        text.append(estimates.unwrapped_field("program", plan.program))
        text += estimates.field("runs", plan.launcher)
    if plan.estimate:
        text += estimates.lines(plan.estimate, full=full)
    elif plan.no_estimate:
        text += estimates.field("estimate", f"none: {plan.no_estimate}")
    if plan.cost:
        text += cost_lines([plan.cost])
    starts = plan.starts
    if not full:
        starts = sorted(starts, key=lambda start: not start["chosen"])[:_SHOWN_STARTS]
    text += estimates.list_field("may start", [_start(start) for start in starts])
    if plan.tokens:
        text += estimates.field("tokens", _tokens(plan.tokens))
    elif plan.no_tokens:
        text += estimates.field("tokens", f"not counted: {plan.no_tokens}")
    return text + _samples(plan.samples, full=full)


def cost_lines(costs: "list[Cost]") -> list[str]:
    """The price of these runs together, and their share of the grant, where the profile states those."""
    bases = [words for basis, words in _BASES.items() if any(cost.basis == basis for cost in costs)]
    basis = "".join(f", {words}" for words in bases)
    text = []
    prices: dict[str, float] = defaultdict(float)
    for cost in costs:
        if cost.price is not None:
            prices[cost.currency or ""] += cost.price
    if prices:
        amounts = " and ".join(f"{amount:,.2f} {currency}".strip() for currency, amount in prices.items())
        text += estimates.field("price", f"about {amounts}{basis}")
    lefts = [cost.grant_left_gpu_hours for cost in costs if cost.grant_left_gpu_hours is not None]
    if not lefts:
        return text
    if lefts[0] <= 0:
        return text + estimates.field("grant", "nothing is left")
    share = sum(cost.grant_share or 0 for cost in costs)
    percent = f"{share:.1%}"
    if share < 0.001:
        percent = "under 0.1%"
    return text + estimates.field("grant", f"{percent} of the {output.hours(lefts[0])} GPU-hours left{basis}")


def _work(experiment: Json) -> str:
    """The run in a few words, such as: sft of org/model on rows.jsonl."""
    if experiment.get("command"):
        return "your command"
    if experiment.get("launcher") == BATCH_LAUNCHER:
        return f"the batch script {output.visible(_short_name(experiment['script']))}"
    text = experiment["task"]
    subject = experiment.get("script") or experiment.get("module") or experiment.get("model", {}).get("name")
    if subject:
        text += f" of {_short_name(subject)}"
    sources = experiment.get("data", {}).get(input_key(experiment["task"])) or []
    if not isinstance(sources, list):
        sources = [sources]
    if len(sources) > 1:
        text += f" on {len(sources)} sources"
    elif sources:
        text += f" on {_source_name(sources[0])}"
    return output.visible(text)


def _source_name(source: Json | str) -> str:
    if isinstance(source, dict):
        return _short_name(source["name"])
    return _short_name(source)


def _short_name(name: str) -> str:
    if os.path.isabs(name):
        return label(Path(name))
    return name


def _resources(experiment: Json) -> str:
    resources = experiment["resources"]
    gpu = "GPU"
    if resources.get("gpu_type"):
        gpu = f"{resources['gpu_type']} GPU"
    parts = [f"{counted(resources['nodes'], 'node')} with {counted(resources['gpus_per_node'], gpu)}"]
    parts += [f"{key} {resources[key]}" for key in ("time", "partition", "account") if key in resources]
    return ", ".join(parts)


def _start(start: Json) -> str:
    text = f"{start['partition']}: {output.local_time(start['expected_start']) or 'unknown'}"
    remarks = [name for name in ("chosen", "preemptable") if start[name]]
    if remarks:
        text += f" ({', '.join(remarks)})"
    return text


def _tokens(tokens: Json) -> str:
    if tokens["rows"] is None:
        rows = f"{tokens['counted_rows']:,} rows from the start"
    elif tokens["rows"] != tokens["counted_rows"]:
        rows = f"{tokens['counted_rows']:,} of {tokens['rows']:,} rows"
    else:
        rows = f"{tokens['counted_rows']:,} rows"
    text = f"mean {tokens['mean']:,.0f} and longest {tokens['longest']:,}, in {rows}"
    if tokens["max_length"] is None:
        return text
    return f"{text}; max_length {tokens['max_length']} cuts {tokens['cut_rows'] or 'none'}"


def _samples(texts: list[str], *, full: bool) -> list[str]:
    if not texts:
        return []
    heading = "The model will see:"
    if any("⟦" in text for text in texts):
        heading = f"The model will see, with loss on {samples.bracketed('…')}:"
    if not full:
        texts = texts[:_SHOWN_SAMPLES]
        if _BEFORE_REJECTED.search(texts[0]):  # a pair takes the room of two
            texts = texts[:1]

    sample_lines = [heading]
    for number, text in enumerate(texts, 1):
        margin = str(number)
        for part in _BEFORE_REJECTED.split(text):
            if not full:
                part = samples.shortened(part, _SAMPLE_CHARACTERS)
            sample_lines.append(f"  {margin:<2} {output.visible(part)}")
            margin = ""
    return sample_lines
