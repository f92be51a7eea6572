"""For `jobctl doctor`: whether a job may submit and requeue here, found out by doing both."""

from jobctl.core.backends import control, submitting
from jobctl.core.errors import SchedulerError
from jobctl.core.store import files
from jobctl.supervisor.post import Post


def try_submitting(post: Post) -> None:
    try:
        control.cancel([submitting.held_job(post.shape.sbatch, f"{post.submission.name}.probe")])
        _record(post, "submit", None)
    except SchedulerError as error:
        _record(post, "submit", str(error))


def try_requeueing(post: Post) -> None:
    """The run has its outcome, so the requeued job is cancelled, or else exits at once."""
    assert post.here is not None
    _record(post, "requeue", None)  # first, since success ends this job
    try:
        control.requeue(post.here.job_id, [])
    except SchedulerError as error:
        _record(post, "requeue", str(error))


def _record(post: Post, name: str, refusal: str | None) -> None:
    files.write_json(post.run.dir / "doctor" / f"{name}.json", {"refusal": refusal})
