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
from jobctl.login.report import comparison, curves, details, html_charts, html_samples, html_timeline, performance
from jobctl.login.report.curves import Point
from jobctl.login.report.details import RunDetails
from jobctl.login.report.html_charts import Line
from jobctl.login.report.masking import Mask

_PALETTE = ("#3b7dd8", "#e6802b", "#2aa889", "#c65ba6", "#8a6fdb", "#b59a1e")
_OTHERS_COLOUR = "#9aa0aa"  # of the runs for which the palette is too short
# The label and colour of each part of the GPU-hours.
_PARTS = {
    "training": ("training", "#3b7dd8"),
    "evaluation": ("evaluation", "#2aa889"),
    "saving": ("saving", "#8a6fdb"),
    "startup": ("start-up", "#b9bec7"),
    "redone": ("redone work", "#e6a12b"),
    "stalls": ("stalls", "#d6493f"),
}
_COUNTERS = ("epoch", "num_tokens", "num_input_tokens_seen")  # they only ever count up
_MOST_CHARTS = 12
_MOST_LINES = 100
_MOST_TIMELINE_ROWS = 48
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


class _Timeline(NamedTuple):
    svg: Markup
    legend: dict[str, str]  # colours by meaning


def render(run_states: list[RunState], group: Group | None) -> str:
    mask = Mask(run_states)
    run_states = [mask.run_state(run_state) for run_state in run_states]
    ranking = None
    if group and group.kind == SWEEP:
        ranking = comparison.compare(run_states, None)
    members = _members(run_states, group, ranking, mask)
    runs = [member.run for member in members]
    first_facts = members[0].run_state.facts
    gpu_hours = sum(run.gpu_hours.total for run in runs)
    return _template(mask, gpu_hours).render(
        group=group,
        run=None if group else runs[0],
        members=members,
        ranking=ranking,
        metric=first_facts.ranking,
        states=Counter("halved" if run.cause == "halving" else run.state for run in runs),
        budget=None if group else first_facts.spec.budget_gpu_hours,
        curves=_charts_by_heading(members, group),
        most_lines=_MOST_LINES,
        others_colour=_OTHERS_COLOUR,
        timeline=_timeline(members, group),
        most_timeline_rows=_MOST_TIMELINE_ROWS,
        gpu_hours=gpu_hours,
        parts=[
            (label, colour, sum(getattr(run.gpu_hours_breakdown, name) for run in runs))
            for name, (label, colour) in _PARTS.items()
        ],
        training_parts=_training_parts(runs, group),
        inputs=_inputs(runs),
        samples=None if group else html_samples.of_best_step(run_states[0]),
        by_clock=any(run.gpu_hours_source != "slurm" for run in runs),
        first=min(runs, key=lambda run: run.id),
        commands=_commands(runs, group),
        version=jobctl.__version__,
        written_at=iso_time(time.time()),
    )


def _inputs(runs: list[RunDetails]) -> dict[str, list[str]]:
    """The names of the models and of the data, under their labels. Either is left out if no run has any."""
    models = []
    data = []
    for run in runs:
        models.append((run.experiment.get("model") or {}).get("name"))
        written = run.experiment.get("data") or {}
        data += [source["name"] for source in written.get("train") or written.get("prompts") or []]
    named = {"model": models, "data": data}
    return {label: list(dict.fromkeys(filter(None, names))) for label, names in named.items() if any(names)}


def _training_parts(runs: list[RunDetails], group: Group | None) -> list[performance.Part]:
    if group or runs[0].performance is None:
        return []
    return performance.parts_of_training(runs[0].performance)


def _template(mask: Mask, gpu_hours: float) -> jinja2.Template:
    decimals = _decimals_for(gpu_hours)  # the same for all hours, so that a column lines up
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: _for_page(value, mask),
    )
    environment.filters |= {
        "duration": short_duration,
        "counted": counted,
        "moment": _moment,
        "setting": _setting,
        "hours": lambda hours: f"{hours:,.{decimals}f}",
    }
    source = resources.files("jobctl.login.report").joinpath("html_page.j2").read_text("utf-8")
    return environment.from_string(source)


def _decimals_for(gpu_hours: float) -> int:
    if gpu_hours >= 100:
        return 1
    if gpu_hours >= 1:
        return 2
    return 4


def _members(
    run_states: list[RunState], group: Group | None, ranking: comparison.Comparison | None, mask: Mask
) -> list[_Member]:
    """The runs as the page lists them. A sweep's come best first, and only they differ in colour."""
    places = {}
    if ranking:
        places = {row.id: place for place, row in enumerate(ranking.runs)}
        run_states = sorted(run_states, key=lambda run_state: places[run_state.facts.run.id])
    members = []
    for run_state in run_states:
        place = places.get(run_state.facts.run.id, 0)
        colour = _OTHERS_COLOUR
        if place < len(_PALETTE):
            colour = _PALETTE[place]
        members.append(_Member(run_state, details.describe(run_state), _label(run_state, group, mask), colour))
    return members


