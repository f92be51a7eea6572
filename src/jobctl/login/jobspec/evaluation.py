"""What is evaluated, and which score picks the best. What is settled on is written into the experiment."""

import os

from jobctl.core import catalog
from jobctl.core.catalog import METRICS, TASKS, references
from jobctl.core.errors import suggest
from jobctl.core.store.spec import Evaluating, Interval
from jobctl.login.config.inputs import RUN_PREFIX
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec import schedule

HOLDOUT = "holdout"  # the set's name, where there are others
_TRAINERS_LOGGING_STEPS = 10
_SAMPLES = 20


def rule(loaded: LoadedExperiment) -> Evaluating | None:
    experiment, findings = loaded.experiment, loaded.findings
    section, training = experiment.evaluation, {} if loaded.is_script else experiment.training
    every = schedule.interval(training, "eval", training.get("logging_steps") or _TRAINERS_LOGGING_STEPS, findings)
    sets, has_benchmarks = _set_names(loaded), bool(section.lm_eval or section.commands)
    if not (sets or has_benchmarks or (loaded.is_script and section.slurm_eval)):
        _refuse_wishes(loaded, every)
        section.best = None
        return None
    if section.only:
        _settle_only(loaded)
    else:
        _settle_place(loaded, needs_own_job=has_benchmarks or bool(section.python) or loaded.is_script)
    if sets:
        _settle_metrics(loaded)
    elif section.metrics and not loaded.is_script and not findings.spoils("data", "eval"):
        findings.add(
            ("evaluation", "metrics"), "evaluation.metrics is set, but there is no data for them", "add data.eval"
        )
    section.best = _best_metric(loaded, sets)
    stopping, commands = section.early_stopping, findings.root.find("evaluation", "commands")
    return Evaluating(
        in_own_job=bool(section.slurm_eval),
        every=every,
        metrics=section.metrics if sets else [],
        best=section.best,
        higher_is_better=_direction(loaded, section.best),
        best_is_model=bool(training.get("load_best_model_at_end")),
        baseline=bool(section.baseline or training.get("eval_on_start")),
        max_samples=section.max_samples,
        checkpoints_per_job=section.checkpoints_per_job or 1,
        generation={} if section.generation is None and training.get("predict_with_generate") else section.generation,
        samples=_SAMPLES if section.samples is None else section.samples,
        lm_eval=section.lm_eval,
        commands=section.commands,
        folder=str(loaded.file.parent if commands else "."),
        patience=stopping.patience if stopping else None,
        min_delta=(stopping.min_delta or 0.0) if stopping else 0.0,
        only=bool(section.only),
    )


def _set_names(loaded: LoadedExperiment) -> list[str]:
    if loaded.is_script or loaded.experiment.task is None:
        return []
    names = list(loaded.inputs.eval_data)
    if not loaded.experiment.data.holdout:
        return names
    if HOLDOUT in names:
        loaded.findings.add(("data", "eval", HOLDOUT), f"data.holdout makes a set named {HOLDOUT}", "rename this one")
    return [HOLDOUT, *names] if names else [""]


def _refuse_wishes(loaded: LoadedExperiment, every: Interval | None) -> None:
    section, training = loaded.experiment.evaluation, {} if loaded.is_script else loaded.experiment.training
    wishes = {
        **{("evaluation", key): getattr(section, key) for key in ("slurm_eval", "baseline", "early_stopping", "only")},
        ("training", "eval_steps" if training.get("eval_steps") else "eval_strategy"): every not in (None, Interval()),
        **{("training", key): training.get(key) for key in ("load_best_model_at_end", "eval_on_start")},
    }
    for path, wished in wishes.items():
        if wished and loaded.is_script:
            loaded.findings.add(path, f"{'.'.join(path)} is set, but nothing is evaluated", "set slurm_eval: true")
        elif wished and not loaded.findings.spoils("data", "eval"):
            cause = f"{'.'.join(path)} is set, but there is no data to evaluate on"
            loaded.findings.add(path, cause, "add data.eval or data.holdout")


def _settle_only(loaded: LoadedExperiment) -> None:
    experiment = loaded.experiment
    experiment.evaluation.slurm_eval, name = False, experiment.model.name or ""
    if loaded.is_script or not (os.path.isabs(name) or name.startswith(RUN_PREFIX)):
        cause = "evaluation.only takes a built-in task, and a model in a folder or from a run"
        loaded.findings.add(("evaluation", "only"), cause, "set model.name to run:NAME@best, or to a folder")
    elif experiment.model.lora is not None:
        cause = "model.lora is set, but evaluation.only trains nothing"
        loaded.findings.add(("model", "lora"), cause, "set lora: null here; the model's own adapter is used")


