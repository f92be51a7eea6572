"""The arguments and options that several commands share."""

import os
import re
import sys
from typing import TYPE_CHECKING

import click

from jobctl.core.errors import JobctlError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


def complete_run(context: click.Context, parameter: click.Parameter, start: str) -> "list[CompletionItem]":
    """The names and ids of runs, sweeps and pipelines. Where none fits: files, such as a log or a run's folder."""
    from click.shell_completion import CompletionItem  # only a shell that completes pays for these

    from jobctl.api.completion import complete

    try:
        words = complete(start, cluster=context.params.get("cluster"))
    except (JobctlError, OSError):  # the command will say what is wrong
        words = {}
    # Each shell's script has its own separators, which a description must not hold.
    items = [CompletionItem(word, help=re.sub(r"[^\w .+@/-]", "?", meaning)) for word, meaning in words.items()]
    return items or complete_file(context, parameter, start)


def complete_file(context: click.Context, parameter: click.Parameter, start: str) -> "list[CompletionItem]":
    return click.Path().shell_complete(context, parameter, start)


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
cluster = click.option("--cluster", metavar="NAME|PATH", help="The cluster profile.", shell_complete=complete_file)
no_check = click.option("--no-check", is_flag=True, help="Skip the checks of arguments, model, data and cluster.")
local = click.option("--local", is_flag=True, help="Run on this machine, without SLURM.")
wait = click.option("--wait", is_flag=True, help="Watch until training and its evaluations have ended.")
force = click.option(
    "--force", is_flag=True, help="Go ahead despite the budget, the grant, or inputs that have changed."
)
anew = click.option("--anew", is_flag=True, help="Start all of a sweep, although some of its runs exist.")
run = click.argument("run", required=False, shell_complete=complete_run)
file = click.argument("file", shell_complete=complete_file)
overrides = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")


def command_line() -> list[str]:
    return ["jobctl", *sys.argv[1:]]


def run_and_overrides(run: str | None, overrides: tuple[str, ...]) -> tuple[str | None, tuple[str, ...]]:
    """The run and the overrides. Where the run is left out, click has taken the first override for it."""
    if run is not None and _is_override(run):
        return None, (run, *overrides)
    return run, overrides


def _is_override(word: str) -> bool:
    key, equals, _ = word.partition("=")
    return bool(equals) and "/" not in key and not os.path.exists(word)
