"""Planning and submitting experiments."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from jobctl.api.locating import Reference, path_or_none
from jobctl.api.recorded_command import equivalent_command
from jobctl.core.backends import clusters as slurm_clusters
from jobctl.core.backends.backend import LOCAL, backend_of
from jobctl.core.catalog import launchers
from jobctl.core.errors import InputError, Problem
from jobctl.core.store import jobs, placeholders
from jobctl.core.store.files import Json
from jobctl.core.store.groups import Group
from jobctl.core.store.run import Run
from jobctl.login.checks import cluster as clusters
from jobctl.login.config.compose import Override, Setting
from jobctl.login.config.load import Loader
from jobctl.login.config.written import WrittenExperiment, read
from jobctl.login.jobspec import programs
from jobctl.login.submit import costs, grants, inherit, pipelines, repeats, start, start_sweep, sweeps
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
        of_runs = itertools.chain.from_iterable(run.notes for run in self)
        self.notes = list(dict.fromkeys([*of_runs, *notes]))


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
    program: str | None = None  # the final command line of the user's own program
    launcher: str | None = None  # how that is started, in a sentence
    prepare_script: str | None = None  # of the job without GPUs that prepares large data first
    cost: costs.Cost | None = None


def plan(
    file: Reference | None = None,
    overrides: Sequence[str] = (),
    *,
    words: Sequence[str] = (),
    cluster: str | None = None,
    local: bool = False,
    check: bool = True,
    anew: bool = False,
) -> list[Plan]:
    """What `submit` would do, for each run. Nothing is submitted or recorded, and a budget is only a note."""
    changes = with_backend(overrides, local)
    written = _read(file, changes, words)
    if written.section("stages"):
        stages = pipelines.prepare_pipeline(written, changes, cluster, check=check, force=True).stages
        runs = [stage.prepared for stage in stages]
        run_costs = costs.costs_of(runs, _check_cost(runs, force=True))
        return [
            plan_of(stage.prepared, cost, check, inherits="needs" not in stage.origin)
            for stage, cost in zip(stages, run_costs, strict=True)
        ]
    if written.section("sweep"):
        sweep = sweeps.prepare_sweep(written, cluster, check=check, force=True, anew=anew)
        runs = [candidate.prepared for candidate in sweep.new]
        if runs:
            runs[0].notes.extend(sweep.notes)
    else:
        runs = [prepare(Loader(cluster).load(written), check=check, force=True)]
    run_costs = costs.costs_of(runs, _check_cost(runs, force=True))
    return [plan_of(run, cost, check, inherits=True) for run, cost in zip(runs, run_costs, strict=True)]


def submit(
    file: Reference | None = None,
    overrides: Sequence[str] = (),
    *,
    words: Sequence[str] = (),
    cluster: str | None = None,
    local: bool = False,
    check: bool = True,
    command: Sequence[str] | None = None,
    force: bool = False,
    anew: bool = False,
) -> Submissions:
    """Validates, records and submits. `command` goes into the record; by default it is the equivalent one.

    `file` is an experiment or a batch script. `words` are the script's arguments or, without a file, your command.
    `force` submits what cannot fit its budget or the grant. `anew` starts a sweep whose runs exist already.
    """
    flags = {"cluster": cluster, "local": local, "no_check": not check, "force": force, "anew": anew}
    argv = command or equivalent_command("submit", file, overrides, words, **flags)
    changes = with_backend(overrides, local)
    written = _read(file, changes, words)
    if written.section("sweep"):
        with contextlib.ExitStack() as turn:
            sweep = sweeps.prepare_sweep(written, cluster, check=check, force=force, anew=anew, turn=turn)
            members = [candidate.prepared for candidate in sweep.new]
            _check_cost(members, force=force or sweep.rules.halving is not None)  # most of those stop early
            group, runs = start_sweep.submit_sweep(sweep, argv)
        return Submissions(map(_submitted, runs, members), group.identity, sweep.notes)
    if written.section("stages"):
        pipeline = pipelines.prepare_pipeline(written, changes, cluster, check=check, force=force)
        members = [stage.prepared for stage in pipeline.stages]
        _check_cost(members, force=force)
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
    prepared = prepare(Loader(cluster).load(written), check=check, force=force)
    prepared.notes.extend(notes)
    if prepared.loaded.experiment.command:
        prepared.notes.append(f"the command runs {programs.how_it_starts(prepared.spec)}")
    _check_cost([prepared], force=force)
    run, submission = start.submit_new(prepared, argv)
    return Submissions([Submitted(run.id, run.identity.name, str(run.dir), submission.job_id, prepared.notes)])


def with_backend(overrides: Sequence[Override], local: bool) -> list[Override]:
    if local:
        return [*overrides, Setting("backend", LOCAL.name)]
    return list(overrides)


def _read(file: Reference | None, overrides: Sequence[Override], words: Sequence[str]) -> WrittenExperiment:
    written = read(path_or_none(file), overrides, words)
    sweep = written.section("sweep")
    if sweep and written.section("stages"):
        problem = Problem(sweep.origin.where, "a file cannot have both sweep and stages", "submit them as two files")
        raise InputError(problem)
    return written


def _check_cost(runs: list[PreparedRun], *, force: bool) -> list[float | None]:
    """Whether they fit the grant, and have not been paid for before. Returns what is left of each one's grant."""
    grant_left = grants.check(runs, force=force)
    for run in runs:
        repeats.point_out(run)
    return grant_left


def plan_of(prepared: PreparedRun, cost: costs.Cost | None, check: bool, *, inherits: bool) -> Plan:
    spec = prepared.spec
    if inherits:
        inherit.find(prepared)  # for its notes and its refusals
    starts = []
    if check and backend_of(spec).uses_slurm:
        with slurm_clusters.on(spec.cluster):
            starts = clusters.starts(prepared.loaded, spec, prepared.inspection.cluster)
    preview = prepared.inspection.preview
    has_evaluation_jobs = spec.evaluating and spec.evaluating.in_own_job
    return Plan(
        experiment=placeholders.from_stored(prepared.experiment, {}),
        script=prepared.train_script,
        eval_script=prepared.eval_script if has_evaluation_jobs else None,
        deepspeed=placeholders.from_stored(placeholders.to_stored(spec.deepspeed), {}),
        estimate=prepared.estimate.to_json() if prepared.estimate else None,
        notes=prepared.notes,
        starts=starts,
        no_estimate=prepared.inspection.no_estimate,
        samples=preview.samples,
        tokens=vars(preview.tokens) if preview.tokens else None,
        no_tokens=preview.missing,
        program=launchers.as_shown(prepared.program_words) or None,
        prepare_script=prepared.prepare_script,
        launcher=programs.how_it_starts(spec) if spec.program else None,
        cost=cost,
    )


def _submitted(run: Run, prepared: PreparedRun) -> Submitted:
    job_id = next((job.job_id for job in jobs.read_all(run) if not job.submission.prepares), None)
    return Submitted(run.id, run.identity.name, str(run.dir), job_id, prepared.notes)
