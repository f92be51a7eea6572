"""`jobctl eval RUN key=value`: more scores for the checkpoints that a run has."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from jobctl.core import catalog
from jobctl.core.errors import InputError, Problem, refuse, suggest
from jobctl.core.state.run_state import RunState
from jobctl.core.store import evaluations, files
from jobctl.core.store.evaluations import Ranking
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.submit import record, reload
from jobctl.login.submit.prepare import PreparedRun

_RANKING = ("evaluation.best", "evaluation.higher_is_better")
_HOW_IT_RUNS = (
    *(f"evaluation.{key}" for key in ("resources", "python", "checkpoints_per_job", "samples")),
    *("env", "training.per_device_eval_batch_size"),
)
_BENCHMARKS = ("evaluation.lm_eval", "evaluation.commands")
_HOW_IT_SCORES = ("evaluation.max_samples", "evaluation.generation", "data.eval_preprocess", "rewards")
_ALLOWED = (*_RANKING, *_HOW_IT_RUNS, *_BENCHMARKS, *_HOW_IT_SCORES, "evaluation.metrics", "data.eval")


def prepare_amendment(
    run_state: RunState, overrides: Sequence[str], step: int | None, cluster: str | None
) -> tuple[PreparedRun | None, list[int]]:
    """Also returns the steps to evaluate. There are none if only the choice of the best changes."""
    facts, keys = run_state.facts, reload.keys_of(overrides)
    refused = [key for key in sorted(keys) if not _touches({key}, _ALLOWED)]
    if refused:
        raise InputError(
            *(Problem("command line", f"`eval` cannot change {key}", suggest(key, _ALLOWED)) for key in refused)
        )
    if keys <= set(_RANKING):
        return None, []
    own = [text for text in overrides if text.partition("=")[0] not in _RANKING]
    loaded, _ = reload.load_again(facts, [*_implied(keys, run_state), *own], cluster)
    if _touches(keys, ["data.eval"]):
        _keep_only_new_sets(loaded, run_state)
    new_code = bool(reload.new_own_code(loaded, facts)) or _touches(keys, ["evaluation.commands"])
    prepared = reload.prepare_again(facts, loaded, keys, new_code=new_code, check=True)
    rule = prepared.spec.evaluating
    assert rule is not None  # slurm_eval is implied, and is refused without anything to evaluate
    scoring = {key for key in keys if not _touches({key}, [*_RANKING, *_HOW_IT_RUNS])}
    if scoring and not _touches(scoring, _BENCHMARKS):
        rule = dataclasses.replace(rule, lm_eval=None, commands={})
    elif scoring and all(_touches({key}, _BENCHMARKS) for key in scoring):
        rule = dataclasses.replace(rule, metrics=[])
    if _touches(keys, _HOW_IT_SCORES) and any(each.metrics for each in run_state.evaluations.all):
        rule = dataclasses.replace(rule, prefix=f"eval{_next_number(run_state)}/")
    prepared = dataclasses.replace(prepared, spec=dataclasses.replace(prepared.spec, evaluating=rule))
    return prepared, _steps(run_state, step, only_gaps=not scoring)


def record_amendment(
    run_state: RunState, prepared: PreparedRun | None, steps: list[int], overrides: Sequence[str], argv: Sequence[str]
) -> None:
    run, launch, number = run_state.facts.run, run_state.facts.launch, _next_number(run_state)
    ranking = _ranking(run_state, prepared, dict(text.partition("=")[::2] for text in overrides))
    if prepared:
        record.write_launch(run, launch, prepared, argv, number)
    for step in steps:
        evaluations.ask_again(run, step, number)
    if ranking:
        evaluations.write_ranking(run, launch, ranking)


def _touches(keys: set[str], roots: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{root}.") for key in keys for root in roots)


def _next_number(run_state: RunState) -> int:
    return max(files.numbers_in(run_state.facts.run.dir / "amendments"), default=0) + 1


def _implied(keys: set[str], run_state: RunState) -> Iterator[str]:
    """The run's own choice of the best stands, and may name a metric that is not computed this time."""
    yield from ("evaluation.slurm_eval=true", "evaluation.best=null", "evaluation.early_stopping=null")
    yield "evaluation.higher_is_better=null"
    if run_state.facts.spec.program is None:
        yield from ("training.metric_for_best_model=null", "training.greater_is_better=null")
    if "evaluation.resources.gpus" in keys:
        yield "evaluation.resources.nodes=null"
    if any(key.startswith("data.eval.") for key in keys) and "" in run_state.facts.spec.eval_data:
        yield "data.eval=null"


