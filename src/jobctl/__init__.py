"""Fine-tuning experiments on SLURM.

Names load on first use: jobs import this package where only the standard library is installed.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "jobctl.api.submitting": ("submit", "plan", "Submitted", "Submissions", "Plan"),
    "jobctl.api.campaigns": ("group", "wait_all", "cancel_all", "compare"),
    "jobctl.api.reproducing": ("rerun", "diff", "export", "Rerun", "RerunPlan", "Exported"),
    "jobctl.api.cleaning": ("clean", "Cleaning"),
    "jobctl.report.differences": ("Diff",),
    "jobctl.report.comparison": ("Comparison",),
    "jobctl.runs.groups": ("Group",),
    "jobctl.api.resuming": ("resume",),
    "jobctl.api.generating": ("generate",),
    "jobctl.api.running": ("run",),
    "jobctl.api.inspecting": ("status", "show", "why"),
    "jobctl.api.accounting": ("usage",),
    "jobctl.api.following": ("wait",),
    "jobctl.api.viewing": ("logs", "watch", "html_report", "HtmlReport"),
    "jobctl.report.live_view": ("Watched",),
    "jobctl.api.steering": ("cancel", "save", "evaluate"),
    "jobctl.api.listing": ("registry", "Entry"),
    "jobctl.api.estimating": ("estimate_model",),
    "jobctl.api.importing": ("import_recipe", "Imported", "schema"),
    "jobctl.api.settling": ("init", "doctor", "Initialised", "Checkup"),
    "jobctl.api.trying": ("smoke", "debug", "shell", "Smoke"),
    "jobctl.api.transferring": ("prefetch", "publish", "Published"),
    "jobctl.report.status": ("RunStatus",),
    "jobctl.report.details": ("RunDetails",),
    "jobctl.report.usage": ("Usage",),
    "jobctl.report.why": ("Explanation",),
    "jobctl.report.logs": ("LogText",),
    "jobctl.errors": ("JobctlError", "InputError", "SchedulerError"),
    "jobctl.session": ("join", "attach", "Session"),
}

if TYPE_CHECKING:
    from jobctl.api.accounting import usage
    from jobctl.api.campaigns import cancel_all, compare, group, wait_all
    from jobctl.api.cleaning import Cleaning, clean
    from jobctl.api.estimating import estimate_model
    from jobctl.api.following import wait
    from jobctl.api.generating import generate
    from jobctl.api.importing import Imported, import_recipe, schema
    from jobctl.api.inspecting import show, status, why
    from jobctl.api.listing import Entry, registry
    from jobctl.api.reproducing import Exported, Rerun, RerunPlan, diff, export, rerun
    from jobctl.api.resuming import resume
    from jobctl.api.running import run
    from jobctl.api.settling import Checkup, Initialised, doctor, init
    from jobctl.api.steering import cancel, evaluate, save
    from jobctl.api.submitting import Plan, Submissions, Submitted, plan, submit
    from jobctl.api.transferring import Published, prefetch, publish
    from jobctl.api.trying import Smoke, debug, shell, smoke
    from jobctl.api.viewing import HtmlReport, html_report, logs, watch
    from jobctl.errors import InputError, JobctlError, SchedulerError
    from jobctl.report.comparison import Comparison
    from jobctl.report.details import RunDetails
    from jobctl.report.differences import Diff
    from jobctl.report.live_view import Watched
    from jobctl.report.logs import LogText
    from jobctl.report.status import RunStatus
    from jobctl.report.usage import Usage
    from jobctl.report.why import Explanation
    from jobctl.runs.groups import Group
    from jobctl.session import Session, attach, join

__all__ = [
    "Checkup", "Cleaning", "Comparison", "Diff", "Entry", "Explanation", "Exported", "Group", "HtmlReport", "Imported",
    "Initialised", "InputError", "JobctlError", "LogText", "Plan", "Published", "Rerun", "RerunPlan", "RunDetails",
    "RunStatus", "SchedulerError", "Session", "Smoke", "Submissions", "Submitted", "Usage", "Watched", "attach",
    "cancel", "cancel_all", "clean", "compare", "debug", "diff", "doctor", "estimate_model", "evaluate", "export",
    "generate", "group", "html_report", "import_recipe", "init", "join", "logs", "plan", "prefetch", "publish",
    "registry", "rerun", "resume", "run", "save", "schema", "shell", "show", "smoke", "status", "submit", "usage",
    "wait", "wait_all", "watch", "why",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'jobctl' has no attribute {name!r}")
