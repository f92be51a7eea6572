"""When to save and evaluate is up to jobctl. This reads the trainer's names for that."""

from jobctl.core.errors import suggest
from jobctl.core.store.files import Json
from jobctl.core.store.spec import Interval, Saving
from jobctl.login.config.findings import Findings
from jobctl.login.config.load import LoadedExperiment

_TAKEN_OVER = (
    "global_batch_size",
    "save_strategy",
    "save_steps",
    "save_total_limit",
    "save_only_model",
    "eval_strategy",
    "eval_steps",
    "do_eval",
    "eval_on_start",
    "metric_for_best_model",
    "greater_is_better",
    "load_best_model_at_end",
    "push_to_hub",
)
# Arguments that conflict with what jobctl does itself: each with the reason, or with what takes its place.
_UNWANTED = {
    "output_dir": "checkpoints go to the run's folder, or to the profile's scratch",
    "enable_jit_checkpoint": "jobctl saves before a time limit and on preemption",
    "save_on_each_node": "checkpoints must be on a shared file system",
    "auto_find_batch_size": "it would change the batch size behind the record's back",
    "sync_ref_model": "a reference that changes is not saved, and would be lost at a restart",
    "eval_delay": "eval_steps sets when to evaluate",
}
_REPLACED = {
    "resume_from_checkpoint": "use `jobctl resume RUN`, or start_from: RUN",
    "deepspeed": "move it to the top level, as deepspeed: …",
    "use_cpu": "set device: cpu in the cluster profile",
    "fsdp": "name an accelerate config as accelerate: …, or use deepspeed: zero3",
}
_CONFLICTS = {key: f"remove it; {reason}" for key, reason in _UNWANTED.items()} | _REPLACED
_SCHEDULES_THAT_WAIT = ("reduce_lr_on_plateau", "greedy")
_OTHER_SCHEDULE = "choose another, such as cosine"
_STRATEGIES = ("no", "steps", "epoch")
_TRAINERS_SAVE_STEPS = 500


def for_trainer(training: Json, findings: Findings) -> Json:
    for key, remedy in _CONFLICTS.items():
        if training.get(key):
            findings.add(("training", key), f"training.{key} conflicts with what jobctl does itself", remedy)
    kind = training.get("lr_scheduler_type")
    if kind in _SCHEDULES_THAT_WAIT:
        cause = f"the {kind} schedule waits for evaluations, and training never does"
        findings.add(("training", "lr_scheduler_type"), cause, _OTHER_SCHEDULE)
    return {key: value for key, value in training.items() if key not in _TAKEN_OVER and key not in _CONFLICTS}


def why_refused(name: str, value: object) -> str | None:
    """None if `for_trainer` takes this argument."""
    if name == "lr_scheduler_type" and value in _SCHEDULES_THAT_WAIT:
        return _OTHER_SCHEDULE
    if not value:
        return None
    return _UNWANTED.get(name) or _REPLACED.get(name)


def saving(loaded: LoadedExperiment) -> Saving:
    training = loaded.trainer_arguments
    section = loaded.experiment.checkpoints
    limit = training.get("save_total_limit") or None
    if limit is not None and (type(limit) is not int or limit < 0 or section.limit not in (None, limit)):
        cause = f"training.save_total_limit cannot be {limit!r}"
        if section.limit:
            cause += f" while checkpoints.limit is {section.limit}"
        loaded.findings.add(("training", "save_total_limit"), cause, "give one whole number")
    every = interval(training, "save", _TRAINERS_SAVE_STEPS, loaded.findings) or Interval(_TRAINERS_SAVE_STEPS)
    return Saving(every, limit or section.limit, bool(training.get("save_only_model")), section.milestone_steps)


def interval(training: Json, action: str, default_steps: float, findings: Findings) -> Interval | None:
    """None if neither key is set. With `epoch` and a number of steps, both apply."""
    strategy = _strategy(training, f"{action}_strategy", findings)
    steps = _steps(training, f"{action}_steps", findings)
    if strategy == "no":
        return Interval()
    if strategy == "epoch":
        return Interval(steps, epoch=True)
    if strategy is None and steps is None:
        return None
    return Interval(steps or default_steps)


def _strategy(training: Json, key: str, findings: Findings) -> object:
    strategy = training.get(key)
    if strategy not in (None, *_STRATEGIES):
        remedy = suggest(str(strategy), _STRATEGIES)
        if strategy == "best":
            remedy = "set save_total_limit; the best checkpoint is always kept"
        findings.add(("training", key), f"training.{key} cannot be {strategy!r}", remedy)
    return strategy


def _steps(training: Json, key: str, findings: Findings) -> float | None:
    steps: float | None = training.get(key)
    if steps is None:
        return None
    is_positive = type(steps) in (int, float) and steps > 0
    if is_positive and (steps < 1 or steps % 1 == 0):
        return steps
    remedy = "give a whole number of steps, or a share of the run below 1"
    findings.add(("training", key), f"training.{key} cannot be {steps!r}", remedy)
    return None
