"""Telling the user of the end, a failure or a budget stop: once, however many jobs and commands see it."""

import os
import subprocess
from typing import NamedTuple

from jobctl.core.reconcile.observe import observe, observe_one
from jobctl.core.state import budget
from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, claims, groups
from jobctl.core.store import spec as specs
from jobctl.core.store.groups import GroupDir
from jobctl.core.store.run import Run

_PATIENCE_S = 60


class News(NamedTuple):
    state: str
    message: str
    is_of_sweep: bool = False


def take(run_state: RunState) -> News | None:
    """The news of the run or its sweep, unless another process has taken it."""
    sweep = _sweep_of(run_state)
    if sweep:
        return _take_news_of_sweep(sweep)
    return _take_news_of_run(run_state)


def tell_if_sweep_has_ended(run_state: RunState) -> None:
    """For a command. A run that was cancelled while it waited has no job to do this."""
    sweep = _sweep_of(run_state)
    spec = run_state.facts.spec
    if sweep is None or "command" not in spec.notify or spec.missing_secrets():
        return
    news = _take_news_of_sweep(sweep)
    if news:
        run_command(run_state.facts.run, specs.read(run_state.facts.run, 1, with_secrets=True), news)


def run_command(run: Run, spec: specs.JobSpec, news: News) -> bool:
    """Runs notify.command, and returns whether it succeeded."""
    variables = {
        "JOBCTL_RUN_ID": run.id,
        "JOBCTL_RUN_DIR": str(run.dir),
        "JOBCTL_STATE": news.state,
        "JOBCTL_MESSAGE": news.message,
    }
    workdir = spec.workdir if os.path.isdir(spec.workdir) else None
    try:
        process = subprocess.run(
            ["bash", "-c", spec.notify["command"]],
            env=os.environ | variables,
            cwd=workdir,
            stdin=subprocess.DEVNULL,
            stdout=2,
            timeout=_PATIENCE_S,
        )
    except subprocess.TimeoutExpired:
        return False
    return process.returncode == 0


def _sweep_of(run_state: RunState) -> GroupDir | None:
    group = groups.group_of(run_state.facts.run)
    if group is None or group.identity.kind != groups.SWEEP:
        return None
    if run_state.facts.launch != 1:  # a run that was resumed speaks for itself
        return None
    return group


def _take_news_of_run(run_state: RunState) -> News | None:
    run = run_state.facts.run
    training = run_state.training
    is_over_budget = training.diagnosis is not None and training.diagnosis.cause == "budget"
    is_due = run_state.is_done or is_over_budget or training.state == "failed"
    if not is_due or not claims.take(run, f"notify-{run_state.facts.launch}"):
        return None
    gpu_hours = budget.spent_gpu_hours(run_state)
    message = f"{run.identity.name} (run {run.id}) {training.state} after {gpu_hours:.3g} GPU-hours"
    if training.reason:
        message += f": {training.reason}"
    return News(training.state, message)


def _take_news_of_sweep(group: GroupDir) -> News | None:
    """None until the last of its runs has trained."""
    likeliest_to_wait = _last_without_outcome(group)
    if likeliest_to_wait and not observe_one(likeliest_to_wait).has_ended:
        return None  # which spares most jobs a look at the whole sweep
    run_states = observe(group.runs())
    never_resumed = [run_state for run_state in run_states if run_state.facts.launch == 1]
    if not run_states or not all(run_state.has_ended for run_state in never_resumed):
        return None
    if not claims.take(run_states[-1].facts.run, "notify-sweep"):
        return None
    states = [run_state.training.state for run_state in run_states]
    tally = ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states)))
    message = f"{group.identity.name} (sweep {group.id}) has ended: {tally}"
    state_of_sweep = "failed" if "failed" in states else "completed"
    return News(state_of_sweep, message, is_of_sweep=True)


def _last_without_outcome(group: GroupDir) -> Run | None:
    for member in reversed(group.roster().members):
        run = group.run(member.run)
        if run and not attempts.has_outcome(run):
            return run
    return None
