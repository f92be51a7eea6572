"""The page of `jobctl report`."""

import json
import re
import shlex
import time
from collections import Counter
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

import jobctl
from jobctl.core.state.run_state import RunState
from jobctl.core.store.groups import SWEEP, Group
from jobctl.core.units import counted, iso_time, short_duration
from jobctl.login.report import comparison, curves, details, html_charts, html_timeline
from jobctl.login.report.curves import Point
from jobctl.login.report.details import RunDetails
from jobctl.login.report.html_charts import Line
from jobctl.login.report.masking import Mask

_PALETTE = ("#3b7dd8", "#e6802b", "#2aa889", "#c65ba6", "#8a6fdb", "#b59a1e")
_OTHERS = "#9aa0aa"
_PARTS = {
    "training": ("training", "#3b7dd8"),
    "evaluation": ("evaluation", "#2aa889"),
    "saving": ("saving", "#8a6fdb"),
    "startup": ("start-up", "#b9bec7"),
    "redone": ("redone work", "#e6a12b"),
    "stalls": ("stalls", "#d6493f"),
}
_COUNTERS = ("epoch", "num_tokens", "num_input_tokens_seen")  # they only ever count up
_MOST_CHARTS, _MOST_LINES, _MOST_TIMELINE_ROWS = 12, 100, 48
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


@dataclass(frozen=True)
class _Member:
    run_state: RunState
    run: RunDetails
    label: str
    colour: str


class _Chart(NamedTuple):
    title: str
    svg: Markup
    wide: bool
    note: str = ""


def render(run_states: list[RunState], group: Group | None) -> str:
    mask = Mask(run_states)
    run_states = list(map(mask.run_state, run_states))
    ranking = comparison.of(run_states, None) if group and group.kind == SWEEP else None
    if ranking:
        places = {row.id: place for place, row in enumerate(ranking.runs)}
        run_states = sorted(run_states, key=lambda run_state: places[run_state.facts.run.id])
    members = [_member(run_state, group, place if ranking else 0, mask) for place, run_state in enumerate(run_states)]
    runs = [member.run for member in members]
    # A pipeline's stages learn different things, so each gets charts of its own.
    together = [("", members)] if ranking or not group else [(member.label, [member]) for member in members]

    def masked(value: Any) -> Any:
        return _shown(mask.text(value) if isinstance(value, str) and not isinstance(value, Markup) else value)

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=masked
    )
    environment.filters |= {"duration": short_duration, "counted": counted, "moment": _moment, "setting": _setting}
    gpu_hours = sum(run.gpu_hours.total for run in runs)
    decimals = 1 if gpu_hours >= 100 else 2 if gpu_hours >= 1 else 4  # alike, so that a column lines up
    environment.filters["hours"] = lambda spent: f"{spent:,.{decimals}f}"
    template = environment.from_string(
        resources.files("jobctl.login.report").joinpath("html_page.j2").read_text("utf-8")
    )
    return template.render(
        group=group,
        run=None if group else runs[0],
        members=members,
        ranking=ranking,
        metric=run_states[0].facts.ranking,
        states=Counter("halved" if run.cause == "halving" else run.state for run in runs),
        budget=None if group else run_states[0].facts.spec.budget_gpu_hours,
        curves=[(heading, charts) for heading, each in together if (charts := _charts(each[:_MOST_LINES]))],
        most_lines=_MOST_LINES,
        others_colour=_OTHERS,
        timeline=_timeline(members, group),
        most_timeline_rows=_MOST_TIMELINE_ROWS,
        gpu_hours=gpu_hours,
        parts=[
            (label, colour, sum(getattr(run.gpu_hours_breakdown, name) for run in runs))
            for name, (label, colour) in _PARTS.items()
        ],
        by_clock=any(run.gpu_hours_source != "slurm" for run in runs),
        first=min(runs, key=lambda run: run.id),
        commands=_commands(runs, group),
        version=jobctl.__version__,
        written_at=iso_time(time.time()),
    )


