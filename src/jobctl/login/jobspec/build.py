"""Experiment → JobSpec. What is derived on the way is written back, so the record shows what really ran."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from jobctl.core.catalog import GENERATE_TASK, SCRIPT_TASK
from jobctl.core.store import attempts
from jobctl.core.store.files import Json
from jobctl.core.store.spec import Code, JobSpec, Program, Recovery
from jobctl.core.units import parse_duration_s
from jobctl.login.config import own_code, schema
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec import deepspeed, evaluation, generating, resources, schedule, site, tasks
from jobctl.login.jobspec.resources import Room

_MAX_RESTARTS = 3
_HANG_TIMEOUT = "15m"
_LONG_PHASE_S = 1800
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT")


@dataclass(frozen=True)
class Surroundings:
    """What the spec takes from the place where it is submitted."""

    python: str
    runtime: str
    workdir: str
    umask: int
    code: Code
    script: str | None  # within the code snapshot
    room: Room | None = None
    mode: str | None = None
    merged_step: int | None = None  # of a launch that only merges its adapter


def build(loaded: LoadedExperiment, around: Surroundings) -> JobSpec:
    """Problems are added to `loaded.findings`, and the spec is only of use if there are none."""
    experiment, profile, findings = loaded.experiment, loaded.profile, loaded.findings
    experiment.resources = resources.settle_training(loaded, around.room)
    train = resources.shape_of(experiment.resources, loaded, ("resources",), around.room)
    ranks = train.ranks
    if around.merged_step:  # one rank does that
        one_rank = dataclasses.replace(experiment.resources, nodes=1, gpus_per_node=min(1, train.gpus_per_node))
        train = resources.shape_of(one_rank, loaded, ("resources",))
    services = {} if around.merged_step else _services(loaded, around)
    if spare := sum(each["nodes"] for each in services.values()):
        train = dataclasses.replace(
            train, service_nodes=spare, sbatch=train.sbatch | {"nodes": str(train.nodes + spare)}
        )
    notify = {
        key: value
        for each in (profile.notify, experiment.notify)
        for key, value in vars(each).items()
        if value and not around.mode
    }
    if "mail" in notify:  # for a job that fails before its supervisor starts
        train = dataclasses.replace(train, sbatch=train.sbatch | {"mail-user": notify["mail"], "mail-type": "FAIL"})
    for name in experiment.env.keys() & _RANK_VARIABLES:
        findings.add(("env", name), f"jobctl sets {name} itself, for each rank and attempt", "remove it")
    local = experiment.backend == "local" and around.room is None
    task_parts = _task_parts(loaded, around, ranks)
    evaluating = evaluation.rule(loaded)
    eval_shape = None
    if evaluating:  # with slurm_eval off too, since `jobctl eval` uses a job
        experiment.evaluation.resources = resources.settle_evaluation(loaded, experiment.resources)
        eval_shape = resources.shape_of(experiment.evaluation.resources, loaded, ("evaluation", "resources"))
        eval_shape = dataclasses.replace(eval_shape, python=experiment.evaluation.python)
    if evaluating and evaluating.only:
        train = eval_shape = dataclasses.replace(train, python=experiment.evaluation.python)
    if loaded.is_script and task_parts["program"].launcher:
        train = resources.under_launcher(train, local=local)
        if eval_shape and evaluating and not evaluating.has_benchmarks:
            eval_shape = resources.under_launcher(eval_shape, local=local)
    return JobSpec(
        name=experiment.name,
        task=SCRIPT_TASK if loaded.is_script else experiment.task or "",
        backend="allocation" if around.room else experiment.backend,
        python=site.python(profile, around.python),
        runtime=around.runtime,
        workdir=around.workdir,
        umask=around.umask,
        device="auto" if local and profile.device == "cuda" else profile.device,
        may_submit=profile.submit_from_job or local,
        secrets=loaded.secret_names,
        code=around.code,
        train=train,
        recovery=_recovery(
            experiment.recovery,
            chained=not (local or around.mode or train.sbatch.get("requeue") or profile.submit_from_job),
            is_attended=bool(around.mode or around.room),
            is_program=loaded.is_script,
        ),
        saving=schedule.saving(loaded),
        train_data=loaded.inputs.train_data,
        eval_data=loaded.inputs.eval_data,
        eval=eval_shape,
        evaluating=evaluating,
        accelerate=loaded.inputs.accelerate,
        runs_own_code=bool(own_code.named_in(experiment) or experiment.evaluation.commands or services),
        budget_gpu_hours=experiment.budget.gpu_hours,
        services=services,
        notify=notify,
        site=site.of(loaded),
        mode=around.mode,
        merged_step=around.merged_step,
        **task_parts,
    )


def _task_parts(loaded: LoadedExperiment, around: Surroundings, ranks: int) -> Json:
    if loaded.is_script:
        return _script_parts(loaded, around)
    if loaded.experiment.task == GENERATE_TASK:
        return generating.parts(loaded)
    return tasks.parts(loaded, ranks)


def _script_parts(loaded: LoadedExperiment, around: Surroundings) -> Json:
    experiment = loaded.experiment
    launcher = experiment.launcher or ("accelerate" if loaded.inputs.accelerate else "none")
    if loaded.inputs.accelerate and launcher != "accelerate":
        loaded.findings.add(("launcher",), f"launcher: {launcher} would ignore the accelerate config", "remove it")
    program = Program(
        around.script, experiment.module, command_line(experiment.args), None if launcher == "none" else launcher
    )
    if experiment.task != SCRIPT_TASK:
        program = dataclasses.replace(program, function=experiment.task, values=experiment.args)
    config = loaded.inputs.deepspeed
    return {"program": program, "deepspeed": config if config and deepspeed.is_sound(config, loaded.findings) else None}


def _services(loaded: LoadedExperiment, around: Surroundings) -> dict[str, Json]:
    found = {}
    for name, service in loaded.experiment.services.items():
        if not service.command and not loaded.findings.spoils("services", name):
            loaded.findings.add(
                ("services", name), f"the service {name} lacks command", "add the line that starts it on {port}"
            )
        if around.room or around.mode == "debug":
            loaded.findings.add(("services", name), "a service needs a job that jobctl submits", "use `jobctl submit`")
        settings = {"command": service.command, "nodes": service.nodes, "health": service.health}
        found[name] = settings | {"folder": str(loaded.file.parent), "timeout_s": parse_duration_s(service.timeout)}
    return found


def _recovery(section: schema.Recovery, *, chained: bool, is_attended: bool, is_program: bool) -> Recovery:
    def seconds(text: str | None) -> float | None:
        return None if text in (None, "off") else parse_duration_s(str(text))

    hang_s = seconds(section.hang_timeout or _HANG_TIMEOUT)

    def allowance(text: str | None) -> float | None:
        return seconds(text) if text else hang_s and max(hang_s, _LONG_PHASE_S)

    return Recovery(
        max_restarts=_MAX_RESTARTS if section.max_restarts is None else section.max_restarts,
        restart_unjoined=section.max_restarts is not None,
        timeouts_s={
            attempts.STARTING: allowance(section.startup_timeout),
            attempts.TRAINING: hang_s,
            attempts.SAVING: allowance(section.save_timeout),
            attempts.EVALUATING: allowance(section.eval_timeout),
            attempts.FINISHING: allowance(section.save_timeout),
        },
        save_before_limit_s=seconds(section.save_before_limit),
        save_every_s=seconds(section.save_every),
        jobs_ahead=section.chain if chained else 1,
        replaces_lost_jobs=not is_attended,
        spares_silent_program=is_program and not (section.hang_timeout or section.startup_timeout),
    )


def command_line(args: list[Any] | Json) -> list[str]:
    """In a mapping, true is a bare flag, and false or null leaves the flag out."""
    if isinstance(args, list):
        return [_word(item) for item in args]
    words = []
    for key, value in args.items():
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [key if key.startswith("-") else f"--{key}", *map(_word, values)]
    return words


def _word(value: Any) -> str:
    if isinstance(value, dict | list | bool | None):
        return json.dumps(value, ensure_ascii=False).replace("\\u0000", "\0")  # placeholders stay placeholders
    return str(value)
