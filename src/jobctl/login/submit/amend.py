"""`jobctl eval RUN key=value`: more scores for the checkpoints that a run has."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jobctl.core import catalog
from jobctl.core.errors import InputError, Problem, refuse, suggest
from jobctl.core.state.run_state import RunState
from jobctl.core.store import evaluations
from jobctl.core.store.evaluations import Ranking
from jobctl.core.store.spec import Evaluating, JobSpec
from jobctl.login.config import compose
from jobctl.login.config.compose import Override
from jobctl.login.config.document import COMMAND_LINE
from jobctl.login.config.keys import is_within
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec.evaluation import benchmarks_of, score_name
from jobctl.login.submit import record, reload
from jobctl.login.submit.prepare import PreparedRun

_BEST = "evaluation.best"
_DIRECTION = "evaluation.higher_is_better"
_RANKING = (_BEST, _DIRECTION)
_HOW_IT_RUNS = (
    "evaluation.resources",
    "evaluation.python",
    "evaluation.checkpoints_per_job",
    "evaluation.samples",
    "env",
    "training.per_device_eval_batch_size",
)
_BENCHMARKS = ("evaluation.lm_eval", "evaluation.commands")
_HOW_IT_SCORES = ("evaluation.max_samples", "evaluation.generation", "data.eval_preprocess", "rewards")
_ALLOWED = (*_RANKING, *_HOW_IT_RUNS, *_BENCHMARKS, *_HOW_IT_SCORES, "evaluation.metrics", "data.eval")


class Amendment(NamedTuple):
    prepared: PreparedRun | None  # None if only the choice of the best changes
    steps: list[int]  # to evaluate
    ranking: Ranking | None  # None if the run's own stands


def prepare_amendment(
    run_state: RunState, overrides: Sequence[str], step: int | None, cluster: str | None
) -> Amendment:
    keys = compose.keys_of(overrides)
    refused = sorted(keys - _under(keys, _ALLOWED))
    if refused:
        problems = [Problem(COMMAND_LINE, f"`eval` cannot change {key}", suggest(key, _ALLOWED)) for key in refused]
        raise InputError(*problems)
    values = dict(text.partition("=")[::2] for text in overrides)
    if keys <= set(_RANKING):
        return Amendment(None, [], _ranking(run_state, None, values))
    prepared = _prepare(run_state, overrides, cluster)
    scoring_keys = keys - _under(keys, [*_RANKING, *_HOW_IT_RUNS])
    prepared = prepared.with_spec(evaluating=_new_scores_only(prepared.spec, scoring_keys, run_state))
    steps = _steps(run_state, step, only_gaps=not scoring_keys)
    return Amendment(prepared, steps, _ranking(run_state, prepared.spec, values))


def record_amendment(run_state: RunState, amendment: Amendment, argv: Sequence[str]) -> None:
    run = run_state.facts.run
    launch = run_state.facts.launch
    number = _next_number(run_state)
    if amendment.prepared:
        record.write_launch(run, launch, amendment.prepared, argv, number)
    for step in amendment.steps:
        evaluations.ask_again(run, step, number)
    if amendment.ranking:
        evaluations.write_ranking(run, launch, amendment.ranking)


def _under(keys: Iterable[str], sections: Sequence[str]) -> set[str]:
    return {key for key in keys if any(is_within(key, section) for section in sections)}


def _next_number(run_state: RunState) -> int:
    return max(run_state.facts.run.amendments(), default=0) + 1


def _prepare(run_state: RunState, overrides: Sequence[str], cluster: str | None) -> PreparedRun:
    facts = run_state.facts
    keys = compose.keys_of(overrides)
    users = [text for text in overrides if compose.key_of(text) not in _RANKING]
    loaded = reload.load_again(facts, [*_implied(keys, facts.spec), *users], cluster)
    if _under(keys, ["data.eval"]):
        loaded = _with_only_new_sets(loaded, run_state)
    new_code = bool(reload.new_own_code(loaded, facts) or _under(keys, ["evaluation.commands"]))
    return reload.prepare_again(facts, loaded, keys, new_code=new_code, check=True)


def _implied(keys: set[str], spec: JobSpec) -> list[Override]:
    """The run's own choice of the best stands, and may name a metric that is not computed this time."""
    unset = [*_RANKING, "evaluation.early_stopping"]
    if spec.program is None:
        unset += ["training.metric_for_best_model", "training.greater_is_better"]
    if "evaluation.resources.gpus" in keys:
        unset.append("evaluation.resources.nodes")
    if "" in spec.eval_data and any(key.startswith("data.eval.") for key in keys):
        unset.append("data.eval")
    return compose.settings({"evaluation.slurm_eval": True} | dict.fromkeys(unset))


