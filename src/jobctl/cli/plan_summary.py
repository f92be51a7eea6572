"""One run's plan, as text that fits a screen."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobctl.cli import estimates, output
from jobctl.core.catalog import input_key
from jobctl.core.examples import samples
from jobctl.core.units import counted
from jobctl.login.config.document import label

if TYPE_CHECKING:
    from jobctl import Plan

Json = dict[str, Any]
_SHOWN_SAMPLES = 2
_SAMPLE_CHARACTERS = 210
_SHOWN_STARTS = 3
_PAIRS_SECOND = re.compile(r"\n(?=rejected: )")


def lines(plan: "Plan", *, full: bool) -> list[str]:
    experiment = plan.experiment
    found = [f"{output.visible(experiment['name'])}: {_work(experiment)}"]
    found += estimates.field("resources", _resources(experiment))
    if plan.estimate:
        found += estimates.lines(plan.estimate, full=full)
    elif plan.no_estimate:
        found += estimates.field("estimate", f"none: {plan.no_estimate}")
    starts = plan.starts if full else sorted(plan.starts, key=lambda start: not start["chosen"])[:_SHOWN_STARTS]
    for index, start in enumerate(starts):
        found += estimates.field("" if index else "may start", _start(start))
    if plan.tokens:
        found += estimates.field("tokens", _tokens(plan.tokens))
    elif plan.no_tokens:
        found += estimates.field("tokens", f"not counted: {plan.no_tokens}")
    return [*found, *_samples(plan.samples, full=full)]


def _work(experiment: Json) -> str:
    task = experiment["task"]
    subject = experiment.get("script") or experiment.get("module") or experiment.get("model", {}).get("name")
    sources = experiment.get("data", {}).get(input_key(task)) or []
    names = [each["name"] if isinstance(each, dict) else each for each in _as_list(sources)]
    words = [task, *(["of", _short(subject)] if subject else [])]
    if names:
        words += ["on", _short(names[0]) if len(names) == 1 else f"{len(names)} sources"]
    return output.visible(" ".join(words))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _short(name: str) -> str:
    return label(Path(name)) if os.path.isabs(name) else name


def _resources(experiment: Json) -> str:
    resources = experiment["resources"]
    gpus = counted(resources["gpus_per_node"], " ".join(filter(None, [resources.get("gpu_type"), "GPU"])))
    parts = [f"{counted(resources['nodes'], 'node')} with {gpus}"]
    parts += [f"{key} {resources[key]}" for key in ("time", "partition", "account") if key in resources]
    return ", ".join(parts)


def _start(start: Json) -> str:
    moment = output.local_time(start["expected_start"]) or "unknown"
    remarks = [name for name in ("chosen", "preemptable") if start[name]]
    return f"{start['partition']}: {moment}" + (f" ({', '.join(remarks)})" if remarks else "")


def _tokens(tokens: Json) -> str:
    rows = f"{tokens['counted_rows']:,} rows"
    if tokens["rows"] is None:
        rows = f"{rows} from the start"
    elif tokens["rows"] != tokens["counted_rows"]:
        rows = f"{tokens['counted_rows']:,} of {tokens['rows']:,} rows"
    text = f"mean {tokens['mean']:,.0f} and longest {tokens['longest']:,}, in {rows}"
    if tokens["max_length"] is None:
        return text
    return f"{text}; max_length {tokens['max_length']} cuts {tokens['cut_rows'] or 'none'}"


def _samples(texts: list[str], *, full: bool) -> list[str]:
    if not texts:
        return []
    has_loss = any("⟦" in text for text in texts)
    found = [f"The model will see{', with loss on ' + samples.bracketed('…') if has_loss else ''}:"]
    shown_count = 1 if _PAIRS_SECOND.search(texts[0]) else _SHOWN_SAMPLES
    for number, text in enumerate(texts if full else texts[:shown_count], 1):
        for index, part in enumerate(_PAIRS_SECOND.split(text)):
            shown = part if full else samples.shortened(part, _SAMPLE_CHARACTERS)
            found.append(f"  {'' if index else number:<2} {output.visible(shown)}")
    return found