def _label(run_state: RunState, group: Group | None, mask: Mask) -> str:
    identity = run_state.facts.run.identity
    name = mask.text(identity.name)
    if group:
        name = name.removeprefix(f"{group.name}-")
    return _printable(identity.origin.get("stage") or name)


def _charts_by_heading(members: list[_Member], group: Group | None) -> list[tuple[str, list[_Chart]]]:
    if group and group.kind != SWEEP:  # a pipeline's stages learn different things, so each gets charts of its own
        sections = [(member.label, _charts([member])) for member in members]
    else:
        sections = [("", _charts(members[:_MOST_LINES]))]
    return [(heading, charts) for heading, charts in sections if charts]


def _charts(members: list[_Member]) -> list[_Chart]:
    logged: dict[str, list[Line]] = {}
    scored: dict[str, list[Line]] = {}
    for member in members:
        faint = member.colour == _OTHERS_COLOUR
        for name, points in curves.read_all(member.run_state.facts).items():
            if name not in _COUNTERS:
                logged.setdefault(name, []).append(Line(points, member.colour, faint))
        for name, points in _scores(member.run).items():
            best = None
            if not faint:
                best = next((point for point in points if point.step == member.run_state.best_step), None)
            scored.setdefault(name, []).append(Line(points, member.colour, faint, best))

    charts = []
    if "loss" in logged:
        charts.append(_loss_chart(logged.pop("loss"), members))
    for name, lines in list(scored.items())[:_MOST_CHARTS]:
        svg = html_charts.curves(lines, wide=False, dotted=True)
        charts.append(_Chart(name, Markup(svg), wide=False, note="evaluation"))
    for name, lines in list(logged.items())[:_MOST_CHARTS]:
        svg = html_charts.curves(lines, wide=False)
        charts.append(_Chart(name, Markup(svg), wide=False, note="training"))
    return charts


def _loss_chart(lines: list[Line], members: list[_Member]) -> _Chart:
    restarts = []
    if len(members) == 1:
        restarts = [attempt.resumed_from_step for attempt in members[0].run.attempts if attempt.resumed_from_step]
    note = "dotted: where it went on after a restart" if restarts else ""
    svg = html_charts.curves(lines, wide=True, restarts=restarts)
    return _Chart("Training loss", Markup(svg), wide=True, note=note)


def _scores(run: RunDetails) -> dict[str, list[Point]]:
    by_metric: dict[str, list[Point]] = {}
    for evaluation in run.evaluations:
        for name, value in evaluation.metrics.items():
            if value is not None:
                by_metric.setdefault(name, []).append(Point(evaluation.step, value))
    return by_metric


def _timeline(members: list[_Member], group: Group | None) -> _Timeline | None:
    if group:
        shown = members[:_MOST_TIMELINE_ROWS]
        rows = [html_timeline.single_row(member.label, member.run_state, member.run) for member in shown]
    else:
        rows = html_timeline.rows_of_run(members[0].run_state, members[0].run)
    used_colours = {span.colour for span in html_charts.all_spans(rows)}
    if not used_colours:
        return None
    began_at = min(member.run_state.facts.run.identity.created_at for member in members)
    legend = {name: colour for name, colour in html_timeline.COLOURS.items() if colour in used_colours}
    return _Timeline(Markup(html_charts.timeline(rows, began_at)), legend)


def _commands(runs: list[RunDetails], group: Group | None) -> list[str]:
    """The commands that were typed, in order. A group's are those that submitted it."""
    if group:
        by_command = {(run.cwd, run.command): run.launches[0] for run in sorted(runs, key=lambda run: run.id)}
        launches = list(by_command.values())
    else:
        launches = sorted([*runs[0].launches, *runs[0].amendments], key=lambda launch: launch["at"])
    lines = []
    cwd = None
    for launch in launches:
        if launch["cwd"] != cwd:
            cwd = launch["cwd"]
            lines.append(f"cd {shlex.quote(cwd)}")
        lines.append(launch["command"])
    return lines


def _for_page(value: Any, mask: Mask) -> Any:
    """A value as the page shows it. Every value passes here, before it is escaped."""
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, float):
        if abs(value) >= 1000:
            return f"{value:,.0f}"
        return f"{value:.4g}"
    if isinstance(value, str) and not isinstance(value, Markup):
        return _printable(mask.text(value))
    return value


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda character: ascii(character[0])[1:-1], text)


def _moment(iso: str | None) -> str | None:
    if not iso:
        return None
    return f"{iso[:10]} {iso[11:16]} UTC"


def _setting(value: Any, indent: int | None = None) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, indent=indent, ensure_ascii=False)
