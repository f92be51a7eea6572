"""For `jobctl doctor`: whether a job may submit and requeue here, found out by doing both."""

from jobctl.core.backends import control, submitting
from jobctl.core.errors import SchedulerError
from jobctl.core.store import files
from jobctl.supervisor.context import JobContext


def try_submitting(context: JobContext) -> None:
    try:
        job_id = submitting.held_job(context.shape.sbatch, f"{context.submission.name}.probe")
        control.cancel([job_id])
        _record(context, "submit", None)
    except SchedulerError as error:
        _record(context, "submit", str(error))


def try_requeueing(context: JobContext) -> None:
    """The run has its outcome, so the requeued job is cancelled, or else exits at once."""
    assert context.allocation is not None
    _record(context, "requeue", None)  # first, since success ends this job
    try:
        control.requeue(context.allocation.job_id, [])
    except SchedulerError as error:
        _record(context, "requeue", str(error))


def _record(context: JobContext, name: str, refusal: str | None) -> None:
    files.write_json(context.run.doctor_dir / f"{name}.json", {"refusal": refusal})
