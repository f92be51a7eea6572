"""Preparing and submitting the runs of a sweep. Submitting it again starts what is missing or has failed."""

import dataclasses
import hashlib
import math
import os
import random
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from jobctl.core.backends.submitting import Refused, Unanswered
from jobctl.core.errors import InputError, Problem, refuse
from jobctl.core.reconcile import arrays
from jobctl.core.reconcile.observe import observe
from jobctl.core.state.run_state import RunState
from jobctl.core.store import checkpoints, groups, homes, jobs, placeholders, requests, turns
from jobctl.core.store.files import Json
from jobctl.core.store.groups import Campaign, Member, Roster
from jobctl.core.store.run import Run, current_user, new_id, new_ids
from jobctl.core.store.spec import JobSpec
from jobctl.login.checks import storage
from jobctl.login.config import compose, sweeps
from jobctl.login.config.document import Node
from jobctl.login.config.load import LoadedExperiment, WrittenExperiment, settle
from jobctl.login.config.schema import Sweep
from jobctl.login.config.sweeps import Point
from jobctl.login.snapshot import code_changes
from jobctl.login.submit import record, repeats, start
from jobctl.login.submit.prepare import PreparedRun, prepare
from jobctl.login.submit.shared import Shared

_TO_BE_REPEATED = ("failed", "cancelled", "unknown")
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Candidate:
    prepared: PreparedRun
    settings: Json
    key: str


@dataclass(frozen=True)
class PreparedSweep:
    name: str
    rules: Sweep
    new: list[Candidate]
    group: Campaign | None  # of an earlier submission
    notes: list[str]
    secrets: dict[str, str]


def prepare_sweep(
    written: WrittenExperiment,
    cluster: str | None,
    *,
    check: bool,
    force: bool,
    anew: bool,
    turn: ExitStack | None = None,
) -> PreparedSweep:
    """A submission gives `turn`, and ends it when it has queued the runs."""
    title, node = written.section("name"), written.section("sweep")
    assert title is not None and node is not None
    rules, found = sweeps.expand(written)
    points = list(found)
    shared = Shared()
    candidates: dict[str, Candidate] = {}
    for point in points:
        _add_rules(point.written.root, rules, node, len(points))
        loaded = settle(point.written, cluster)
        if loaded.experiment.name == title.value:
            loaded.experiment.name = _name_of(str(title.value), _without_secrets(point, loaded, points))
        prepared = prepare(loaded, check=check, force=force, shared=shared)
        key = repeats.digest(prepared, point.settings)
        candidates.setdefault(key, Candidate(prepared, point.settings, key))
    outputs = list(filter(None, (each.prepared.loaded.experiment.output for each in candidates.values())))
    if len(set(outputs)) < len(outputs):
        remedy = "remove output, or put a swept key in its name, as in answers-${generation.seed}.jsonl"
        raise InputError(Problem(node.origin.where, "several runs would write the same output", remedy))
    first = next(iter(candidates.values())).prepared
    name = written.file.stem if "${" in str(title.value) else str(title.value)
    notes = [f"{len(points) - len(candidates)} of its runs would repeat others, and are left out"] * (
        len(points) > len(candidates)
    )
    if rules.halving:
        _settle_halving(rules, first, node)
    if turn is not None:  # from the look at earlier submissions until this one is queued
        homes.make(first.home)
        turn.enter_context(turns.at_group(first.home, str(first.loaded.file)))
    group = None if anew else _earlier(first, name, set(candidates))
    new = _missing(group, candidates, notes, may_mix=force) if group else list(candidates.values())
    estimates = [
        each.prepared.estimate for each in new if each.prepared.estimate and each.prepared.estimate["disk_gib"]
    ]
    if check and estimates and not rules.halving:
        storage.check_room(
            first.loaded, first.home, sum(each["disk_gib"] for each in estimates), estimates[0]["checkpoint_gib"]
        )
        first.loaded.findings.raise_if_any()
    if not first.spec.may_submit:
        notes.append("jobs cannot submit jobs here, so what is left over, evaluations too, needs `jobctl wait`")
    return PreparedSweep(name, rules, new, group, notes, written.secrets.needed)


def submit_sweep(sweep: PreparedSweep, argv: Sequence[str]) -> tuple[Campaign, list[Run]]:
    group = sweep.group
    if group is None:
        first = sweep.new[0].prepared
        identity = groups.Group(new_id(), sweep.name, groups.SWEEP, current_user(), time.time(), str(first.loaded.file))
        group = groups.create(first.home, identity)
    try:
        return group, _submit_into(group, sweep, argv)
    except KeyboardInterrupt:
        raise start.interruption(group.id, sweep.new[0].prepared.spec.cluster if sweep.new else None) from None


