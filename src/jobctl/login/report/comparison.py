"""Runs ranked by a metric, with the settings that set them apart."""

import json
from dataclasses import dataclass

from jobctl.core import catalog
from jobctl.core.errors import refuse, suggest
from jobctl.core.state import evaluating
from jobctl.core.state.run_state import RunState
from jobctl.core.store import placeholders
from jobctl.core.store.evaluations import Ranking
from jobctl.core.store.files import Json
from jobctl.login.config.keys import is_within
from jobctl.login.report import scored_data, status

_NOT_SETTINGS = ("name", "tags", "cluster")


@dataclass(frozen=True)
class Compared:
    id: str
    name: str
    state: str
    cause: str | None
    step: int | None  # how far it has trained
    score: float | None  # its best
    best_step: int | None
    settings: Json
    gpu_hours: status.GpuHours
    missing_scores: list[int]  # the steps whose evaluation failed or is to come, any of which may be better
    group: str | None  # the id of its sweep or pipeline
    scored_on: str | None  # the data behind its score, in words
    data_id: str | None  # the same for runs whose scores come from the same data


@dataclass(frozen=True)
class Comparison:
    metric: str | None
    higher_is_better: bool | None
    runs: list[Compared]  # the best first, and last those without a score
    gpu_hours: float
    same_data: bool = True  # whether all the scores come from the same data


def compare(run_states: list[RunState], metric: str | None) -> Comparison:
    ranking = _ranking(run_states, metric)
    all_settings = [_settings(run_state) for run_state in run_states]
    keys = _narrow_to_sweep(_differing_keys(all_settings), run_states)
    rows = []
    for run_state, settings in zip(run_states, all_settings, strict=True):
        rows.append(_row(run_state, ranking, {key: settings.get(key) for key in keys}))
    if ranking is None:
        return Comparison(None, None, rows, _total_gpu_hours(rows))
    sign = -1 if ranking.higher_is_better else 1
    rows.sort(key=lambda row: (row.score is None, sign * (row.score or 0)))
    same_data = len({row.data_id for row in rows if row.data_id}) <= 1
    return Comparison(ranking.best, ranking.higher_is_better, rows, _total_gpu_hours(rows), same_data)


def flatten(section: Json, prefix: str = "") -> Json:
    """Nested settings by dotted keys, as overrides name them."""
    settings: Json = {}
    for key, value in section.items():
        if isinstance(value, dict) and value:
            settings |= flatten(value, f"{prefix}{key}.")
        else:
            settings[f"{prefix}{key}"] = value
    return settings


def _total_gpu_hours(rows: list[Compared]) -> float:
    return sum(row.gpu_hours.total for row in rows)


def _differing_keys(all_settings: list[Json]) -> list[str]:
    readable = [settings for settings in all_settings if settings]  # a damaged run has none
    all_keys: Json = {}
    for settings in readable:
        all_keys |= settings
    differing = []
    for key in all_keys:
        values = {json.dumps(settings.get(key), sort_keys=True) for settings in readable}
        if len(values) > 1:
            differing.append(key)
    return differing


def _narrow_to_sweep(keys: list[str], run_states: list[RunState]) -> list[str]:
    """Within one sweep, only the keys that it varies, since the others follow from those."""
    groups = {run_state.facts.run.group_id for run_state in run_states}
    any_resumed = any(run_state.facts.launch != 1 for run_state in run_states)
    if len(groups) != 1 or any_resumed:
        return keys
    varied = set()
    for run_state in run_states:
        varied.update(run_state.facts.run.identity.origin.get("varied", []))
    varied_keys = [key for key in keys if any(is_within(key, section) for section in varied)]
    return varied_keys or keys


def _ranking(run_states: list[RunState], metric: str | None) -> Ranking | None:
    rankings = [run_state.facts.ranking for run_state in run_states if run_state.facts.ranking]
    if metric is None:
        return next(iter(rankings), None)
    evaluations = []
    for run_state in run_states:
        evaluations += run_state.evaluations.all
    names = status.metric_names(evaluations)
    if names and not status.includes_metric(names, metric):
        raise refuse(f"none of these runs has a score named {metric}", suggest(metric, names))
    for ranking in rankings:
        if ranking.best == metric:
            return ranking
    return Ranking(metric, catalog.higher_is_better(metric))


def _row(run_state: RunState, ranking: Ranking | None, settings: Json) -> Compared:
    run = status.summarise(run_state)
    rule = run_state.facts.spec.evaluating
    best_step = evaluating.best_step(run_state.evaluations.all, ranking)
    if best_step is None and rule and rule.only:
        best_step = 0
    score = status.score_at(best_step, run_state.evaluations.all, ranking)
    data = None
    if ranking and score is not None:
        data = scored_data.behind(ranking.best, run_state.facts)
    return Compared(
        id=run.id,
        name=run.name,
        state=run.state,
        cause=run.cause,
        step=run.step,
        score=score,
        best_step=best_step,
        settings=settings,
        gpu_hours=run.gpu_hours,
        missing_scores=sorted(run_state.evaluations.without_score),
        group=run.group,
        scored_on=data.words if data else None,
        data_id=data.id if data else None,
    )


def _settings(run_state: RunState) -> Json:
    experiment = placeholders.from_stored(run_state.facts.launch_record.get("experiment", {}), {})
    return flatten({key: value for key, value in experiment.items() if key not in _NOT_SETTINGS})
