"""A job's part in notifying: SLURM's mail, and the user's command."""

from jobctl.core.backends import control
from jobctl.core.errors import SchedulerError
from jobctl.core.reconcile import news
from jobctl.core.state.run_state import RunState
from jobctl.supervisor.context import JobContext


def tell_if_due(context: JobContext, run_state: RunState) -> None:
    """Call as any job ends."""
    wishes = context.spec.notify
    if not wishes:
        return
    found = news.take(run_state)
    if "mail" in wishes and context.here and not context.in_users_allocation and not context.submission.array:
        row = context.ask_queue()
        requeues = bool(context.stay.interrupted_by and row and row.requeueable)  # SLURM sends nothing for that
        try:
            if found or not requeues:
                control.mail_at_end(context.here.job_id, wishes["mail"] if found and not found.is_of_sweep else None)
        except SchedulerError as error:
            context.say(f"warning: could not arrange the mail: {error}")
    if found and "command" in wishes and not news.run_command(context.run, context.spec, found):
        context.say("warning: notify.command failed; `jobctl logs --job` has its output")
