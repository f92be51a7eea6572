"""A completed experiment → JobSpec."""

from dataclasses import replace
from typing import NamedTuple

from jobctl.core.backends.backend import USERS_ALLOCATION
from jobctl.core.catalog import GENERATE_TASK, SCRIPT_TASK
from jobctl.core.store import attempts
from jobctl.core.store.files import Json
from jobctl.core.store.spec import Code, DataFile, Evaluating, JobSpec, Notify, Recovery, Shape
from jobctl.core.units import parse_duration_s
from jobctl.login.config import own_code
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.validation import as_data
from jobctl.login.jobspec import (
    evaluation,
    generating,
    own_sbatch,
    programs,
    resources,
    schedule,
    services,
    site,
    training,
)
from jobctl.login.jobspec.resources import HeldResources

_MAX_RESTARTS = 3
_HANG_TIMEOUT = "15m"
_LONG_PHASE_S = 1800
_FIRST_SAVE = "30m"
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT")


class Surroundings(NamedTuple):
    """What the spec takes from the place where it is submitted."""

    python: str
    runtime: str
    workdir: str
    umask: int
    default_cluster: str | None
    held: HeldResources | None = None
    mode: str | None = None  # smoke | debug | doctor
    merged_step: int | None = None  # of a launch that only merges its adapter


class PinnedInputs(NamedTuple):
    """The versions of the code, the model and the data that the job is held to."""

    code: Code
    script: str | None  # within the code snapshot
    commits: dict[str, str]
    model_files: list[DataFile]
    data_mode: int
    are_prefetched: bool  # all that it names on the hub


def build(loaded: LoadedExperiment, around: Surroundings, pinned: PinnedInputs) -> JobSpec:
    """Problems are added to `loaded.findings`, and the spec is only of use if there are none."""
    experiment = loaded.experiment
    profile = loaded.profile
    _refuse_rank_variables(loaded)
    is_local = _is_local(loaded, around)
    notify = Notify() if around.mode else _notify(loaded)
    task_fields = _task_fields(loaded, pinned)
    evaluating = evaluation.rule(loaded)
    train_shape, eval_shape = _shapes(loaded, around, pinned, evaluating, notify)
    its_services = services.specs(loaded, around.held, around.mode) if not around.merged_step else {}
    named_cluster = _named_cluster(loaded, around)
    can_follow_itself = is_local or around.mode or train_shape.sbatch.get("requeue") or profile.submit_from_job
    return JobSpec(
        name=experiment.name,
        task=SCRIPT_TASK if loaded.is_script else str(experiment.task),
        backend=USERS_ALLOCATION.name if around.held else experiment.backend,
        python=site.python(profile, around.python),
        runtime=around.runtime,
        workdir=around.workdir,
        umask=around.umask,
        device=_device(profile.device, is_local),
        may_submit=profile.submit_from_job or is_local,
        secrets=loaded.secret_names,
        code=pinned.code,
        train=train_shape,
        recovery=_recovery(loaded, around, needs_chain=not can_follow_itself),
        saving=schedule.saving(loaded),
        train_data=loaded.inputs.train_data,
        eval_data=loaded.inputs.eval_data,
        eval=eval_shape,
        evaluating=evaluating,
        accelerate=loaded.inputs.accelerate,
        runs_own_code=bool(own_code.named_in(experiment) or experiment.evaluation.commands or its_services),
        budget_gpu_hours=experiment.budget.gpu_hours,
        services=its_services,
        notify=notify,
        site=site.spec(loaded),
        mode=around.mode,
        merged_step=around.merged_step,
        commits=pinned.commits,
        model_files=pinned.model_files,
        data_mode=pinned.data_mode,
        cluster=named_cluster or around.default_cluster,
        is_sent_to_cluster=bool(named_cluster),
        **task_fields,
    )


def _is_local(loaded: LoadedExperiment, around: Surroundings) -> bool:
    return not loaded.backend.uses_slurm and around.held is None


def _device(of_profile: str, is_local: bool) -> str:
    """This machine need not be like the cluster's nodes."""
    if is_local and of_profile == "cuda":
        return "auto"
    return of_profile


def _refuse_rank_variables(loaded: LoadedExperiment) -> None:
    if loaded.is_batch_script:
        return
    for name in loaded.experiment.env.keys() & _RANK_VARIABLES:
        loaded.findings.add(("env", name), f"jobctl sets {name} itself, for each rank and attempt", "remove it")


def _notify(loaded: LoadedExperiment) -> Notify:
    notify = Notify()
    for section in (loaded.profile.notify, loaded.experiment.notify):
        if section.mail:
            notify["mail"] = section.mail
        if section.command:
            notify["command"] = section.command
    return notify


def _named_cluster(loaded: LoadedExperiment, around: Surroundings) -> str | None:
    if around.held or _is_local(loaded, around):
        return None
    name = site.cluster_named(loaded.profile)
    if name and ("," in name or name == "all"):
        cause = f"a run stays on one cluster, and {name} are several"
        loaded.profile_findings.add(("clusters",), cause, "name one, as clusters in the profile")
    return name


