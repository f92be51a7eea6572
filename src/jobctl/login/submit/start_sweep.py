"""Recording the runs of a prepared sweep, and queueing them as job arrays."""

import hashlib
import random
import time
from collections.abc import Sequence

from jobctl.core.backends.submitting import Refused, Unanswered
from jobctl.core.errors import refuse
from jobctl.core.reconcile import arrays, preparing
from jobctl.core.store import checkpoints, groups, jobs, requests
from jobctl.core.store.groups import GroupDir, Member, Roster
from jobctl.core.store.run import Run, current_user, new_id, new_ids
from jobctl.core.store.spec import Halving
from jobctl.login.config.schema import Sweep
from jobctl.login.submit import record, start
from jobctl.login.submit.prepare import PreparedRun
from jobctl.login.submit.sweeps import Candidate, PreparedSweep


def submit_sweep(sweep: PreparedSweep, argv: Sequence[str]) -> tuple[GroupDir, list[Run]]:
    group = sweep.group or _new_group(sweep)
    try:
        runs = _record_runs(group, sweep, argv)
        _queue(group, sweep, runs)
    except KeyboardInterrupt:
        cluster = sweep.new[0].prepared.spec.cluster if sweep.new else None
        raise start.interruption(group.id, cluster) from None
    return group, runs


def _new_group(sweep: PreparedSweep) -> GroupDir:
    first = sweep.new[0].prepared
    identity = groups.Group(new_id(), sweep.name, groups.SWEEP, current_user(), time.time(), str(first.loaded.file))
    return groups.create(first.home, identity)


def _record_runs(group: GroupDir, sweep: PreparedSweep, argv: Sequence[str]) -> list[Run]:
    if not sweep.new:
        return []
    by_id = dict(zip(new_ids(len(sweep.new)), sweep.new, strict=True))
    members = [Member(run_id, candidate.key, _shape_of(candidate.prepared)) for run_id, candidate in by_id.items()]
    if sweep.rules.halving:  # in the grid's own order, each run could be the best so far
        members = random.Random(sweep.rules.seed).sample(members, len(members))
    _give_up_unqueued(group, {member.key for member in members})
    group.add(Roster(members, sweep.rules.max_parallel))
    return [_create(group, sweep.rules, candidate, run_id, argv) for run_id, candidate in by_id.items()]


def _queue(group: GroupDir, sweep: PreparedSweep, runs: list[Run]) -> None:
    try:
        full_queue = arrays.advance(group, in_job=False, secrets=sweep.secrets)
    except Unanswered as error:
        sweep.notes.append(f"sbatch did not answer ({error}); submit again to be sure")
        return
    except Refused as refusal:
        if group.arrays():
            cause = f"SLURM took only some of the runs: {refusal}"
            raise refuse(cause, f"`jobctl cancel {group.id}` cancels them") from None
        for run in runs:
            preparing.withdraw(run, 1)
            record.remove(run)
        if sweep.group is None:
            checkpoints.discard(group.dir)
        raise
    if full_queue:
        words = full_queue.words.splitlines()[0].removeprefix("sbatch: error: ")
        sweep.notes.append(f"the queue has no room for them all ({words}); the rest go in as others end")


def _give_up_unqueued(group: GroupDir, keys: set[str]) -> None:
    """An earlier run of one of these keys that still waits its turn would now wait for ever."""
    for member in group.roster().members:
        if member.key not in keys:
            continue
        run = group.run(member.run)
        if run and not jobs.has_any(run):
            requests.post(run, requests.cancel(1))


def _shape_of(prepared: PreparedRun) -> str:
    """The same for runs whose batch scripts differ only in a comment, and which can so share an array."""
    lines = [line for line in prepared.train_script.splitlines() if not line.startswith("# ")]
    return hashlib.sha256(repr([lines, prepared.spec.train.sbatch]).encode(errors="replace")).hexdigest()[:8]


def _create(group: GroupDir, rules: Sweep, candidate: Candidate, run_id: str, argv: Sequence[str]) -> Run:
    prepared = candidate.prepared
    rungs = rules.halving
    if rungs and rungs.min_steps:
        halving = Halving(group=group.id, member=candidate.key, min_steps=rungs.min_steps, factor=rungs.factor)
        prepared = prepared.with_spec(halving=halving)
    origin = {"group": group.id, "group_name": group.identity.name, "varied": list(candidate.settings)}
    return start.create(prepared, argv, origin, run_id)
