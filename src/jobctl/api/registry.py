"""The names that an experiment may use."""

import sys
from dataclasses import dataclass
from pathlib import Path

from jobctl.core import catalog
from jobctl.core.catalog import references
from jobctl.core.debug_log import passing_over
from jobctl.login.checks import trainer_source
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.config.load import load_profile


@dataclass(frozen=True)
class Entry:
    name: str
    summary: str | None = None
    higher_is_better: bool | None = None  # of a metric


def registry(*, cluster: str | None = None) -> dict[str, list[Entry]]:
    """By kind: tasks, metrics, rewards, preprocess, presets, and the installed trainer's optimizers and schedulers."""
    by_kind = {
        "tasks": [
            *(Entry(name, task.summary) for name, task in catalog.TASKS.items()),
            Entry(catalog.SCRIPT_TASK, catalog.SCRIPT_SUMMARY),
        ],
        "metrics": [Entry(name, each.summary, each.higher_is_better) for name, each in catalog.METRICS.items()],
        "rewards": [Entry(name, each.summary) for name, each in catalog.REWARDS.items()],
        "preprocess": [Entry(name, each.summary) for name, each in catalog.PREPROCESS.items()],
        "presets": [Entry(name, summary) for name, summary in catalog.DEEPSPEED_PRESETS.items()],
    }
    python = JobPython(load_profile(cluster, Path.cwd()).python or sys.executable, None)
    search = sys.path
    choices = {}
    with passing_over(Unreadable):
        search = python.search
        choices = trainer_source.signature(catalog.TASKS["classification"], python).choices
    for kind, entries in by_kind.items():
        is_loaded_here = kind in ("tasks", "presets")
        offered = references.entry_points(kind, sys.path if is_loaded_here else search)
        entries += [Entry(name, each.summary) for name, each in offered.items()]
    kinds = {"optimizers": "optim", "schedulers": "lr_scheduler_type"}
    return by_kind | {kind: [Entry(name) for name in choices.get(argument, [])] for kind, argument in kinds.items()}