def _keep_only_new_sets(loaded: LoadedExperiment, run_state: RunState) -> None:
    """Each under a name of its own, so that no score stands for two sets."""
    earlier, new = run_state.facts.spec.eval_data, {}
    scored = {name.rpartition("/")[0] for each in run_state.evaluations.all for name in each.metrics}
    for name, sources in loaded.inputs.eval_data.items():
        if [each.name for each in earlier.get(name, [])] == [each.name for each in sources] and name in scored:
            continue
        fresh = name if name or "" not in scored else Path(sources[0].name).name.partition(".")[0]
        if fresh in scored:
            cause = f"the run has scores for a set named {fresh} already"
            loaded.findings.add(("data", "eval"), cause, "give it another name, as data.eval.NAME=FILE")
        new[fresh] = sources
    if not new and not loaded.findings.problems:
        raise refuse("the run has scores for this data already", "to add a metric, give evaluation.metrics=[…]")
    loaded.inputs.eval_data = new


def _steps(run_state: RunState, step: int | None, *, only_gaps: bool) -> list[int]:
    states = {each.step: each.state for each in run_state.evaluations.all}
    steps = [
        each.step
        for each in run_state.facts.checkpoints
        if each.step == step or (step is None and (each.wanted or each.evaluate))
    ]
    if only_gaps:
        steps = [each for each in steps if states.get(each) in ("failed", "cancelled", None)]
    if busy := sorted(run_state.evaluations.outstanding.intersection(steps)):
        raise refuse(f"step {busy[0]} is still being evaluated", "`jobctl wait` first, or name another with --step")
    if not steps:
        what = "evaluation that is missing" if only_gaps else "checkpoint"
        raise refuse(f"{run_state.facts.run.id} has no {what}", "`jobctl show` lists what it has")
    return steps


def _ranking(run_state: RunState, prepared: PreparedRun | None, given: dict[str, str]) -> Ranking | None:
    """None if the run's own stands."""
    current, rule = run_state.facts.ranking, prepared.spec.evaluating if prepared else None
    best, direction = (given.get(key) for key in _RANKING)
    if best is None and direction is None:
        return Ranking(rule.best, rule.higher_is_better) if current is None and rule else None
    best = best or (current or rule or Ranking("loss", False)).best
    known = {name for each in run_state.evaluations.all for name in each.metrics}
    is_open = False
    if prepared and rule:
        sets = list(prepared.spec.eval_data) or [""]
        known |= {rule.prefix + f"{name}/{metric}".lstrip("/") for name in sets for metric in rule.metrics}
        benchmarks = [*(rule.lm_eval or {}).get("tasks", []), *rule.commands]
        # Only the job will know what these scores are called.
        is_open = best.removeprefix(rule.prefix).partition("/")[0] in benchmarks or not set(rule.metrics) <= set(
            catalog.METRICS
        )
    if best not in known and not is_open:
        raise refuse(f"{run_state.facts.run.id} has no score named {best}", suggest(best, known))
    if direction not in (None, "true", "false"):
        raise refuse(f"evaluation.higher_is_better cannot be {direction!r}", "write true or false")
    return Ranking(best, catalog.higher_is_better(best) if direction is None else direction == "true")
