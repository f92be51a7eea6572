"""Reading a run's logs."""

import dataclasses
from collections.abc import Callable, Iterator

from jobctl.api.following import follow_all
from jobctl.api.locating import Reference, locate
from jobctl.core.errors import refuse
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.state.run_state import RunState
from jobctl.login.report.logs import LogText, Reader, Selection


def logs(
    run: Reference | None = None,
    *,
    follow: bool = False,
    lines: int | None = None,
    rank: int = 0,
    all_ranks: bool = False,
    eval_step: int | None = None,
    job: bool = False,
    raw: bool = False,
    on_unfinished: Callable[[str], None] | None = None,
    cluster: str | None = None,
) -> Iterator[LogText]:
    """A run's output over all attempts, or an evaluation's. With `follow`, until that work has ended.

    Unless `raw`, a progress bar gives its last state, once its line ends; `on_unfinished` gets those in between.
    """
    if all_ranks and (rank or job or raw):
        raise refuse("--all-ranks does not go with --rank, --job or --raw", "leave one out")
    run_state = observe_one(locate(run, cluster))
    selection = _checked(run_state, Selection(rank, eval_step, job, not raw, all_ranks), follow)
    return _read_logs(run_state, selection, lines, follow, on_unfinished)


def _read_logs(
    run_state: RunState,
    selection: Selection,
    lines: int | None,
    follow: bool,
    on_unfinished: Callable[[str], None] | None,
) -> Iterator[LogText]:
    reader = Reader(run_state.facts.run, selection, lines)
    said_anything = False
    for (latest,) in follow_all([run_state]):
        last = not follow or _has_ended(latest, selection.eval_step)
        for text in reader.read(last=last):
            said_anything = True
            yield text
        if not (said_anything or reader.unfinished):
            said_anything = True
            yield LogText(f"no output so far; the run is {latest.training.state}\n", from_supervisor=True)
        if last:
            return
        if on_unfinished and reader.unfinished:
            on_unfinished(reader.unfinished)


def _checked(run_state: RunState, selection: Selection, following: bool) -> Selection:
    facts = run_state.facts
    step = selection.eval_step
    steps = [evaluation.step for evaluation in run_state.evaluations.all]
    may_come = following and not run_state.settled
    if step is not None and step not in steps and not may_come:
        has = ", ".join(map(str, steps)) or "none"
        raise refuse(f"{facts.run.id} has no evaluation of step {step}", f"it has: {has}")
    shape = facts.spec.shape(evaluating=step is not None)
    ranks = max([shape.tasks, *(len(attempt.ranks) for attempt in facts.attempts)])
    if selection.rank >= ranks:
        raise refuse(f"{facts.run.id} has no rank {selection.rank}", f"its ranks are 0 to {ranks - 1}")
    if step is None:
        never_started = not (facts.attempts or facts.run.prepared_launches()) and run_state.training.state == "failed"
        return dataclasses.replace(selection, job=selection.job or never_started)
    had_own_job = any(record.step == step and record.job_key for record in facts.evaluations)
    if facts.spec.evaluating and not facts.spec.evaluating.in_own_job and not had_own_job:
        return dataclasses.replace(selection, eval_step=None)  # it is in training's log
    return selection


def _has_ended(run_state: RunState, eval_step: int | None) -> bool:
    """Whether training has, or else the evaluation of this step."""
    if run_state.settled:
        return True
    is_known = eval_step is None or any(evaluation.step == eval_step for evaluation in run_state.evaluations.all)
    has_job = any(live.job.submission.step == eval_step for live in run_state.live_jobs)
    return is_known and not has_job and eval_step not in run_state.evaluations.outstanding
