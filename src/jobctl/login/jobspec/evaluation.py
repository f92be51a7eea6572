"""What is evaluated, where, and which score picks the best checkpoint."""

from jobctl.core import catalog
from jobctl.core.catalog import METRICS, TASKS, references
from jobctl.core.errors import closest_name, suggest
from jobctl.core.locations import LocalPath, RunCheckpoint
from jobctl.core.store.spec import Evaluating, Interval
from jobctl.login.config.document import KeyPath
from jobctl.login.config.findings import dotted
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.schema import EarlyStopping, Evaluation
from jobctl.login.jobspec import schedule

HOLDOUT = "holdout"  # the set's name, where there are others
_TRAINERS_LOGGING_STEPS = 10
_SAMPLES = 20
_METRICS_KEY = ("evaluation", "metrics")


def completed(loaded: LoadedExperiment) -> LoadedExperiment:
    """With `slurm_eval`, `metrics` and `best` decided. `best` is None if nothing is evaluated."""
    section = loaded.experiment.evaluation
    findings = loaded.findings
    sets = _set_names(loaded)
    if not (sets or benchmarks_of(section) or section.lm_eval or (loaded.is_script and section.slurm_eval)):
        _refuse_unused_settings(loaded)
        return loaded.with_experiment(evaluation=section.updated(best=None))
    section = section.updated(slurm_eval=_is_in_own_job(loaded))
    training = loaded.experiment.training
    if sets:
        section = section.updated(metrics=_checked_metrics(loaded))
        if loaded.experiment.task == "seq2seq" and any(map(_generates, section.metrics)):
            training = training | {"predict_with_generate": True}
    elif section.metrics and not loaded.is_script and not findings.has_problem("data", "eval"):
        findings.add(_METRICS_KEY, "evaluation.metrics is set, but there is no data for them", "add data.eval")
    section = section.updated(best=_BestScore(loaded, section, sets).name())
    return loaded.with_experiment(evaluation=section, training=training)


def rule(loaded: LoadedExperiment) -> Evaluating | None:
    """Of a completed experiment."""
    section = loaded.experiment.evaluation
    if section.best is None:
        return None
    training = loaded.trainer_arguments
    generation = section.generation
    if generation is None and training.get("predict_with_generate"):
        generation = {}
    folder = "."
    if loaded.findings.root.find("evaluation", "commands"):
        folder = str(loaded.file.parent)
    stopping = section.early_stopping or EarlyStopping.model_construct()
    return Evaluating(
        in_own_job=bool(section.slurm_eval),
        every=_interval(loaded),
        metrics=section.metrics if _set_names(loaded) else [],
        best=section.best,
        higher_is_better=_higher_is_better(loaded, section.best),
        best_is_model=bool(training.get("load_best_model_at_end")),
        baseline=bool(section.baseline or training.get("eval_on_start")),
        max_samples=section.max_samples,
        checkpoints_per_job=section.checkpoints_per_job or 1,
        generation=generation,
        samples=_SAMPLES if section.samples is None else section.samples,
        lm_eval=section.lm_eval,
        commands=section.commands,
        folder=folder,
        patience=stopping.patience,
        min_delta=stopping.min_delta or 0.0,
        only=bool(section.only),
    )


def benchmarks_of(section: Evaluation | Evaluating) -> list[str]:
    """The names of lm-eval's tasks and of the user's commands."""
    return [*(section.lm_eval or {}).get("tasks", []), *section.commands]


def score_name(set_name: str, metric: str) -> str:
    """A lone set has the empty name."""
    if set_name:
        return f"{set_name}/{metric}"
    return metric


def _interval(loaded: LoadedExperiment) -> Interval | None:
    training = loaded.trainer_arguments
    default_steps = training.get("logging_steps") or _TRAINERS_LOGGING_STEPS
    return schedule.interval(training, "eval", default_steps, loaded.findings)


def _set_names(loaded: LoadedExperiment) -> list[str]:
    if loaded.is_script or loaded.experiment.task is None:
        return []
    names = list(loaded.inputs.eval_data)
    if not loaded.experiment.data.holdout:
        return names
    if not names:
        return [""]
    if HOLDOUT in names:
        loaded.findings.add(("data", "eval", HOLDOUT), f"data.holdout makes a set named {HOLDOUT}", "rename this one")
    return [HOLDOUT, *names]


def _refuse_unused_settings(loaded: LoadedExperiment) -> None:
    section = loaded.experiment.evaluation
    training = loaded.trainer_arguments
    paths = [
        ("evaluation", key) for key in ("slurm_eval", "baseline", "early_stopping", "only") if getattr(section, key)
    ]
    if _interval(loaded) not in (None, Interval()):
        paths.append(("training", "eval_steps" if training.get("eval_steps") else "eval_strategy"))
    paths += [("training", key) for key in ("load_best_model_at_end", "eval_on_start") if training.get(key)]
    for path in paths:
        if loaded.is_script:
            loaded.findings.add(path, f"{dotted(path)} is set, but nothing is evaluated", "set slurm_eval: true")
        elif not loaded.findings.has_problem("data", "eval"):
            cause = f"{dotted(path)} is set, but there is no data to evaluate on"
            loaded.findings.add(path, cause, "add data.eval or data.holdout")