def _submit_into(group: Campaign, sweep: PreparedSweep, argv: Sequence[str]) -> list[Run]:
    runs = []
    if sweep.new:
        members = [
            Member(run_id, each.key, _shape_of(each.prepared))
            for run_id, each in zip(new_ids(len(sweep.new)), sweep.new, strict=True)
        ]
        # In the grid's own order, each run of a halving sweep could be the best so far.
        order = random.Random(sweep.rules.seed).sample(members, len(members)) if sweep.rules.halving else members
        _give_up_unqueued(group, {member.key for member in members})
        group.add(Roster(order, sweep.rules.max_parallel))
        runs = [
            _create(group, sweep.rules, each, member, argv) for each, member in zip(sweep.new, members, strict=True)
        ]
    try:
        if full := arrays.advance(group, in_job=False, secrets=sweep.secrets):
            words = full.words.splitlines()[0].removeprefix("sbatch: error: ")
            sweep.notes.append(f"the queue has no room for them all ({words}); the rest go in as others end")
    except Unanswered as error:
        sweep.notes.append(f"sbatch did not answer ({error}); submit again to be sure")
    except Refused as refusal:
        if group.arrays():
            raise refuse(
                f"SLURM took only some of the runs: {refusal}", f"`jobctl cancel {group.id}` cancels them"
            ) from None
        for run in runs:
            record.remove(run)
        if sweep.group is None:
            checkpoints.discard(group.dir)
        raise
    return runs


def _give_up_unqueued(group: Campaign, keys: set[str]) -> None:
    """An earlier run of one of these keys that still waits its turn would now wait for ever."""
    for member in group.roster().members:
        run = group.run(member.run) if member.key in keys else None
        if run and not jobs.read_all(run):
            requests.post(run, requests.cancel(1))


def _add_rules(root: Node, rules: Sweep, sweep: Node, size: int) -> None:
    if rules.gpu_hours:
        if own := root.find("budget", "gpu_hours"):
            raise InputError(
                Problem(own.origin.where, "sweep.gpu_hours gives each run its budget", "remove one of the two")
            )
        origin = (sweep.child("gpu_hours") or sweep).origin
        compose.assign(root, ["budget", "gpu_hours"], Node(repr(rules.gpu_hours / size), origin))
    if rules.halving and (metric := sweep.find("halving", "metric")):
        if (best := root.find("evaluation", "best")) and best.value != metric.value:
            raise InputError(
                Problem(metric.origin.where, "halving goes by evaluation.best, which differs", "remove one of the two")
            )
        compose.assign(root, ["evaluation", "best"], metric.copy())


def _settle_halving(rules: Sweep, first: PreparedRun, sweep: Node) -> None:
    assert rules.halving is not None
    spec, rule, where = first.spec, first.spec.evaluating, (sweep.child("halving") or sweep).origin.where
    if rule is None or not (
        spec.program
        or (
            rule.metrics and rule.best.partition("/")[0] not in [*rule.commands, *(rule.lm_eval or {}).get("tasks", [])]
        )
    ):
        raise InputError(Problem(where, "halving needs a metric on evaluation data", "add data.eval or data.holdout"))
    steps = (
        spec.training.get("max_steps", 0)
        if spec.training.get("max_steps", 0) > 0
        else first.estimate and first.estimate["steps"]
    )
    if rules.halving.min_steps is None and not steps:
        raise InputError(
            Problem(where, "the length of these runs is not known here", "set halving.min_steps to the first rung")
        )
    rules.halving.min_steps = rules.halving.min_steps or max(1, math.ceil((steps or 0) / rules.halving.factor**2))


def _without_secrets(point: Point, loaded: LoadedExperiment, points: list[Point]) -> Json:
    """A secret is named by its place among its key's values."""
    settings = dict(point.settings)
    for key, value in point.settings.items():
        node = loaded.findings.root.find(*key.split("."))
        if node and "${" not in str(value) and loaded.secrets.used_in(node):
            values = list(dict.fromkeys(str(each.settings[key]) for each in points if key in each.settings))
            settings[key] = f"secret{values.index(str(value)) + 1}"
    return settings


