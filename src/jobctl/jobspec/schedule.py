"""Saving, evaluating and choosing the best are jobctl's. This reads the trainer's names for them."""

from jobctl.catalog import METRICS
from jobctl.errors import suggest
from jobctl.experiment.findings import Findings
from jobctl.experiment.load import Loaded
from jobctl.runs.files import Json
from jobctl.runs.spec import Evaluating, Interval, Saving

_TAKEN_OVER = (
    "global_batch_size",
    "save_strategy",
    "save_steps",
    "save_total_limit",
    "save_only_model",
    "eval_strategy",
    "eval_steps",
    "do_eval",
    "metric_for_best_model",
    "greater_is_better",
    "load_best_model_at_end",
)
_CONFLICTS = {
    "output_dir": "remove it; checkpoints go to the run's folder, or to the profile's scratch",
    "resume_from_checkpoint": "use `jobctl resume RUN`, or start_from: RUN",
    "deepspeed": "move it to the top level, as deepspeed: …",
    "use_cpu": "set device: cpu in the cluster profile",
    "fsdp": "use deepspeed: zero3 to shard the weights",
    "enable_jit_checkpoint": "remove it; jobctl saves before a time limit and on preemption",
    "save_on_each_node": "remove it; checkpoints must be on a shared file system",
    "auto_find_batch_size": "remove it; it would change the batch size behind the record's back",
    "push_to_hub": "remove it, and upload the run's model/ folder with `hf upload`",
    "eval_on_start": "remove it; evaluations are of checkpoints",
    "eval_delay": "remove it; eval_steps sets when to evaluate",
}
_DEFAULT_METRICS = ("loss", "perplexity")
_TRAINERS_SAVE_STEPS, _TRAINERS_LOGGING_STEPS = 500, 10


def for_trainer(training: Json, findings: Findings) -> Json:
    for key, remedy in _CONFLICTS.items():
        if training.get(key):
            findings.add(("training", key), f"training.{key} conflicts with what jobctl does itself", remedy)
    if (kind := training.get("lr_scheduler_type")) in ("reduce_lr_on_plateau", "greedy"):
        cause = f"the {kind} schedule waits for evaluations, and training never does"
        findings.add(("training", "lr_scheduler_type"), cause, "choose another, such as cosine")
    return {key: value for key, value in training.items() if key not in _TAKEN_OVER and key not in _CONFLICTS}


def saving(loaded: Loaded) -> Saving:
    training, findings = ({} if loaded.is_script else loaded.experiment.training), loaded.findings
    own = loaded.experiment.checkpoints
    limit = training.get("save_total_limit") or None
    if limit is not None and (type(limit) is not int or limit < 0 or own.limit not in (None, limit)):
        cause = f"training.save_total_limit cannot be {limit!r}" + (
            f" while checkpoints.limit is {own.limit}" if own.limit else ""
        )
        findings.add(("training", "save_total_limit"), cause, "give one whole number")
    every = _interval(training, "save", _TRAINERS_SAVE_STEPS, findings) or Interval(_TRAINERS_SAVE_STEPS)
    return Saving(every, limit or own.limit, bool(training.get("save_only_model")), own.milestone_steps)


def evaluating(loaded: Loaded) -> Evaluating | None:
    """Also writes what it settles on into the experiment."""
    training, section, findings = loaded.experiment.training, loaded.experiment.evaluation, loaded.findings
    every = _interval(training, "eval", training.get("logging_steps") or _TRAINERS_LOGGING_STEPS, findings)
    sets = list(loaded.inputs.eval_data)
    if not sets:
        wishes = {
            ("evaluation", "slurm_eval"): section.slurm_eval,
            ("training", "eval_steps" if training.get("eval_steps") else "eval_strategy"): every
            not in (None, Interval()),
            ("training", "load_best_model_at_end"): training.get("load_best_model_at_end"),
        }
        for path, wished in wishes.items():
            if wished and not findings.spoils("data", "eval"):
                findings.add(path, f"{'.'.join(path)} is set, but there is no data to evaluate on", "add data.eval")
        return None
    if section.slurm_eval is None:
        section.slurm_eval = loaded.profile.submit_from_job
    elif section.slurm_eval and not loaded.profile.submit_from_job:
        findings.notes.append("jobs cannot submit jobs here, so evaluations wait for `jobctl wait` or `jobctl eval`")
    section.metrics = section.metrics or list(_DEFAULT_METRICS)
    section.best = _best_metric(loaded, sets)
    higher = METRICS[section.best.rpartition("/")[2]].higher_is_better
    if training.get("greater_is_better") not in (None, higher):
        cause = (
            f"training.greater_is_better contradicts {section.best}, where {'higher' if higher else 'lower'} is better"
        )
        findings.add(("training", "greater_is_better"), cause, "remove it")
    best_is_model = bool(training.get("load_best_model_at_end"))
    return Evaluating(section.slurm_eval, every, section.metrics, section.best, higher, best_is_model)


def _best_metric(loaded: Loaded, sets: list[str]) -> str:
    """A bare metric means that of the first set."""
    section, findings = loaded.experiment.evaluation, loaded.findings
    names = [f"{name}/{metric}".lstrip("/") for name in sets for metric in section.metrics]
    spellings = {metric: f"{sets[0]}/{metric}".lstrip("/") for metric in section.metrics}
    spellings |= {spelling: name for name in names for spelling in (name, name.replace("/", "_"))}
    chosen = {}
    for path, given in (
        (("evaluation", "best"), section.best),
        (("training", "metric_for_best_model"), loaded.experiment.training.get("metric_for_best_model")),
    ):
        if given is None:
            continue
        if name := spellings.get(str(given)) or spellings.get(str(given).removeprefix("eval_")):
            chosen[name] = path
        elif not findings.spoils("evaluation", "metrics"):
            findings.add(
                path, f"{'.'.join(path)} is {given}, which is not among the metrics", suggest(str(given), names)
            )
    if len(chosen) > 1:
        cause = f"evaluation.best and training.metric_for_best_model differ: {' and '.join(chosen)}"
        findings.add(("training", "metric_for_best_model"), cause, "remove one")
    return next(iter(chosen), names[0])


def _interval(training: Json, action: str, default_steps: float, findings: Findings) -> Interval | None:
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
