"""When runs waited, trained and were evaluated, as the rows of a chart."""

import time

from jobctl.core.state import hours
from jobctl.core.state.job_state import WAITING, JobState
from jobctl.core.state.run_state import RunState
from jobctl.login.report.details import RunDetails
from jobctl.login.report.html_charts import Span

COLOURS = {
    "in the queue": "#b9bec7",
    "training": "#3b7dd8",
    "interrupted": "#e6a12b",
    "failed": "#d6493f",
    "evaluation job": "#2aa889",
}
_MOST_ROWS = 12  # of attempts, and of evaluations; more share one row

Rows = list[tuple[str, list[Span]]]


def of_run(run_state: RunState, run: RunDetails) -> Rows:
    attempts, evaluations = _attempts(run_state, run), _evaluations(run_state, thin=False)
    return [
        *(attempts if len(attempts) <= _MOST_ROWS else [("attempts", _joined(attempts))]),
        *(evaluations if len(evaluations) <= _MOST_ROWS else [("evaluations", _joined(evaluations))]),
    ]


def in_one_row(run_state: RunState, run: RunDetails) -> list[Span]:
    evaluating = [
        span for span in _joined(_evaluations(run_state, thin=True)) if span.colour != COLOURS["in the queue"]
    ]
    return [*_joined(_attempts(run_state, run)), *evaluating]


def _attempts(run_state: RunState, run: RunDetails) -> Rows:
    """Each with the wait in the queue that came before it."""
    waits = [wait for job in run_state.job_states.values() if job.job.submission.step is None for wait in _waits(job)]
    rows: Rows = []
    for attempt, told in zip(run_state.facts.attempts, run.attempts, strict=True):
        ended_at = hours.end_of(attempt, run_state.job_states[attempt.job_key].allocations)
        before = [wait for wait in waits if wait.start <= attempt.started_at and wait.end <= ended_at]
        waits = [wait for wait in waits if wait not in before]
        span = Span(attempt.started_at, ended_at, COLOURS.get(told.state, COLOURS["training"]))
        rows.append((f"attempt {attempt.number}", [*before, span]))
    return [*rows, ("waiting", waits)] if waits else rows


def _evaluations(run_state: RunState, *, thin: bool) -> Rows:
    failed = {each.step for each in run_state.evaluations.all if each.state == "failed"}
    rows: dict[str, list[Span]] = {}
    for job in run_state.job_states.values():
        if (step := job.job.submission.step) is not None:
            colour = COLOURS["failed" if step in failed else "evaluation job"]
            stays = [Span(at, at + each.elapsed_s, colour, thin) for each in job.allocations if (at := each.started_at)]
            rows.setdefault("evaluations" if job.job.collects else f"evaluation {step}", []).extend(_waits(job) + stays)
    return [(label, spans) for label, spans in rows.items() if spans]


def _waits(job: JobState) -> list[Span]:
    since, found = job.job.submission.submitted_at, []
    for allocation in job.allocations:
        started_at = allocation.started_at or since
        found.append((since, started_at))
        since = started_at + allocation.elapsed_s
    if job.phase == WAITING:
        found.append((since, time.time()))
    return [Span(start, end, COLOURS["in the queue"]) for start, end in found if end > start]


def _joined(rows: Rows) -> list[Span]:
    return [span for _, spans in rows for span in spans]