def _name_of(title: str, settings: Json) -> str:
    """The same for the same settings, however the sweep grows."""
    values = "-".join(re.sub(r"[^\w.+-]+", "", os.path.basename(str(value))) for value in settings.values())
    if len(values) > _LONGEST_NAME:
        values = f"{values[: _LONGEST_NAME - 7]}-{hashlib.sha256(values.encode()).hexdigest()[:6]}"
    return f"{title}-{values or 'base'}"


def _earlier(first: PreparedRun, name: str, keys: set[str]) -> Campaign | None:
    own = (name, groups.SWEEP, current_user(), str(first.loaded.file))
    for group in groups.newest_first([first.home]):
        identity = group.identity
        if (identity.name, identity.kind, identity.user, identity.file) == own and any(
            each.key in keys for each in group.roster().members
        ):
            return group
    return None


def _missing(group: Campaign, candidates: dict[str, Candidate], notes: list[str], *, may_mix: bool) -> list[Candidate]:
    arrays.settle(group)
    known = {
        each.key: run for each in group.roster().members if each.key in candidates and (run := group.run(each.run))
    }
    run_states = dict(zip(known, observe(list(known.values())), strict=True))
    if outage := next((run_state.outage for run_state in run_states.values() if run_state.outage), None):
        raise Refused(f"cannot tell which runs of {group.id} have failed: {outage}")
    kept = {key: run_state for key, run_state in run_states.items() if not _is_to_be_repeated(run_state)}
    pairs = [
        (run_state.facts.spec, candidates[key].prepared)
        for key, run_state in kept.items()
        if not run_state.facts.damage
    ]
    change = _change_in_code(pairs) or _change_in_inputs(pairs)
    if change:
        cause = f"{change} since sweep {group.id} was submitted"
        if not may_mix:
            remedy = "add --anew to start all its runs again, or --force to keep those that it has and add the rest"
            raise refuse(cause, remedy)
        notes.append(f"{cause}; without --anew, its runs are of two versions")
    if kept:
        notes.append(f"sweep {group.id} already has {len(kept)} of these runs; --anew starts them all again")
    return [each for key, each in candidates.items() if key not in kept]


def _is_to_be_repeated(run_state: RunState) -> bool:
    """A secret that only this run has went with its submission, so nothing else can queue it."""
    if run_state.training.awaits_first_job and not run_state.has_ended:
        return (
            any(placeholders.is_one_runs_secret(name) for name in run_state.facts.spec.secrets)
            and not run_state.facts.jobs
        )
    return run_state.training.state in _TO_BE_REPEATED


def _change_in_code(pairs: list[tuple[JobSpec, PreparedRun]]) -> str | None:
    """Each pair is a run as it was submitted and as it would be now. Its key holds neither code nor model."""
    distinct = {(then.code.snapshot, now.spec.code.snapshot): (then, now) for then, now in pairs if then.reads_project}
    for then, now in distinct.values():
        if now.snapshot.archive is None:
            continue
        passed_over = {str(now.loaded.file), *now.loaded.files}
        names = code_changes.since(then.code, now.home, now.snapshot.archive, passed_over)
        if names:
            return f"the code has changed ({code_changes.described(names)})"
    return None


def _change_in_inputs(pairs: list[tuple[JobSpec, PreparedRun]]) -> str | None:
    for then, now in pairs:
        for key, commit in now.spec.commits.items():
            if then.commits.get(key, commit) != commit:
                return f"{key.partition(':')[2].removesuffix('@')} has changed on the hub"
        if then.model_files and now.spec.model_files and then.model_files != now.spec.model_files:
            return f"the model in {os.path.dirname(now.spec.model_files[0].path)} has changed"
    return None


def _shape_of(prepared: PreparedRun) -> str:
    """Runs whose batch scripts differ only in a comment."""
    lines = [line for line in prepared.train_script.splitlines() if not line.startswith("# ")]
    return hashlib.sha256(repr([lines, prepared.spec.train.sbatch]).encode(errors="replace")).hexdigest()[:8]


def _create(group: Campaign, rules: Sweep, candidate: Candidate, member: Member, argv: Sequence[str]) -> Run:
    prepared = candidate.prepared
    if rules.halving:
        halving = {
            "group": group.id,
            "member": member.key,
            "min_steps": rules.halving.min_steps,
            "factor": rules.halving.factor,
        }
        prepared = dataclasses.replace(prepared, spec=dataclasses.replace(prepared.spec, halving=halving))
    origin = {"group": group.id, "group_name": group.identity.name, "varied": list(candidate.settings)}
    return start.create(prepared, argv, origin, member.run)
