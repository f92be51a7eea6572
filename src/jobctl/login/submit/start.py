"""Starting a launch: its first job, or the whole chain where jobs can neither requeue nor submit."""

import dataclasses
import time
from collections.abc import Sequence

from jobctl.core.backends import clusters, queries, submitting
from jobctl.core.backends.backend import backend_of
from jobctl.core.backends.submitting import Refused, Unanswered
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import Interrupted, SchedulerError
from jobctl.core.reconcile import dispatch, preparing
from jobctl.core.store import bad_nodes, jobs
from jobctl.core.store.files import Json
from jobctl.core.store.jobs import Submission
from jobctl.core.store.run import Run, current_user
from jobctl.core.units import short_duration
from jobctl.login.submit import inherit, record
from jobctl.login.submit.prepare import PreparedRun


def create(prepared: PreparedRun, argv: Sequence[str], origin: Json | None = None, run_id: str | None = None) -> Run:
    origin = origin or {}
    awaits_a_stage = "needs" in origin
    parent = None if awaits_a_stage else inherit.find(prepared)
    if parent:
        origin = origin | parent.origin
    run = record.new_run(prepared, origin, run_id)
    try:
        if parent:
            prepared = dataclasses.replace(prepared, spec=inherit.adopt(parent, run, prepared.spec))
        record.write_launch(run, 1, prepared, argv)
        record.publish(run, prepared)
    except BaseException:
        record.remove(run)
        raise
    return run


def submit_new(prepared: PreparedRun, argv: Sequence[str]) -> tuple[Run, Submission]:
    run = create(prepared, argv)
    return run, submit_first(run, prepared)


def submit_first(run: Run, prepared: PreparedRun) -> Submission:
    try:
        return submit_launch(run, 1, prepared)
    except Refused:
        record.remove(run)
        raise


def submit_launch(run: Run, launch: int, prepared: PreparedRun, behind: Sequence[str] = ()) -> Submission:
    try:
        return _submit_jobs(run, launch, prepared, behind)
    except KeyboardInterrupt:
        raise interruption(run.id, prepared.spec.cluster) from None


def interruption(owner_id: str, cluster: str | None) -> Interrupted:
    """What Ctrl-C has left of a run or a sweep. It ends sbatch too, perhaps after SLURM has taken the job."""
    fate = "SLURM may have taken a job"
    with passing_over(SchedulerError), clusters.on(cluster):
        rows = [row for row in queries.queue_of([current_user()]) if owner_id in row.name.split(".")]
        job_ids = dict.fromkeys(str(row.allocation.job_id).partition("_")[0] for row in rows if not row.has_ended)
        if job_ids:
            fate = f"SLURM has taken job {', '.join(job_ids)}"
    return Interrupted(f"Interrupted, but {fate}: see `jobctl status {owner_id}`, or `jobctl cancel {owner_id}`.")


def _submit_jobs(run: Run, launch: int, prepared: PreparedRun, behind: Sequence[str]) -> Submission:
    spec = prepared.spec
    chain = _queue_data_and_training(run, launch, prepared, behind)
    if spec.evaluating and spec.evaluating.in_own_job and not spec.may_submit:
        _queue_collectors(run, launch, prepared, [str(link.job_id) for link in chain])
    if backend_of(spec).uses_slurm:
        _note_excluded_nodes(run, prepared)
    return chain[0]


def _queue_data_and_training(run: Run, launch: int, prepared: PreparedRun, behind: Sequence[str]) -> list[Submission]:
    for_data = preparing.queue(run, launch, prepared.spec, after=behind, secrets=prepared.loaded.secrets.needed)
    try:
        return _queue_training(run, launch, prepared, [*behind, *for_data])
    except Refused as refusal:
        preparing.withdraw(run, launch)
        if not (for_data and refusal.is_about_count):
            raise
    prepared.notes.append("the queue has no room for two jobs, so the training job prepares the data itself")
    return _queue_training(run, launch, prepared, behind)


def _queue_training(run: Run, launch: int, prepared: PreparedRun, behind: Sequence[str]) -> list[Submission]:
    spec = prepared.spec
    secrets = prepared.loaded.secrets.needed
    send = submitting.sbatch
    if backend_of(spec).sends_through_submitit:
        from jobctl.login.submit.through_submitit import send  # submitit is slow to import
    chain: list[Submission] = []
    while len(chain) < spec.recovery.jobs_ahead:
        key = jobs.next_key(jobs.read_all(run), None)
        after = [*behind, *(str(link.job_id) for link in chain)]
        try:
            link = dispatch.submit(run, launch, spec, key, after=after, secrets=secrets, send=send)
        except (Refused, Unanswered) as error:
            if chain:
                prepared.notes.append(f"only {len(chain)} of the chain's jobs were queued: {error}")
                break
            if isinstance(error, Refused):
                raise
            advice = f"SLURM may still have taken the job: check `jobctl status {run.id}` before you submit again"
            raise SchedulerError(f"{error}\n  {advice}") from None
        if link is None:
            raise SchedulerError(f"another process is submitting {run.id}")
        chain.append(link)
    return chain


def _note_excluded_nodes(run: Run, prepared: PreparedRun) -> None:
    excluded = dispatch.excluded_nodes(run, prepared.spec.train)
    for failure in bad_nodes.to_avoid(run):
        if failure.node in excluded:
            ago = short_duration(time.time() - failure.at)
            prepared.notes.append(f"keeping off {failure.node}: {failure.cause} in run {failure.run_id}, {ago} ago")


def _queue_collectors(run: Run, launch: int, prepared: PreparedRun, after: list[str]) -> None:
    """One after another, since each has only one evaluation's time limit. Those not needed are cancelled."""
    secrets = prepared.loaded.secrets.needed
    for _ in range(prepared.loaded.experiment.recovery.chain):
        key = jobs.next_key(jobs.read_all(run), jobs.ANY_STEP)
        try:
            link = dispatch.submit(run, launch, prepared.spec, key, step=jobs.ANY_STEP, after=after, secrets=secrets)
        except (Refused, Unanswered) as error:
            prepared.notes.append(f"an evaluation job was not queued, so `jobctl eval` may be needed: {error}")
            return
        if link:
            after = [*after, str(link.job_id)]
