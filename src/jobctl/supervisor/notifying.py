"""A job's part in notifying: SLURM's mail, and the user's command."""

from jobctl.core.backends import control
from jobctl.core.errors import SchedulerError
from jobctl.core.reconcile import news
from jobctl.core.state.view import View
from jobctl.supervisor.post import Post


def tell_if_due(post: Post, view: View) -> None:
    """Call as any job ends."""
    wishes = post.spec.notify
    if not wishes:
        return
    found = news.take(view)
    if "mail" in wishes and post.here and not post.is_guest and not post.submission.array:
        row = post.look()
        requeues = bool(post.stay.interrupted_by and row and row.requeueable)  # SLURM sends nothing for that
        try:
            if found or not requeues:
                control.mail_at_end(post.here.job_id, wishes["mail"] if found and not found.is_of_sweep else None)
        except SchedulerError as error:
            post.say(f"warning: could not arrange the mail: {error}")
    if found and "command" in wishes and not news.run_command(post.run, post.spec, found):
        post.say("warning: notify.command failed; `jobctl logs --job` has its output")
