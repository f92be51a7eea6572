"""A job's part in notifying: SLURM's mail, and the user's command."""

from jobctl.core.backends import control
from jobctl.core.errors import SchedulerError
from jobctl.core.reconcile import news
from jobctl.core.state.run_state import RunState
from jobctl.supervisor.context import JobContext


def tell_if_due(context: JobContext, run_state: RunState) -> None:
    """Tells the user the run's news, if it has any. Call as any job ends."""
    notify = context.spec.notify
    if not notify:
        return
    run_news = news.take(run_state)
    if "mail" in notify and context.is_own_slurm_job and not context.submission.array:
        _arrange_mail(context, notify["mail"], run_news)
    if run_news and "command" in notify:
        succeeded = news.run_command(context.run, context.spec, run_news)
        if not succeeded:
            context.say("warning: notify.command failed; `jobctl logs --job` has its output")


def _arrange_mail(context: JobContext, address: str, run_news: news.News | None) -> None:
    """Has SLURM send mail at this job's end if there is news of the run itself, and else send none."""
    assert context.allocation is not None
    row = context.ask_queue()
    will_be_requeued = context.clock.interrupted_by and row and row.requeueable
    if will_be_requeued and not run_news:  # SLURM sends nothing for that
        return
    recipient = None
    if run_news and not run_news.is_of_sweep:
        recipient = address
    try:
        control.mail_at_end(context.allocation.job_id, recipient)
    except SchedulerError as error:
        context.say(f"warning: could not arrange the mail: {error}")
