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
_CONFLICTS = {
    "output_dir": "remove it; checkpoints go to the run's folder, or to the profile's scratch",
    "resume_from_checkpoint": "use `jobctl resume RUN`, or start_from: RUN",
    "deepspeed": "move it to the top level, as deepspeed: …",
    "use_cpu": "set device: cpu in the cluster profile",
    "fsdp": "name an accelerate config as accelerate: …, or use deepspeed: zero3",
    "enable_jit_checkpoint": "remove it; jobctl saves before a time limit and on preemption",
    "save_on_each_node": "remove it; checkpoints must be on a shared file system",
    "auto_find_batch_size": "remove it; it would change the batch size behind the record's back",
    "sync_ref_model": "remove it; a reference that changes is not saved, and would be lost at a restart",
    "eval_delay": "remove it; eval_steps sets when to evaluate",
}
_TRAINERS_SAVE_STEPS = 500


def for_trainer(training: Json, findings: Findings) -> Json:
    for key, remedy in _CONFLICTS.items():
        if training.get(key):
            findings.add(("training", key), f"training.{key} conflicts with what jobctl does itself", remedy)
    if (kind := training.get("lr_scheduler_type")) in ("reduce_lr_on_plateau", "greedy"):
        cause = f"the {kind} schedule waits for evaluations, and training never does"
        findings.add(("training", "lr_scheduler_type"), cause, "choose another, such as cosine")
    return {key: value for key, value in training.items() if key not in _TAKEN_OVER and key not in _CONFLICTS}


def saving(loaded: LoadedExperiment) -> Saving:
    training, findings = ({} if loaded.is_script else loaded.experiment.training), loaded.findings
    own = loaded.experiment.checkpoints
    limit = training.get("save_total_limit") or None
    if limit is not None and (type(limit) is not int or limit < 0 or own.limit not in (None, limit)):
        cause = f"training.save_total_limit cannot be {limit!r}" + (
            f" while checkpoints.limit is {own.limit}" if own.limit else ""
        )
        findings.add(("training", "save_total_limit"), cause, "give one whole number")
    every = interval(training, "save", _TRAINERS_SAVE_STEPS, findings) or Interval(_TRAINERS_SAVE_STEPS)
    return Saving(every, limit or own.limit, bool(training.get("save_only_model")), own.milestone_steps)


def interval(training: Json, action: str, default_steps: float, findings: Findings) -> Interval | None:
    """None if neither key is set. With `epoch` and a number of steps, both apply."""
    strategy, steps = training.get(f"{action}_strategy"), training.get(f"{action}_steps")
    if strategy not in (None, "no", "steps", "epoch"):
        cause = f"training.{action}_strategy cannot be {strategy!r}"
        remedy = "set save_total_limit; the best checkpoint is always kept" if strategy == "best" else None
        findings.add(
            ("training", f"{action}_strategy"), cause, remedy or suggest(str(strategy), ("no", "steps", "epoch"))
        )
    if steps is not None and (type(steps) not in (int, float) or not steps > 0 or (steps > 1 and steps % 1)):
        cause = f"training.{action}_steps cannot be {steps!r}"
        findings.add(
            ("training", f"{action}_steps"), cause, "give a whole number of steps, or a share of the run below 1"
        )
        steps = None
    if strategy == "no":
        return Interval()
    if strategy is None and steps is None:
        return None
    return Interval(steps, epoch=True) if strategy == "epoch" else Interval(steps or default_steps)
