"""One run in full."""

from dataclasses import dataclass

from jobctl.core.catalog import launchers
from jobctl.core.errors import Damaged
from jobctl.core.state import hours
from jobctl.core.state.energy import Energy
from jobctl.core.state.evaluating import Evaluation
from jobctl.core.state.hours import Breakdown
from jobctl.core.state.job_state import OVER
from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, bad_nodes, checkpoints, files, generations, hub_commits, in_place, placeholders
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run
from jobctl.core.units import iso_time
from jobctl.login.report import energy, performance, status
from jobctl.login.report.performance import Performance
from jobctl.login.report.status import RunStatus


@dataclass(frozen=True)
class Attempt:
    number: int
    job_id: str | None
    state: str
    cause: str | None
    reason: str | None
    nodes: list[str]
    gpus: int
    device: str | None
    ranks: list[Json]
    started_at: str | None
    ended_at: str | None
    elapsed_s: float
    resumed_from_step: int | None
    micro_batch: int | None = None  # in place of the experiment's, which did not fit in memory
    recomputes: bool = False  # jobctl has turned gradient checkpointing on, for the same reason


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: str
    resumable: bool
    saved_at: str | None
    has_model: bool = True  # False for one that serves only to resume from


@dataclass(frozen=True)
class Best:
    step: int
    path: str


@dataclass(frozen=True)
class RunDetails(RunStatus):
    command: str
    cwd: str
    launches: list[Json]  # the first, and each resume
    origin: Json
    experiment: Json
    git: Json | None
    packages: dict[str, str]
    data: list[Json]
    model_revision: str | None
    attempts: list[Attempt]
    checkpoints: list[Checkpoint]
    evaluations: list[Evaluation]
    best: Best | None
    model: str | None
    allocations: list[Json]
    gpu_hours_breakdown: Breakdown
    excluded_nodes: list[str]
    latest: Best | None
    amendments: list[Json]  # each `eval` with overrides
    performance: Performance | None
    estimate: Json | None = None
    published: Json | None = None  # {repository, commit}
    output: str | None = None  # the answers of `task: generate`
    program: str | None = None  # the final command line of the user's own program
    energy: Energy | None = None


def describe(run_state: RunState) -> RunDetails:
    facts = run_state.facts
    run = facts.run
    launches = [_read_launch(run, number, 0) for number in range(1, facts.launch + 1)]
    launches[-1] |= facts.launch_record  # which may have been masked
    amendments = [_read_launch(run, facts.launch, number) for number in run.amendments()]
    all_attempts = [_attempt(run_state, attempt) for attempt in facts.attempts]
    return RunDetails(
        **vars(status.summarise(run_state)),
        command=launches[0]["command"],
        cwd=launches[0]["cwd"],
        launches=[_launch_summary(launch) for launch in launches],
        origin=run.identity.origin | files.read_mapping(run.inherited_file),
        experiment=placeholders.from_stored(launches[-1]["experiment"], placeholders.run_values(run, facts.launch)),
        git=launches[-1]["git"],
        packages=recorded_packages(run, facts.launch, facts.attempts),
        data=_data(run_state),
        model_revision=facts.commit_of(hub_commits.model_repository(facts.spec)),
        attempts=all_attempts,
        checkpoints=[_checkpoint(run, saved) for saved in facts.checkpoints],
        evaluations=run_state.evaluations.all,
        best=_best(run_state),
        model=_model(run_state),
        allocations=_allocations(run_state),
        gpu_hours_breakdown=_breakdown(run_state),
        excluded_nodes=[fact.node for fact in bad_nodes.own(run)],
        latest=_latest(run_state),
        amendments=[_launch_summary(amendment) for amendment in amendments],
        performance=performance.measure(run, [(attempt.number, attempt.elapsed_s) for attempt in all_attempts]),
        estimate=files.read_json(run.estimate_file),
        output=_output(run_state),
        program=launchers.as_shown(launches[-1].get("program", [])) or None,
        energy=energy.of_run(run_state),
        published=files.read_json(run.publication(facts.launch)),
    )


def recorded_packages(run: Run, launch: int, its_attempts: list[attempts.Attempt]) -> Json:
    """The packages by the newest attempt, since the job's own Python is the one that counts, or else by the launch."""
    folders = [run.attempt_dir(attempt.number) for attempt in reversed(its_attempts)]
    for folder in [*folders, run.launch_dir(launch)]:
        packages = files.read_mapping(folder / "packages.json")
        if packages:
            return packages
    return {}


