"""Fine-tuning experiments on SLURM.

Names load on first use: jobs import this package where only the standard library is installed.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "jobctl.api.submit": ("submit", "plan", "Submitted", "Submissions", "Plan"),
    "jobctl.api.groups": ("group", "wait_all", "cancel_all", "compare"),
    "jobctl.api.rerun": ("rerun", "Rerun", "RerunPlan"),
    "jobctl.api.diff": ("diff",),
    "jobctl.api.export": ("export", "Exported"),
    "jobctl.api.clean": ("clean", "Cleaning"),
    "jobctl.login.reproduce.differences": ("Diff",),
    "jobctl.login.report.comparison": ("Comparison",),
    "jobctl.core.store.groups": ("Group",),
    "jobctl.api.resume": ("resume",),
    "jobctl.api.generate": ("generate",),
    "jobctl.api.run": ("run",),
    "jobctl.api.status": ("status",),
    "jobctl.api.show": ("show",),
    "jobctl.api.why": ("why",),
    "jobctl.api.usage": ("usage",),
    "jobctl.api.audit": ("audit",),
    "jobctl.login.accounting.audit": ("Audit",),
    "jobctl.api.tag": ("tag", "Tagged"),
    "jobctl.api.delete": ("delete", "Deletion"),
    "jobctl.api.wait": ("wait",),
    "jobctl.api.logs": ("logs",),
    "jobctl.api.watch": ("watch",),
    "jobctl.api.report": ("html_report", "HtmlReport"),
    "jobctl.login.report.live_view": ("Watched",),
    "jobctl.api.cancel": ("cancel",),
    "jobctl.api.save": ("save",),
    "jobctl.api.evaluate": ("evaluate",),
    "jobctl.api.registry": ("registry", "Entry"),
    "jobctl.api.estimate": ("estimate_model",),
    "jobctl.api.import_recipe": ("import_recipe",),
    "jobctl.api.schema": ("schema",),
    "jobctl.login.recipes.conversion": ("Imported",),
    "jobctl.api.init": ("init", "Initialised"),
    "jobctl.api.doctor": ("doctor", "Checkup"),
    "jobctl.api.smoke": ("smoke", "Smoke"),
    "jobctl.api.debug": ("debug",),
    "jobctl.api.shell": ("shell",),
    "jobctl.api.prefetch": ("prefetch",),
    "jobctl.api.publish": ("publish", "Published"),
    "jobctl.login.report.status": ("RunStatus",),
    "jobctl.login.report.details": ("RunDetails",),
    "jobctl.login.accounting.usage": ("Usage",),
    "jobctl.login.report.why": ("Explanation",),
    "jobctl.login.report.logs": ("LogText",),
    "jobctl.core.errors": ("JobctlError", "InputError", "SchedulerError"),
    "jobctl.ranks.session": ("join", "attach", "Session"),
}

if TYPE_CHECKING:
    from jobctl.api.audit import audit
    from jobctl.api.cancel import cancel
    from jobctl.api.clean import Cleaning, clean
    from jobctl.api.debug import debug
    from jobctl.api.delete import Deletion, delete
    from jobctl.api.diff import diff
    from jobctl.api.doctor import Checkup, doctor
    from jobctl.api.estimate import estimate_model
    from jobctl.api.evaluate import evaluate
    from jobctl.api.export import Exported, export
    from jobctl.api.generate import generate
    from jobctl.api.groups import cancel_all, compare, group, wait_all
    from jobctl.api.import_recipe import import_recipe
    from jobctl.api.init import Initialised, init
    from jobctl.api.logs import logs
    from jobctl.api.prefetch import prefetch
    from jobctl.api.publish import Published, publish
    from jobctl.api.registry import Entry, registry
    from jobctl.api.report import HtmlReport, html_report
    from jobctl.api.rerun import Rerun, RerunPlan, rerun
    from jobctl.api.resume import resume
    from jobctl.api.run import run
    from jobctl.api.save import save
    from jobctl.api.schema import schema
    from jobctl.api.shell import shell
    from jobctl.api.show import show
    from jobctl.api.smoke import Smoke, smoke
    from jobctl.api.status import status
    from jobctl.api.submit import Plan, Submissions, Submitted, plan, submit
    from jobctl.api.tag import Tagged, tag
    from jobctl.api.usage import usage
    from jobctl.api.wait import wait
    from jobctl.api.watch import watch
    from jobctl.api.why import why
    from jobctl.core.errors import InputError, JobctlError, SchedulerError
    from jobctl.core.store.groups import Group
    from jobctl.login.accounting.audit import Audit
    from jobctl.login.accounting.usage import Usage
    from jobctl.login.recipes.conversion import Imported
    from jobctl.login.report.comparison import Comparison
    from jobctl.login.report.details import RunDetails
    from jobctl.login.report.live_view import Watched
    from jobctl.login.report.logs import LogText
    from jobctl.login.report.status import RunStatus
    from jobctl.login.report.why import Explanation
    from jobctl.login.reproduce.differences import Diff
    from jobctl.ranks.session import Session, attach, join

__all__ = [
    "Audit", "Checkup", "Cleaning", "Comparison", "Deletion", "Diff", "Entry", "Explanation", "Exported", "Group",
    "HtmlReport", "Imported", "Initialised", "InputError", "JobctlError", "LogText", "Plan", "Published", "Rerun",
    "RerunPlan", "RunDetails", "RunStatus", "SchedulerError", "Session", "Smoke", "Submissions", "Submitted", "Tagged",
    "Usage", "Watched", "attach", "audit", "cancel", "cancel_all", "clean", "compare", "debug", "delete", "diff",
    "doctor", "estimate_model", "evaluate", "export", "generate", "group", "html_report", "import_recipe", "init",
    "join", "logs", "plan", "prefetch", "publish", "registry", "rerun", "resume", "run", "save", "schema", "shell",
    "show", "smoke", "status", "submit", "tag", "usage", "wait", "wait_all", "watch", "why",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'jobctl' has no attribute {name!r}")