def _is_in_own_job(loaded: LoadedExperiment) -> bool:
    section = loaded.experiment.evaluation
    if section.only:
        _check_only(loaded)
        return False
    may_submit = loaded.profile.submit_from_job
    needs_own_job = bool(section.lm_eval or section.commands or section.python or loaded.is_script)
    in_own_job = section.slurm_eval
    if in_own_job is None:
        in_own_job = may_submit or needs_own_job
    elif needs_own_job and not in_own_job:
        cause = "evaluation.lm_eval, commands and python need a job of their own"
        loaded.findings.add(("evaluation", "slurm_eval"), cause, "set slurm_eval: true")
    if in_own_job and not may_submit:
        note = "jobs cannot submit jobs here, so the checkpoints are evaluated after training, by jobs queued now"
        loaded.findings.notes.append(note)
    return in_own_job


def _check_only(loaded: LoadedExperiment) -> None:
    model = loaded.experiment.model
    if loaded.is_script or not isinstance(model.location, LocalPath | RunCheckpoint):
        cause = "evaluation.only takes a built-in task, and a model in a folder or from a run"
        loaded.findings.add(("evaluation", "only"), cause, "set model.name to run:NAME@best, or to a folder")
    elif model.lora is not None:
        cause = "model.lora is set, but evaluation.only trains nothing"
        loaded.findings.add(("model", "lora"), cause, "set lora: null here; the model's own adapter is used")


def _checked_metrics(loaded: LoadedExperiment) -> list[str]:
    experiment = loaded.experiment
    findings = loaded.findings
    task = str(experiment.task)
    metrics = experiment.evaluation.metrics or list(TASKS[task].default_metrics)
    built_in = [name for name in metrics if name in METRICS]
    for name in built_in:
        if task not in METRICS[name].tasks:
            fitting = ", ".join(other for other, metric in METRICS.items() if task in metric.tasks)
            findings.add(_METRICS_KEY, f"task: {task} has no metric {name}", f"choose from: {fitting}")
        elif name == "reward" and not experiment.rewards and not findings.has_problem("rewards"):
            remedy = "add rewards: [exact_match], for example"
            findings.add(_METRICS_KEY, "the metric reward needs reward functions", remedy)
    if built_in != metrics and task == "pretrain" and not findings.has_problem(*_METRICS_KEY):
        cause = "task: pretrain has no prompts to generate from"
        findings.add(_METRICS_KEY, cause, "score it with evaluation.commands")
    return metrics


def _generates(metric: str) -> bool:
    """A function of the user's gets generations."""
    return metric not in METRICS or METRICS[metric].generates


class _BestScore:
    """The full name of the score that picks the best. A bare metric means that of the first set."""

    def __init__(self, loaded: LoadedExperiment, section: Evaluation, sets: list[str]) -> None:
        self._loaded = loaded
        self._section = section
        self._sets = sets
        self._benchmarks = benchmarks_of(section)
        metrics = [references.short_name(name) for name in section.metrics]
        self._names: list[str] = []
        for set_name in sets:
            self._names += [score_name(set_name, metric) for metric in metrics]
        self._spellings = dict(zip(metrics, self._names, strict=False))
        for name in self._names:
            self._spellings[name] = name
            self._spellings[name.replace("/", "_")] = name

    def name(self) -> str:
        stated = {
            ("evaluation", "best"): self._section.best,
            ("training", "metric_for_best_model"): self._loaded.experiment.training.get("metric_for_best_model"),
        }
        meant = [self._meant_by(str(given), path) for path, given in stated.items() if given is not None]
        chosen = [name for name in dict.fromkeys(meant) if name is not None]
        if len(chosen) > 1:
            cause = f"evaluation.best and training.metric_for_best_model differ: {' and '.join(chosen)}"
            self._loaded.findings.add(("training", "metric_for_best_model"), cause, "remove one")
        return [*chosen, *self._names, *self._benchmarks, "loss"][0]

    def _meant_by(self, given: str, path: KeyPath) -> str | None:
        bare = given.removeprefix("eval_")
        known = self._spellings.get(given) or self._spellings.get(bare)
        if known:
            return known
        # A function may return several scores, and a script any, whose names only the job will know.
        if bare.partition("/")[0] in self._benchmarks or (self._loaded.is_script and not self._benchmarks):
            return bare
        options = [*self._names, *(f"{benchmark}/…" for benchmark in self._benchmarks)]
        has_own_metric = any(name not in METRICS for name in self._section.metrics)
        is_a_slip = bare in METRICS or closest_name(given, options) is not None
        if has_own_metric and self._sets and not is_a_slip:
            return bare if "/" in bare else score_name(self._sets[0], bare)
        if not self._loaded.findings.has_problem(*_METRICS_KEY):
            cause = f"{dotted(path)} is {given}, which is not among the metrics"
            self._loaded.findings.add(path, cause, suggest(given, options))
        return None


def _higher_is_better(loaded: LoadedExperiment, best: str) -> bool:
    given = {
        ("evaluation", "higher_is_better"): loaded.experiment.evaluation.higher_is_better,
        ("training", "greater_is_better"): loaded.experiment.training.get("greater_is_better"),
    }
    stated = {path: bool(value) for path, value in given.items() if value is not None}
    is_built_in = best.rpartition("/")[2] in METRICS
    higher = catalog.higher_is_better(best)
    if stated and not is_built_in:
        higher = next(iter(stated.values()))
    direction = "higher" if higher else "lower"
    for path, value in stated.items():
        if value != higher:
            loaded.findings.add(path, f"{dotted(path)} contradicts {best}, where {direction} is better", "remove it")
    if not (is_built_in or stated):
        note = f"the best checkpoint is taken to have a {direction} {best}; else set evaluation.higher_is_better"
        loaded.findings.notes.append(note)
    return higher