def _new_scores_only(spec: JobSpec, scoring_keys: set[str], run_state: RunState) -> Evaluating:
    """New benchmarks do not repeat the metrics, nor new metrics the benchmarks."""
    rule = spec.evaluating
    assert rule is not None  # slurm_eval is implied, and is refused without anything to evaluate
    of_benchmarks = _under(scoring_keys, _BENCHMARKS)
    if scoring_keys and not of_benchmarks:
        rule = replace(rule, lm_eval=None, commands={})
    elif scoring_keys and scoring_keys == of_benchmarks:
        rule = replace(rule, metrics=[])
    if _under(scoring_keys, _HOW_IT_SCORES) and _scores_of(run_state):
        rule = replace(rule, prefix=f"eval{_next_number(run_state)}/")
    return rule


def _scores_of(run_state: RunState) -> set[str]:
    names: set[str] = set()
    for evaluation in run_state.evaluations.all:
        names.update(evaluation.metrics)
    return names


def _with_only_new_sets(loaded: LoadedExperiment, run_state: RunState) -> LoadedExperiment:
    """Each under a name of its own, so that no score stands for two sets."""
    earlier = run_state.facts.spec.eval_data
    scored = {name.rpartition("/")[0] for name in _scores_of(run_state)}
    new_sets = {}
    for name, sources in loaded.inputs.eval_data.items():
        is_the_same = [source.name for source in earlier.get(name, [])] == [source.name for source in sources]
        if is_the_same and name in scored:
            continue
        if name == "" and name in scored:
            name = Path(sources[0].name).name.partition(".")[0]
        if name in scored:
            cause = f"the run has scores for a set named {name} already"
            loaded.findings.add(("data", "eval"), cause, "give it another name, as data.eval.NAME=FILE")
        new_sets[name] = sources
    if not new_sets and not loaded.findings.problems:
        raise refuse("the run has scores for this data already", "to add a metric, give evaluation.metrics=[…]")
    return loaded.with_inputs(eval_data=new_sets)


def _steps(run_state: RunState, step: int | None, *, only_gaps: bool) -> list[int]:
    saved = run_state.facts.checkpoints
    if step is None:
        steps = [checkpoint.step for checkpoint in saved if checkpoint.wanted or checkpoint.evaluate]
    else:
        steps = [checkpoint.step for checkpoint in saved if checkpoint.step == step]
    if only_gaps:
        states = {evaluation.step: evaluation.state for evaluation in run_state.evaluations.all}
        steps = [each for each in steps if states.get(each) in ("failed", "cancelled", None)]
    busy = sorted(run_state.evaluations.outstanding.intersection(steps))
    if busy:
        raise refuse(f"step {busy[0]} is still being evaluated", "`jobctl wait` first, or name another with --step")
    if not steps:
        what = "evaluation that is missing" if only_gaps else "checkpoint"
        raise refuse(f"{run_state.facts.run.id} has no {what}", "`jobctl show` lists what it has")
    return steps


def _ranking(run_state: RunState, spec: JobSpec | None, values: dict[str, str]) -> Ranking | None:
    current = run_state.facts.ranking
    rule = spec.evaluating if spec else None
    of_new_scores = Ranking(rule.best, rule.higher_is_better) if rule else None
    if not values.keys() & _RANKING:
        return None if current else of_new_scores
    best = values.get(_BEST) or (current or of_new_scores or Ranking("loss", False)).best
    _require_score(best, run_state, spec)
    direction = values.get(_DIRECTION)
    if direction is None:
        return Ranking(best, catalog.higher_is_better(best))
    if direction not in ("true", "false"):
        raise refuse(f"{_DIRECTION} cannot be {direction!r}", "write true or false")
    return Ranking(best, direction == "true")


def _require_score(best: str, run_state: RunState, spec: JobSpec | None) -> None:
    known = _scores_of(run_state)
    if spec and spec.evaluating:
        rule = spec.evaluating
        is_a_benchmarks = best.removeprefix(rule.prefix).partition("/")[0] in benchmarks_of(rule)
        if is_a_benchmarks or any(metric not in catalog.METRICS for metric in rule.metrics):
            return  # only the job will know what these scores are called
        for set_name in spec.eval_data or [""]:
            known |= {rule.prefix + score_name(set_name, metric) for metric in rule.metrics}
    if best not in known:
        raise refuse(f"{run_state.facts.run.id} has no score named {best}", suggest(best, known))