def _settle_place(loaded: LoadedExperiment, *, needs_own_job: bool) -> None:
    section, findings = loaded.experiment.evaluation, loaded.findings
    if section.slurm_eval is None:
        section.slurm_eval = loaded.profile.submit_from_job or needs_own_job
    elif needs_own_job and not section.slurm_eval:
        cause = "evaluation.lm_eval, commands and python need a job of their own"
        findings.add(("evaluation", "slurm_eval"), cause, "set slurm_eval: true")
    if section.slurm_eval and not loaded.profile.submit_from_job:
        findings.notes.append(
            "jobs cannot submit jobs here, so the checkpoints are evaluated after training, by jobs queued now"
        )


def _settle_metrics(loaded: LoadedExperiment) -> None:
    experiment, findings, path = loaded.experiment, loaded.findings, ("evaluation", "metrics")
    section, task = experiment.evaluation, experiment.task or ""
    section.metrics = section.metrics or list(TASKS[task].default_metrics)
    for name in filter(METRICS.__contains__, section.metrics):
        if task not in METRICS[name].tasks:
            fitting = ", ".join(other for other, metric in METRICS.items() if task in metric.tasks)
            findings.add(path, f"task: {task} has no metric {name}", f"choose from: {fitting}")
        elif name == "reward" and not experiment.rewards and not findings.spoils("rewards"):
            findings.add(path, "the metric reward needs reward functions", "add rewards: [exact_match], for example")
    own = [name for name in section.metrics if name not in METRICS]
    if own and task == "pretrain" and not findings.spoils(*path):
        findings.add(path, "task: pretrain has no prompts to generate from", "score it with evaluation.commands")
    if task == "seq2seq" and (own or any(METRICS[name].generates for name in section.metrics)):
        experiment.training["predict_with_generate"] = True


def _best_metric(loaded: LoadedExperiment, sets: list[str]) -> str:
    """A bare metric means that of the first set."""
    section, findings = loaded.experiment.evaluation, loaded.findings
    metrics = [references.short_name(name) for name in section.metrics]
    names = [f"{name}/{metric}".lstrip("/") for name in sets for metric in metrics]
    spellings = dict(zip(metrics, names, strict=False))
    spellings |= {spelling: name for name in names for spelling in (name, name.replace("/", "_"))}
    benchmarks = [*(section.lm_eval or {}).get("tasks", []), *section.commands]
    chosen = {}
    for path, given in (
        (("evaluation", "best"), section.best),
        (("training", "metric_for_best_model"), loaded.experiment.training.get("metric_for_best_model")),
    ):
        if given is None:
            continue
        bare, hint = (
            str(given).removeprefix("eval_"),
            suggest(str(given), [*names, *(f"{each}/…" for each in benchmarks)]),
        )
        # A function may return several scores, and a script any, whose names only the job will know.
        is_open = (
            any(name not in METRICS for name in section.metrics) and not hint.endswith("?") and bare not in METRICS
        )
        if name := spellings.get(str(given)) or spellings.get(bare):
            chosen[name] = path
        elif bare.partition("/")[0] in benchmarks or (loaded.is_script and not benchmarks):
            chosen[bare] = path
        elif is_open and sets:
            chosen[bare if "/" in bare else f"{sets[0]}/{bare}".lstrip("/")] = path
        elif not findings.spoils("evaluation", "metrics"):
            findings.add(path, f"{'.'.join(path)} is {given}, which is not among the metrics", hint)
    if len(chosen) > 1:
        cause = f"evaluation.best and training.metric_for_best_model differ: {' and '.join(chosen)}"
        findings.add(("training", "metric_for_best_model"), cause, "remove one")
    return [*chosen, *names, *benchmarks, "loss"][0]


def _direction(loaded: LoadedExperiment, best: str) -> bool:
    section, findings = loaded.experiment.evaluation, loaded.findings
    higher, is_ours = catalog.higher_is_better(best), best.rpartition("/")[2] in METRICS
    given = {
        ("evaluation", "higher_is_better"): section.higher_is_better,
        ("training", "greater_is_better"): loaded.experiment.training.get("greater_is_better"),
    }
    stated = {path: bool(value) for path, value in given.items() if value is not None}
    if not is_ours:
        higher = next(iter(stated.values()), higher)
    for path, value in stated.items():
        if value != higher:
            findings.add(path, f"{'.'.join(path)} contradicts {best}, where {_word(higher)} is better", "remove it")
    if not (is_ours or stated):
        findings.notes.append(
            f"the best checkpoint is taken to have a {_word(higher)} {best}; else set evaluation.higher_is_better"
        )
    return higher


def _word(higher: bool) -> str:
    return "higher" if higher else "lower"
