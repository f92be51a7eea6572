"""Telling the user of the end, a failure or a budget stop: once, however many jobs and commands see it."""

import os
import subprocess
from typing import NamedTuple

from jobctl.core.reconcile.observe import observe
from jobctl.core.state import budget
from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, claims, groups
from jobctl.core.store import spec as specs
from jobctl.core.store.groups import Campaign
from jobctl.core.store.run import Run

_PATIENCE_S = 60


class News(NamedTuple):
    state: str
    message: str
    is_of_sweep: bool = False


def take(run_state: RunState) -> News | None:
    """What there is to tell, unless another process has taken it."""
    sweep = _sweep_of(run_state)
    return _of_sweep(sweep) if sweep else _of_run(run_state)


def tell_if_sweep_has_ended(run_state: RunState) -> None:
    """For a command. A run that was cancelled while it waited has no job to do this."""
    sweep, spec = _sweep_of(run_state), run_state.facts.spec
    if sweep and "command" in spec.notify and not spec.missing_secrets() and (news := _of_sweep(sweep)):
        run_command(run_state.facts.run, specs.read(run_state.facts.run, 1, with_secrets=True), news)


def run_command(run: Run, spec: specs.JobSpec, news: News) -> bool:
    """Whether it succeeded."""
    told = {
        "JOBCTL_RUN_ID": run.id,
        "JOBCTL_RUN_DIR": str(run.dir),
        "JOBCTL_STATE": news.state,
        "JOBCTL_MESSAGE": news.message,
    }
    try:
        done = subprocess.run(
            ["bash", "-c", spec.notify["command"]],
            env=os.environ | told,
            cwd=spec.workdir if os.path.isdir(spec.workdir) else None,
            stdin=subprocess.DEVNULL,
            stdout=2,
            timeout=_PATIENCE_S,
        )
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


def _sweep_of(run_state: RunState) -> Campaign | None:
    """A run that was resumed speaks for itself."""
    group = groups.of(run_state.facts.run)
    return group if group and group.identity.kind == groups.SWEEP and run_state.facts.launch == 1 else None


def _of_run(run_state: RunState) -> News | None:
    run, training = run_state.facts.run, run_state.training
    over_budget = training.diagnosis is not None and training.diagnosis.cause == "budget"
    is_due = run_state.is_done or over_budget or training.state == "failed"
    if not (is_due and claims.take(run, f"notify-{run_state.facts.launch}")):
        return None
    said = (
        f"{run.identity.name} (run {run.id}) {training.state} after {budget.spent_gpu_hours(run_state):.3g} GPU-hours"
    )
    return News(training.state, said + (f": {training.reason}" if training.reason else ""))


def _of_sweep(group: Campaign) -> News | None:
    """When the last of its runs has trained."""
    members = group.roster().members
    likeliest_to_wait = filter(None, (group.run(each.run) for each in reversed(members)))
    unsure = next((run for run in likeliest_to_wait if not attempts.has_outcome(run)), None)
    if unsure and not observe([unsure])[0].has_ended:  # which spares most jobs a look at the whole sweep
        return None
    run_states = observe(group.runs())
    if not run_states or not all(run_state.has_ended or run_state.facts.launch > 1 for run_state in run_states):
        return None
    if not claims.take(run_states[-1].facts.run, "notify-sweep"):
        return None
    states = [run_state.training.state for run_state in run_states]
    tally = ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states)))
    message = f"{group.identity.name} (sweep {group.id}) has ended: {tally}"
    return News("failed" if "failed" in states else "completed", message, is_of_sweep=True)
