"""Starting runs."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jobctl.api.locating import Reference, homes_to_search, locate_own
from jobctl.errors import SchedulerError, refuse
from jobctl.experiment.load import load
from jobctl.launch import inherit, start
from jobctl.launch.prepare import Prepared, prepare
from jobctl.reconcile.observe import observe_one
from jobctl.runs import attempts, placeholders
from jobctl.runs.files import Json
from jobctl.state.standing import RUNNING
from jobctl.state.training import ACTIVE

if TYPE_CHECKING:
    from jobctl.report.details import RunDetails
    from jobctl.report.logs import LogText

_WINDING_UP_S = 60


@dataclass(frozen=True)
class Submitted:
    id: str
    name: str
    dir: str
    job_id: str | None
    notes: list[str]


@dataclass(frozen=True)
class Plan:
    experiment: Json
    script: str
    eval_script: str | None
    deepspeed: Json | None
    estimate: Json | None
    notes: list[str]


def plan(
    file: Reference,
    overrides: Sequence[str] = (),
    *,
    cluster: str | None = None,
    local: bool = False,
    check: bool = True,
) -> list[Plan]:
    """What `submit` would do. Nothing is submitted or recorded."""
    prepared = _prepare(file, overrides, cluster, local, check)
    inherit.find(prepared)
    spec = prepared.spec
    return [
        Plan(
            experiment=placeholders.from_stored(prepared.experiment, {}),
            script=prepared.train_script,
            eval_script=prepared.eval_script if spec.evaluating and spec.evaluating.in_own_job else None,
            deepspeed=placeholders.from_stored(placeholders.to_stored(spec.deepspeed), {}),
            estimate=None,
            notes=prepared.notes,
        )
    ]


def submit(
    file: Reference,
    overrides: Sequence[str] = (),
    *,
    cluster: str | None = None,
    local: bool = False,
    check: bool = True,
    command: Sequence[str] | None = None,
) -> list[Submitted]:
    """Validates, records and submits. `command` goes into the record; by default it is the equivalent one."""
    prepared = _prepare(file, overrides, cluster, local, check)
    argv = command or _command("submit", file, overrides, cluster=cluster, local=local, no_check=not check)
    created, submission = start.submit_new(prepared, argv)
    return [Submitted(created.id, created.identity.name, str(created.dir), submission.job_id, prepared.notes)]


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
    from jobctl.launch.resume import prepare_resume, relaunch
    from jobctl.reconcile.outstanding import reconcile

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
            f"{found.id} is still {view.training.state}",
            f"stop it first with `jobctl save {found.id} --stop`",
        )
    prepared, checkpoint = prepare_resume(
        view, overrides, from_step=from_step, new_code=new_code, check=check, cluster=cluster
    )
    argv = command or _command("resume", found.id, overrides, from_step=from_step, new_code=new_code, cluster=cluster)
    submission = relaunch(view, prepared, checkpoint, argv)
    reconcile(found)
    notes = [
        f"going on from step {checkpoint.step}" if checkpoint else "starting from the beginning",
        *prepared.notes,
    ]
    return [Submitted(found.id, found.identity.name, str(found.dir), submission.job_id, notes)]


def run(
    file: Reference,
    overrides: Sequence[str] = (),
    *,
    cluster: str | None = None,
    check: bool = True,
    on_output: "Callable[[LogText], None] | None" = None,
    command: Sequence[str] | None = None,
) -> "RunDetails":
    """Trains inside the current allocation, from the main thread. It does not wait for evaluation jobs."""
    from jobctl.api.following import with_final_accounting
    from jobctl.launch import guest
    from jobctl.report import details
    from jobctl.report.logs import LogText, Reader, Selection

    emit = on_output or (lambda _: None)
    here = guest.find_allocation()
    origin = guest.origin_of(here, os.fspath(file))
    found = guest.earlier_run(homes_to_search(cluster), here, origin)
    if found is None:
        prepared = prepare(load(os.fspath(file), overrides, cluster), check=check, room=guest.room_of(here))
        found = start.create(
            prepared, command or _command("run", file, overrides, cluster=cluster, no_check=not check), origin
        )
        guest.claim(found, here)
        secrets, notes = prepared.loaded.secrets.needed, prepared.notes
    else:
        secrets, notes = (
            guest.written_secrets(os.fspath(file), overrides, cluster),
            ["the script was requeued, so its run goes on"],
        )
    for note in [f"run {found.id} in {found.dir}", *notes]:
        emit(LogText(f"jobctl: {note}\n", from_supervisor=True))
    if attempts.read_outcome(found, found.last_launch()) is None and found.last_launch() == 1:
        reader = Reader(found, Selection(), last_lines=0)
        with guest.supervised(found, here, secrets) as supervisor:
            running = True
            while running:
                time.sleep(0.2)
                running = supervisor.poll() is None
                for text in reader.read():
                    emit(text)
    return details.of(with_final_accounting(observe_one(found)))


def _prepare(file: Reference, overrides: Sequence[str], cluster: str | None, local: bool, check: bool) -> Prepared:
    return prepare(load(os.fspath(file), [*overrides, *(["backend=local"] if local else [])], cluster), check=check)


def _command(verb: str, subject: Reference, overrides: Sequence[str], **options: str | int | None) -> list[str]:
    given = {
        name.replace("_", "-"): value for name, value in options.items() if value is not None and value is not False
    }
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]
    return ["jobctl", verb, os.fspath(subject), *overrides, *flags]