def _member(run_state: RunState, group: Group | None, place: int, mask: Mask) -> _Member:
    name = mask.text(run_state.facts.run.identity.name)
    label = run_state.facts.run.identity.origin.get("stage") or (name.removeprefix(f"{group.name}-") if group else name)
    return _Member(
        run_state, details.of(run_state), _printable(label), _PALETTE[place] if place < len(_PALETTE) else _OTHERS
    )


def _charts(members: list[_Member]) -> list[_Chart]:
    logged: dict[str, list[Line]] = {}
    scored: dict[str, list[Line]] = {}
    for member in members:
        faint = member.colour == _OTHERS
        for name, points in curves.of(member.run_state.facts).items():
            if name not in _COUNTERS:
                logged.setdefault(name, []).append(Line(points, member.colour, faint))
        for name, points in _scores(member.run).items():
            best = next((point for point in points if point.step == member.run_state.best_step and not faint), None)
            scored.setdefault(name, []).append(Line(points, member.colour, faint, best))
    restarts = [] if members[1:] else [step for each in members[0].run.attempts if (step := each.resumed_from_step)]
    charts = []
    if loss := logged.pop("loss", None):
        svg = html_charts.curves(loss, wide=True, restarts=restarts)
        charts.append(
            _Chart("Training loss", Markup(svg), True, "dotted: where it went on after a restart" * bool(restarts))
        )
    for name, lines in list(scored.items())[:_MOST_CHARTS]:
        charts.append(_Chart(name, Markup(html_charts.curves(lines, wide=False, dotted=True)), False, "evaluation"))
    for name, lines in list(logged.items())[:_MOST_CHARTS]:
        charts.append(_Chart(name, Markup(html_charts.curves(lines, wide=False)), False, "training"))
    return charts


def _scores(run: RunDetails) -> dict[str, list[Point]]:
    found: dict[str, list[Point]] = {}
    for each in run.evaluations:
        for name, value in each.metrics.items():
            if value is not None:
                found.setdefault(name, []).append(Point(each.step, value))
    return found


def _timeline(members: list[_Member], group: Group | None) -> tuple[Markup, dict[str, str]] | None:
    """The chart and its legend."""
    if group:
        rows = [
            (each.label, html_timeline.in_one_row(each.run_state, each.run)) for each in members[:_MOST_TIMELINE_ROWS]
        ]
    else:
        rows = html_timeline.of_run(members[0].run_state, members[0].run)
    if not (used := {span.colour for _, spans in rows for span in spans}):
        return None
    began_at = min(each.run_state.facts.run.identity.created_at for each in members)
    legend = {name: colour for name, colour in html_timeline.COLOURS.items() if colour in used}
    return Markup(html_charts.timeline(rows, began_at)), legend


def _commands(runs: list[RunDetails], group: Group | None) -> list[str]:
    """What was typed, in order. A group's are those that submitted it."""
    if group:
        typed = list({(run.cwd, run.command): run.launches[0] for run in sorted(runs, key=lambda run: run.id)}.values())
    else:
        typed = sorted([*runs[0].launches, *runs[0].amendments], key=lambda each: each["at"])
    lines, cwd = [], None
    for each in typed:
        lines += [each["command"]] if each["cwd"] == cwd else [f"cd {shlex.quote(each['cwd'])}", each["command"]]
        cwd = each["cwd"]
    return lines


def _shown(value: Any) -> Any:
    """Every value on its way into the page, before it is escaped."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, str) and not isinstance(value, Markup):
        return _printable(value)
    return "\N{EN DASH}" if value is None else value


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _moment(iso: str | None) -> str | None:
    return iso and f"{iso[:10]} {iso[11:16]} UTC"


def _setting(value: Any, indent: int | None = None) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, indent=indent, ensure_ascii=False)
