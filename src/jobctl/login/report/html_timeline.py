"""When runs waited, trained and were evaluated, as the rows of a chart."""

import time

from jobctl.core.state import hours
from jobctl.core.state.job_state import WAITING, JobState
from jobctl.core.state.run_state import RunState
from jobctl.login.report import status
from jobctl.login.report.details import RunDetails
from jobctl.login.report.html_charts import Row, Span, all_spans

COLOURS = {
    "in the queue": "#b9bec7",
    "training": "#3b7dd8",
    "interrupted": "#e6a12b",
    "failed": "#d6493f",
    "evaluation job": "#2aa889",
}
_MOST_ROWS = 12  # of attempts, and of evaluations; more share one row


def rows_of_run(run_state: RunState, run: RunDetails) -> list[Row]:
    attempts = _attempt_rows(run_state, run)
    if len(attempts) > _MOST_ROWS:
        attempts = [Row("attempts", all_spans(attempts))]
    evaluations = _evaluation_rows(run_state, thin=False)
    if len(evaluations) > _MOST_ROWS:
        evaluations = [Row("evaluations", all_spans(evaluations))]
    return attempts + evaluations


def single_row(label: str, run_state: RunState, run: RunDetails) -> Row:
    """A run among others. Its evaluations lie over its attempts, without their waits."""
    spans = all_spans(_attempt_rows(run_state, run))
    for span in all_spans(_evaluation_rows(run_state, thin=True)):
        if span.colour != COLOURS["in the queue"]:
            spans.append(span)
    return Row(label, spans)


def _attempt_rows(run_state: RunState, run: RunDetails) -> list[Row]:
    """A row for each attempt, with the wait in the queue that came before it."""
    waits = []
    for job in run_state.job_states.values():
        if status.is_training(job):
            waits += _waits(job)
    rows = []
    for attempt, details in zip(run_state.facts.attempts, run.attempts, strict=True):
        ended_at = hours.end_of(attempt, run_state.job_states[attempt.job_key].allocations)
        waits_before = [wait for wait in waits if wait.start <= attempt.started_at and wait.end <= ended_at]
        waits = [wait for wait in waits if wait not in waits_before]
        span = Span(attempt.started_at, ended_at, COLOURS.get(details.state, COLOURS["training"]))
        rows.append(Row(f"attempt {attempt.number}", [*waits_before, span]))
    if waits:
        rows.append(Row("waiting", waits))
    return rows


def _evaluation_rows(run_state: RunState, *, thin: bool) -> list[Row]:
    failed_steps = {evaluation.step for evaluation in run_state.evaluations.all if evaluation.state == "failed"}
    spans_by_label: dict[str, list[Span]] = {}
    for job in run_state.job_states.values():
        step = job.job.submission.step
        if step is None:
            continue
        label = f"evaluation {step}"
        if job.job.collects:
            label = "evaluations"
        colour = COLOURS["evaluation job"]
        if step in failed_steps:
            colour = COLOURS["failed"]
        spans = spans_by_label.setdefault(label, [])
        spans += _waits(job)
        for allocation in job.allocations:
            if allocation.started_at:
                spans.append(Span(allocation.started_at, allocation.started_at + allocation.elapsed_s, colour, thin))
    return [Row(label, spans) for label, spans in spans_by_label.items() if spans]


def _waits(job: JobState) -> list[Span]:
    colour = COLOURS["in the queue"]
    queued_at = job.job.submission.submitted_at
    waits = []
    for allocation in job.allocations:
        started_at = allocation.started_at or queued_at
        waits.append(Span(queued_at, started_at, colour))
        queued_at = started_at + allocation.elapsed_s
    if job.phase == WAITING:
        waits.append(Span(queued_at, time.time(), colour))
    return [wait for wait in waits if wait.end > wait.start]
