"""Running one rank at the user's terminal."""

from collections.abc import Sequence

from jobctl.api.following import with_final_accounting
from jobctl.api.locating import Reference, path_or_none
from jobctl.api.recorded_command import equivalent_command
from jobctl.core.errors import SchedulerError
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.store import jobs
from jobctl.login.report import details
from jobctl.login.report.details import RunDetails
from jobctl.login.submit import attended, record, start
from jobctl.login.submit.trials import prepare_trial


def debug(
    file: Reference | None = None,
    overrides: Sequence[str] = (),
    *,
    words: Sequence[str] = (),
    local: bool = False,
    cluster: str | None = None,
    check: bool = True,
    command: Sequence[str] | None = None,
) -> RunDetails:
    """One rank of the live code on a node, with this terminal and no watchdog. Call from the main thread."""
    prepared = prepare_trial("debug", path_or_none(file), overrides, cluster, local=local, check=check, words=words)
    argv = command or equivalent_command(
        "debug", file, overrides, words, cluster=cluster, local=local, no_check=not check
    )
    run = start.create(prepared, argv)
    code = None
    try:
        code = attended.debug(run, prepared)
    finally:
        never_started = not jobs.read_all(run)[0].clocks
        if never_started:
            record.remove(run)
    if never_started:
        raise SchedulerError(f"the job ended with code {code} before the program started, for the reason above")
    return details.describe(with_final_accounting(observe_one(run)))
