"""Runs ranked by a metric, with the settings that set them apart."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jobctl.core import catalog
from jobctl.core.errors import refuse, suggest
from jobctl.core.state import evaluating
from jobctl.core.state.view import View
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


def of(views: list[View], metric: str | None) -> Comparison:
    ranking, settings = _ranking(views, metric), [_settings_of(view) for view in views]
    keys = list(dict.fromkeys(key for each in settings for key in each))
    known = list(filter(None, settings))  # a damaged run has none
    differing = [key for key in keys if len({json.dumps(each.get(key), sort_keys=True) for each in known}) > 1]
    # Within one sweep, the rest follows from what it varies.
    if len({view.facts.run.group_id for view in views}) == 1 and all(view.facts.launch == 1 for view in views):
        varied = [key for view in views for key in view.facts.run.identity.origin.get("varied", [])]
        differing = [key for key in differing if any(f"{key}.".startswith(f"{each}.") for each in varied)] or differing
    rows = [
        _row(view, ranking, {key: own.get(key) for key in differing}) for view, own in zip(views, settings, strict=True)
    ]
    sign = -1 if ranking and ranking.higher_is_better else 1
    rows.sort(key=lambda row: (row.score is None, sign * (row.score or 0)))
    total = sum(row.gpu_hours.total for row in rows)
    return Comparison(ranking.best if ranking else None, ranking.higher_is_better if ranking else None, rows, total)


def _ranking(views: list[View], metric: str | None) -> Ranking | None:
    own = [view.facts.ranking for view in views if view.facts.ranking]
    if metric is None:
        return next(iter(own), None)
    ranking = next((each for each in own if each.best == metric), Ranking(metric, catalog.higher_is_better(metric)))
    scored = [each.metrics for view in views for each in view.evaluations.all if each.metrics]
    if scored and not any(name == metric or name.startswith(f"{metric}/") for each in scored for name in each):
        raise refuse(
            f"none of these runs has a score named {metric}",
            suggest(metric, {name for each in scored for name in each}),
        )
    return ranking


def _row(view: View, ranking: Ranking | None, settings: Json) -> Compared:
    now, found = status.of(view), view.evaluations.all
    step = evaluating.best_step(found, ranking)
    if step is None and view.facts.spec.evaluating and view.facts.spec.evaluating.only:
        step = 0
    score = next((ranking.score_in(each.metrics) for each in found if each.step == step), None) if ranking else None
    missing = sorted(view.evaluations.without_score)
    return Compared(now.id, now.name, now.state, now.cause, now.step, score, step, settings, now.gpu_hours, missing)


def _settings_of(view: View) -> Json:
    experiment = placeholders.from_stored(view.facts.launch_record.get("experiment", {}), {})
    return dict(_flat({key: value for key, value in experiment.items() if key not in _NOT_SETTINGS}))


def _flat(section: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [(f"{prefix}{key}", value)]