def _task_fields(loaded: LoadedExperiment, pinned: PinnedInputs) -> Json:
    """The spec's fields that only some kinds of task have."""
    if loaded.is_script:
        return {"program": programs.program(loaded, pinned.script), "deepspeed": loaded.inputs.deepspeed or None}
    fields = {
        "model": as_data(loaded.experiment.model) | {"chat_template": loaded.inputs.chat_template},
        "data": loaded.experiment.data.options,
    }
    if loaded.experiment.task == GENERATE_TASK:
        return fields | {"generating": generating.spec(loaded)}
    return fields | training.spec_fields(loaded)


def _shapes(
    loaded: LoadedExperiment, around: Surroundings, pinned: PinnedInputs, evaluating: Evaluating | None, notify: Notify
) -> tuple[Shape, Shape | None]:
    """What the training job asks for, and what each evaluation job does."""
    section = loaded.experiment.evaluation
    train_shape = _training_shape(loaded, around)
    if "mail" in notify:  # for a job that fails before its supervisor starts
        mail = {"mail-user": notify["mail"], "mail-type": "FAIL"}
        train_shape = replace(train_shape, sbatch=train_shape.sbatch | mail)
    eval_shape = None
    if evaluating:
        eval_shape = resources.shape_of(section.resources, loaded, resources.EVALUATION)
        eval_shape = replace(eval_shape, python=section.python)
    if evaluating and evaluating.only:
        train_shape = eval_shape = replace(train_shape, python=section.python)
    if loaded.is_batch_script and evaluating and not evaluating.has_benchmarks:
        cause = "an evaluation job cannot run a batch script again"
        loaded.findings.add(("evaluation",), cause, "score its checkpoints with evaluation.commands or lm_eval")
    if loaded.is_script and programs.launcher(loaded) and not loaded.is_batch_script:
        is_local = _is_local(loaded, around)
        train_shape = resources.under_launcher(train_shape, local=is_local)
        if eval_shape and evaluating and not evaluating.has_benchmarks:
            eval_shape = resources.under_launcher(eval_shape, local=is_local)
    if pinned.are_prefetched and not _may_fetch_more(loaded, evaluating):
        train_shape = _offline(train_shape)
        eval_shape = eval_shape and _offline(eval_shape)
    return train_shape, eval_shape


def _training_shape(loaded: LoadedExperiment, around: Surroundings) -> Shape:
    asked = loaded.experiment.resources
    if loaded.is_batch_script:
        return own_sbatch.shape(loaded)
    if around.merged_step:  # one rank does that
        one_rank = asked.updated(nodes=1, gpus_per_node=min(1, asked.gpus_per_node or 0))
        return resources.shape_of(one_rank, loaded, resources.TRAINING)
    return services.with_room(resources.shape_of(asked, loaded, resources.TRAINING, around.held), loaded)


def _may_fetch_more(loaded: LoadedExperiment, evaluating: Evaluating | None) -> bool:
    """The user's own code, a benchmark or a kernel may need more from the hub than was prefetched."""
    experiment = loaded.experiment
    model = experiment.model
    if loaded.is_script or own_code.named_in(experiment) or (evaluating and evaluating.has_benchmarks):
        return True
    has_remote_template = experiment.training.get("chat_template_path")
    return bool(model.trust_remote_code or model.unsloth or model.attn_implementation or has_remote_template)


def _offline(shape: Shape) -> Shape:
    return replace(shape, env=site.OFFLINE | shape.env)


def _recovery(loaded: LoadedExperiment, around: Surroundings, *, needs_chain: bool) -> Recovery:
    section = loaded.experiment.recovery
    hang_s = _seconds(section.hang_timeout or _HANG_TIMEOUT)

    def long_phase_s(timeout: str | None) -> float | None:
        if timeout:
            return _seconds(timeout)
        return hang_s and max(hang_s, _LONG_PHASE_S)

    is_attended = bool(around.mode or around.held)
    return Recovery(
        max_restarts=_MAX_RESTARTS if section.max_restarts is None else section.max_restarts,
        restart_unjoined=section.max_restarts is not None,
        timeouts_s={
            attempts.STARTING: long_phase_s(section.startup_timeout),
            attempts.TRAINING: hang_s,
            attempts.SAVING: long_phase_s(section.save_timeout),
            attempts.EVALUATING: long_phase_s(section.eval_timeout),
            attempts.FINISHING: long_phase_s(section.save_timeout),
        },
        save_before_limit_s=_seconds(section.save_before_limit),
        save_every_s=_seconds(section.save_every or _FIRST_SAVE),
        jobs_ahead=section.chain if needs_chain else 1,
        replaces_lost_jobs=not is_attended,
        spares_silent_program=loaded.is_script and not (section.hang_timeout or section.startup_timeout),
        learns_save_interval=section.save_every is None,
        learned_phases=_learned_phases(loaded),
        ends_stopped_ranks=section.hang_timeout is None,
    )


def _learned_phases(loaded: LoadedExperiment) -> list[str]:
    """None for a run with code or servers of the user's, which may be silent for long at any time."""
    experiment = loaded.experiment
    section = experiment.recovery
    if section.hang_timeout or loaded.is_script or experiment.services or own_code.named_in(experiment):
        return []
    set_by_user = {
        attempts.STARTING: section.startup_timeout,
        attempts.TRAINING: section.hang_timeout,
        attempts.SAVING: section.save_timeout,
        attempts.EVALUATING: section.eval_timeout,
    }
    return [phase for phase, timeout in set_by_user.items() if timeout is None]


def _seconds(duration: str | None) -> float | None:
    if duration is None or duration == "off":
        return None
    return parse_duration_s(duration)
