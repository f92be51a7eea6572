"""Runs ranked by a metric, with the settings that set them apart."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jobctl.core import catalog
from jobctl.core.errors import refuse, suggest
from jobctl.core.state import evaluating
from jobctl.core.state.run_state import RunState
from jobctl.core.store import placeholders
from jobctl.core.store.evaluations import Ranking
from jobctl.core.store.files import Json
from jobctl.login.report import status

_NOT_SETTINGS = ("name", "cluster")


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


@dataclass(frozen=True)
class Comparison:
    metric: str | None
    higher_is_better: bool | None
    runs: list[Compared]  # the best first, and last those without a score
    gpu_hours: float


def of(run_states: list[RunState], metric: str | None) -> Comparison:
    ranking, settings = _ranking(run_states, metric), [_settings_of(run_state) for run_state in run_states]
    keys = list(dict.fromkeys(key for each in settings for key in each))
    known = list(filter(None, settings))  # a damaged run has none
    differing = [key for key in keys if len({json.dumps(each.get(key), sort_keys=True) for each in known}) > 1]
    # Within one sweep, the rest follows from what it varies.
    if len({run_state.facts.run.group_id for run_state in run_states}) == 1 and all(
        run_state.facts.launch == 1 for run_state in run_states
    ):
        varied = [key for run_state in run_states for key in run_state.facts.run.identity.origin.get("varied", [])]
        differing = [key for key in differing if any(f"{key}.".startswith(f"{each}.") for each in varied)] or differing
    rows = [
        _row(run_state, ranking, {key: own.get(key) for key in differing})
        for run_state, own in zip(run_states, settings, strict=True)
    ]
    sign = -1 if ranking and ranking.higher_is_better else 1
    rows.sort(key=lambda row: (row.score is None, sign * (row.score or 0)))
    total = sum(row.gpu_hours.total for row in rows)
    return Comparison(ranking.best if ranking else None, ranking.higher_is_better if ranking else None, rows, total)


def _ranking(run_states: list[RunState], metric: str | None) -> Ranking | None:
    own = [run_state.facts.ranking for run_state in run_states if run_state.facts.ranking]
    if metric is None:
        return next(iter(own), None)
    ranking = next((each for each in own if each.best == metric), Ranking(metric, catalog.higher_is_better(metric)))
    scored = [each.metrics for run_state in run_states for each in run_state.evaluations.all if each.metrics]
    if scored and not any(name == metric or name.startswith(f"{metric}/") for each in scored for name in each):
        raise refuse(
            f"none of these runs has a score named {metric}",
            suggest(metric, {name for each in scored for name in each}),
        )
    return ranking


def _row(run_state: RunState, ranking: Ranking | None, settings: Json) -> Compared:
    now, found = status.of(run_state), run_state.evaluations.all
    step = evaluating.best_step(found, ranking)
    if step is None and run_state.facts.spec.evaluating and run_state.facts.spec.evaluating.only:
        step = 0
    score = next((ranking.score_in(each.metrics) for each in found if each.step == step), None) if ranking else None
    missing = sorted(run_state.evaluations.without_score)
    return Compared(now.id, now.name, now.state, now.cause, now.step, score, step, settings, now.gpu_hours, missing)


def _settings_of(run_state: RunState) -> Json:
    experiment = placeholders.from_stored(run_state.facts.launch_record.get("experiment", {}), {})
    return dict(_flat({key: value for key, value in experiment.items() if key not in _NOT_SETTINGS}))


def _flat(section: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [(f"{prefix}{key}", value)]
