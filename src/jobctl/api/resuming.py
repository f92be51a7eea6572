"""Going on with a run that has ended."""

import time
from collections.abc import Sequence

from jobctl.api.locating import Reference, locate_own
from jobctl.api.submitting import Submitted, equivalent_command
from jobctl.errors import SchedulerError, refuse
from jobctl.launch.resume import prepare_resume, relaunch
from jobctl.reconcile.observe import observe_one
from jobctl.reconcile.outstanding import reconcile
from jobctl.state.standing import RUNNING
from jobctl.state.training import ACTIVE

_WINDING_UP_S = 60


def resume(
    run: Reference | None = None,
    overrides: Sequence[str] = (),
    *,
    from_step: int | None = None,
    new_code: bool = False,
    check: bool = True,
    cluster: str | None = None,
    command: Sequence[str] | None = None,
) -> list[Submitted]:
    """Goes on with a run that has ended, from its last checkpoint and with its own snapshot unless told."""

    found = locate_own(run, cluster)
    view, deadline = observe_one(found), time.monotonic() + _WINDING_UP_S
    # A cancelled job may still be writing a checkpoint.
    while view.training.state not in ACTIVE and not view.outage:
        if not any(job.phase == RUNNING and job.job.submission.step is None for job in view.live_jobs):
            break
        if time.monotonic() > deadline:
            raise SchedulerError(f"the last job of {found.id} is still ending; try again shortly")
        time.sleep(1)
        view = observe_one(found)
    if view.outage:
        raise SchedulerError(f"{view.outage}\n  cannot tell whether {found.id} still runs; try again later")
    if view.training.state in ACTIVE:
        raise refuse(
            f"{found.id} is still {view.training.state}", f"stop it first with `jobctl save {found.id} --stop`"
        )
    prepared, checkpoint = prepare_resume(
        view, overrides, from_step=from_step, new_code=new_code, check=check, cluster=cluster
    )
    argv = command or equivalent_command(
        "resume", found.id, overrides, from_step=from_step, new_code=new_code, cluster=cluster
    )
    submission = relaunch(view, prepared, checkpoint, argv)
    reconcile(found)
    notes = [f"going on from step {checkpoint.step}" if checkpoint else "starting from the beginning", *prepared.notes]
    return [Submitted(found.id, found.identity.name, str(found.dir), submission.job_id, notes)]
