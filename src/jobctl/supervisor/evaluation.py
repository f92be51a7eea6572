"""An evaluation job: one checkpoint, one start of the ranks."""

import time

from jobctl.runs import evaluations, jobs
from jobctl.runs.evaluations import Setback
from jobctl.scheduler import local
from jobctl.supervisor import crew as crews
from jobctl.supervisor import fault
from jobctl.supervisor.post import Post
from jobctl.supervisor.watch import Watch


def await_turn(post: Post) -> None:
    """Local evaluations share one machine, so they run one after another."""
    earlier = [job.submission for job in jobs.read_all(post.run) if job.submission.step is not None]
    earlier = [each for each in earlier if each.submitted_at < post.submission.submitted_at]
    while any(local.is_alive(each) for each in earlier) and not post.terminated_by:
        time.sleep(0.25)


def supervise(post: Post, step: int) -> bool:
    """Whether there is a result."""
    run, key = post.run, post.submission.key
    log_dir = evaluations.job_dir(run, step, key)
    # The folder is gone if `resume` went back to before this step.
    if not evaluations.read(run, step).result and log_dir.is_dir() and not post.cancel_requested:
        with crews.started(post, log_dir, {"JOBCTL_EVAL_STEP": str(step)}) as crew:
            post.say(f"evaluating step {step} on {', '.join(post.stay.nodes)}")
            watch = Watch(post, crew, log_dir)
            watch.until_end()
        if not (evaluations.read(run, step).result or watch.cancelled or post.terminated_by):
            why = watch.hang or fault.explain(crew, log_dir, post.stay.nodes, run.dir)
            post.say(f"error [{why.cause}]: {why.summary}")
            evaluations.write_setback(run, step, Setback(why.summary, key))
    return evaluations.read(run, step).result is not None
