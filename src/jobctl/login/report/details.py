"""One run in full."""

from dataclasses import dataclass

from jobctl.core.errors import Damaged
from jobctl.core.reconcile.pipelines import INHERITED
from jobctl.core.state import hours
from jobctl.core.state.evaluating import Evaluation
from jobctl.core.state.hours import Breakdown
from jobctl.core.state.job_state import OVER
from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, bad_nodes, checkpoints, files, generations, hub_commits, in_place, placeholders
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run
from jobctl.core.units import iso_time
from jobctl.login.report import performance, status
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


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: str
    resumable: bool
    saved_at: str | None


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


def of(run_state: RunState) -> RunDetails:
    facts, run = run_state.facts, run_state.facts.run
    launches = [_launch(run, number, 0) for number in range(1, facts.launch + 1)]
    launches[-1] |= facts.launch_record  # which may have been masked
    traces = [
        hours.Trace(each, attempts.read_timeline(run, each.number), attempts.read_progress(run, each.number))
        for each in facts.attempts
    ]
    best = (
        None
        if run_state.best_step is None
        else Best(run_state.best_step, str(checkpoints.path(run, run_state.best_step)))
    )
    # The job's own Python is the one that counts, once it has run.
    sources = [*(run.attempt_dir(each.number) for each in reversed(facts.attempts)), run.launch_dir(facts.launch)]
    started = [_attempt(run_state, each) for each in facts.attempts]
    return RunDetails(
        **vars(status.of(run_state)),
        command=launches[0]["command"],
        cwd=launches[0]["cwd"],
        launches=[_command_of(each) for each in launches],
        origin=run.identity.origin | files.read_mapping(run.dir / INHERITED),
        experiment=placeholders.from_stored(launches[-1]["experiment"], placeholders.run_values(run)),
        git=launches[-1]["git"],
        packages=next(filter(None, (files.read_mapping(folder / "packages.json") for folder in sources)), {}),
        data=_data(run_state),
        model_revision=facts.commit_of(hub_commits.of_model(facts.spec)),
        attempts=started,
        checkpoints=[
            Checkpoint(each.step, str(checkpoints.path(run, each.step)), each.resumable, iso_time(each.saved_at))
            for each in facts.checkpoints
        ],
        evaluations=run_state.evaluations.all,
        best=best,
        model=str(checkpoints.openable(run_state.model_dir)) if run_state.model_dir else None,
        allocations=_allocations(run_state),
        gpu_hours_breakdown=hours.breakdown(list(run_state.job_states.values()), traces),
        excluded_nodes=[fact.node for fact in bad_nodes.own(run)],
        latest=next((Best(each.step, str(checkpoints.path(run, each.step))) for each in facts.checkpoints[-1:]), None),
        amendments=[
            _command_of(_launch(run, facts.launch, number)) for number in files.numbers_in(run.dir / "amendments")
        ],
        performance=performance.of(run, [(each.number, each.elapsed_s) for each in started]),
        estimate=files.read_json(run.launch_dir(1) / "estimate.json"),
        output=_output(run_state),
        published=files.read_json(run.publication(facts.launch)),
    )


def _launch(run: Run, number: int, amendment: int) -> Json:
    try:
        return run.read_launch(number, amendment)
    except Damaged:
        unknown = dict.fromkeys(("command", "cwd", "host", "user"), "")
        return unknown | {"git": None, "at": run.identity.created_at, "experiment": {}}


def _output(run_state: RunState) -> str | None:
    generating = run_state.facts.spec.generating
    if generating is None or run_state.training.state != "completed":
        return None
    return generating.output or str(generations.output_path(run_state.facts.run))


def _command_of(launch: Json) -> Json:
    return {key: launch[key] for key in ("command", "cwd", "host", "user", "git")} | {"at": iso_time(launch["at"])}


def _attempt(run_state: RunState, attempt: attempts.Attempt) -> Attempt:
    job = run_state.job_states[attempt.job_key]
    until = hours.end_of(attempt, job.allocations)
    state = attempt.state
    if state == "running" and (job.phase == OVER or run_state.training.state == "pending"):  # its supervisor died
        state = "cancelled" if run_state.training.state == "cancelled" else "interrupted"
    device = files.read_mapping(run_state.facts.run.attempt_dir(attempt.number) / "device.json")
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
        ended_at=None if state == "running" else iso_time(until),
        elapsed_s=until - attempt.started_at,
        resumed_from_step=attempt.resumed_from_step,
    )


def _data(run_state: RunState) -> list[Json]:
    facts = run_state.facts
    hashed_in_job = files.read_mapping(facts.run.launch_dir(facts.launch) / in_place.HASHES)
    found = []
    for file in facts.spec.data_files():
        known = {"size_bytes": file.size_bytes, "sha256": file.sha256} | hashed_in_job.get(file.path, {})
        found.append(
            {
                "path": file.path,
                "size_bytes": known["size_bytes"],
                "sha256": known["sha256"],
                "copied": bool(file.snapshot),
            }
        )
    return found


def _allocations(run_state: RunState) -> list[Json]:
    return [
        vars(each)
        | {name: iso_time(getattr(each, name)) for name in ("submitted_at", "started_at", "ended_at")}
        | {"kind": "train" if job.job.submission.step is None else "eval", "gpu_hours": each.gpu_hours}
        for job in run_state.job_states.values()
        for each in job.allocations
    ]
