"""Planning and submitting experiments."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from jobctl.api.locating import Reference
from jobctl.core.backends import clusters as slurm_clusters
from jobctl.core.errors import InputError, Problem
from jobctl.core.store import jobs, placeholders
from jobctl.core.store.files import Json
from jobctl.core.store.groups import Group
from jobctl.core.store.run import Run
from jobctl.login.checks import cluster as clusters
from jobctl.login.config.load import WrittenExperiment, read, settle
from jobctl.login.submit import grants, inherit, repeats, start
from jobctl.login.submit.prepare import PreparedRun, prepare


@dataclass(frozen=True)
class Submitted:
    id: str
    name: str
    dir: str
    job_id: str | None  # None also for a run that waits its turn
    notes: list[str]


class Submissions(list[Submitted]):
    """The runs that were started. Of a sweep that is submitted again, that may be none."""

    def __init__(self, runs: Iterable[Submitted], group: Group | None = None, notes: Iterable[str] = ()) -> None:
        super().__init__(runs)
        self.group = group  # the sweep or pipeline
        self.notes = list(dict.fromkeys([*(note for run in self for note in run.notes), *notes]))


@dataclass(frozen=True)
class Plan:
    experiment: Json
    script: str
    eval_script: str | None
    deepspeed: Json | None
    estimate: Json | None
    notes: list[str]
    starts: list[Json] = field(default_factory=list)  # {partition, expected_start, chosen, preemptable}
    no_estimate: str | None = None  # why there is none
    samples: list[str] = field(default_factory=list)  # the first examples, with ⟦…⟧ around what carries loss
    tokens: Json | None = None  # {rows, counted_rows, mean, longest, max_length, cut_rows, lost_rows}
    no_tokens: str | None = None  # why they were not counted


def plan(
    file: Reference,
    overrides: Sequence[str] = (),
    *,
    cluster: str | None = None,
    local: bool = False,
    check: bool = True,
    anew: bool = False,
) -> list[Plan]:
    """What `submit` would do, for each run. Nothing is submitted or recorded, and a budget is only a note."""
    overrides = with_backend(overrides, local)
    written = _read(file, overrides)
    if written.section("sweep"):
        from jobctl.login.submit import sweeps

        sweep = sweeps.prepare_sweep(written, cluster, check=check, force=True, anew=anew)
        runs = [each.prepared for each in sweep.new]
        for each in runs[:1]:
            each.notes.extend(sweep.notes)
    elif written.section("stages"):
        from jobctl.login.submit import pipelines

        stages = pipelines.prepare_pipeline(written, overrides, cluster, check=check, force=True).stages
        _weigh([each.prepared for each in stages], force=True)
        return [plan_of(each.prepared, check, inherits="needs" not in each.origin) for each in stages]
    else:
        runs = [prepare(settle(written, cluster), check=check, force=True)]
    _weigh(runs, force=True)
    return [plan_of(each, check, inherits=True) for each in runs]


def submit(
    file: Reference,
    overrides: Sequence[str] = (),
    *,
    cluster: str | None = None,
    local: bool = False,
    check: bool = True,
    command: Sequence[str] | None = None,
    force: bool = False,
    anew: bool = False,
) -> Submissions:
    """Validates, records and submits. `command` goes into the record; by default it is the equivalent one.

    `force` submits what cannot fit its budget or the grant. `anew` starts a sweep whose runs exist already.
    """
    flags = {"cluster": cluster, "local": local, "no_check": not check, "force": force, "anew": anew}
    argv = command or equivalent_command("submit", file, overrides, **flags)
    overrides = with_backend(overrides, local)
    written = _read(file, overrides)
    if written.section("sweep"):
        from jobctl.login.submit import sweeps

        with contextlib.ExitStack() as turn:
            sweep = sweeps.prepare_sweep(written, cluster, check=check, force=force, anew=anew, turn=turn)
            members = [each.prepared for each in sweep.new]
            _weigh(members, force=force or sweep.rules.halving is not None)  # most of those stop early
            group, runs = sweeps.submit_sweep(sweep, argv)
        return Submissions(map(_submitted, runs, members), group.identity, sweep.notes)
    if written.section("stages"):
        from jobctl.login.submit import pipelines

        pipeline = pipelines.prepare_pipeline(written, overrides, cluster, check=check, force=force)
        members = [each.prepared for each in pipeline.stages]
        _weigh(members, force=force)
        group, runs = pipelines.submit_pipeline(pipeline, argv)
        return Submissions(map(_submitted, runs, members), group.identity)
    return submit_one(written, cluster, argv, check=check, force=force)


def submit_one(
    written: WrittenExperiment,
    cluster: str | None,
    argv: Sequence[str],
    *,
    check: bool,
    force: bool,
    notes: Sequence[str] = (),
) -> Submissions:
    prepared = prepare(settle(written, cluster), check=check, force=force)
    prepared.notes.extend(notes)
    _weigh([prepared], force=force)
    created, submission = start.submit_new(prepared, argv)
    return Submissions(
        [Submitted(created.id, created.identity.name, str(created.dir), submission.job_id, prepared.notes)]
    )


def with_backend(overrides: Sequence[str], local: bool) -> list[str]:
    return [*overrides, *(["backend=local"] if local else [])]


def _read(file: Reference, overrides: Sequence[str]) -> WrittenExperiment:
    written = read(os.fspath(file), overrides)
    if (sweep := written.section("sweep")) and written.section("stages"):
        raise InputError(
            Problem(sweep.origin.where, "a file cannot have both sweep and stages", "submit them as two files")
        )
    return written


def _weigh(runs: list[PreparedRun], *, force: bool) -> None:
    """Whether they are worth paying for."""
    grants.check(runs, force=force)
    for each in runs:
        repeats.point_out(each)


def plan_of(prepared: PreparedRun, check: bool, *, inherits: bool) -> Plan:
    spec = prepared.spec
    if inherits:
        inherit.find(prepared)
    queued = check and spec.backend != "local"
    preview = prepared.inspection.preview
    with slurm_clusters.on(spec.cluster):
        starts = clusters.starts(prepared.loaded, spec, prepared.inspection.cluster) if queued else []
    return Plan(
        experiment=placeholders.from_stored(prepared.experiment, {}),
        script=prepared.train_script,
        eval_script=prepared.eval_script if spec.evaluating and spec.evaluating.in_own_job else None,
        deepspeed=placeholders.from_stored(placeholders.to_stored(spec.deepspeed), {}),
        estimate=prepared.estimate,
        notes=prepared.notes,
        starts=starts,
        no_estimate=prepared.inspection.no_estimate,
        samples=preview.samples,
        tokens=vars(preview.tokens) if preview.tokens else None,
        no_tokens=preview.missing,
    )


def _submitted(run: Run, prepared: PreparedRun) -> Submitted:
    job_id = next((job.job_id for job in jobs.read_all(run)), None)
    return Submitted(run.id, run.identity.name, str(run.dir), job_id, prepared.notes)


def equivalent_command(
    verb: str, subject: Reference, overrides: Sequence[str], **options: str | int | None
) -> list[str]:
    given = {
        name.replace("_", "-"): value for name, value in options.items() if value is not None and value is not False
    }
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]
    return ["jobctl", verb, os.fspath(subject), *overrides, *flags]