def _read_launch(run: Run, number: int, amendment: int) -> Json:
    try:
        return run.read_launch(number, amendment)
    except Damaged:
        unknown = dict.fromkeys(("command", "cwd", "host", "user"), "")
        return unknown | {"git": None, "at": run.identity.created_at, "experiment": {}}


def _launch_summary(launch: Json) -> Json:
    summary = {key: launch[key] for key in ("command", "cwd", "host", "user", "git")}
    summary["at"] = iso_time(launch["at"])
    return summary


def _best(run_state: RunState) -> Best | None:
    step = run_state.best_step
    if step is None:
        return None
    return Best(step, str(checkpoints.path(run_state.facts.run, step)))


def _checkpoint(run: Run, saved: checkpoints.Checkpoint) -> Checkpoint:
    path = str(checkpoints.path(run, saved.step))
    return Checkpoint(saved.step, path, saved.resumable, iso_time(saved.saved_at), saved.has_model)


def _latest(run_state: RunState) -> Best | None:
    saved = checkpoints.with_model(run_state.facts.checkpoints)
    if not saved:
        return None
    step = saved[-1].step
    return Best(step, str(checkpoints.path(run_state.facts.run, step)))


def _model(run_state: RunState) -> str | None:
    if run_state.model_dir is None:
        return None
    return str(checkpoints.openable(run_state.model_dir))


def _output(run_state: RunState) -> str | None:
    generating = run_state.facts.spec.generating
    if generating is None or run_state.training.state != "completed":
        return None
    return generating.output or str(generations.output_path(run_state.facts.run))


def _breakdown(run_state: RunState) -> Breakdown:
    run = run_state.facts.run
    traces = [
        hours.Trace(attempt, attempts.read_timeline(run, attempt.number), attempts.read_progress(run, attempt.number))
        for attempt in run_state.facts.attempts
    ]
    return hours.breakdown(list(run_state.job_states.values()), traces)


def _attempt(run_state: RunState, attempt: attempts.Attempt) -> Attempt:
    ended_at = hours.end_of(attempt, run_state.job_states[attempt.job_key].allocations)
    state = _attempt_state(run_state, attempt)
    device = files.read_mapping(run_state.facts.run.device_file(attempt.number))
    return Attempt(
        number=attempt.number,
        job_id=attempt.job_id,
        state=state,
        cause=attempt.diagnosis.cause if attempt.diagnosis else None,
        reason=attempt.diagnosis.summary if attempt.diagnosis else None,
        nodes=attempt.nodes,
        gpus=attempt.gpus,
        device=device.get("name"),
        ranks=attempt.ranks,
        started_at=iso_time(attempt.started_at),
        ended_at=None if state == "running" else iso_time(ended_at),
        elapsed_s=ended_at - attempt.started_at,
        resumed_from_step=attempt.resumed_from_step,
        micro_batch=attempt.micro_batch,
        recomputes=attempt.recomputes,
    )


def _attempt_state(run_state: RunState, attempt: attempts.Attempt) -> str:
    has_left_its_nodes = run_state.job_states[attempt.job_key].phase == OVER or run_state.training.state == "pending"
    supervisor_died = attempt.state == "running" and has_left_its_nodes
    if not supervisor_died:
        return attempt.state
    if run_state.training.state == "cancelled":
        return "cancelled"
    return "interrupted"


def _data(run_state: RunState) -> list[Json]:
    facts = run_state.facts
    hashed_in_job = files.read_mapping(facts.run.launch_dir(facts.launch) / in_place.HASHES)
    data = []
    for file in facts.spec.data_files():
        hashed = hashed_in_job.get(file.path, {})
        data.append(
            {
                "path": file.path,
                "size_bytes": hashed.get("size_bytes", file.size_bytes),
                "sha256": hashed.get("sha256", file.sha256),
                "copied": bool(file.snapshot),
            }
        )
    return data


def _allocations(run_state: RunState) -> list[Json]:
    allocations = []
    for job in run_state.job_states.values():
        kind = "train" if status.is_training(job) else "eval"
        if job.job.submission.prepares:
            kind = "prepare"
        for allocation in job.allocations:
            times = {name: iso_time(getattr(allocation, name)) for name in ("submitted_at", "started_at", "ended_at")}
            allocations.append(vars(allocation) | times | {"kind": kind, "gpu_hours": allocation.gpu_hours})
    return allocations
