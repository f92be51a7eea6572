"""Charts as inline SVG. Titles and legends are the page's, so a user's words reach a chart only as row labels."""

import io
import re
import warnings
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from jobctl.login.report.curves import Point, thinned

_INK = "#010203"  # stands for the page's text colour, which follows the reader's light or dark theme
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jobctl",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#8886",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 8),
    "grid.color": "#8883",
    "xtick.color": "#8886",
    "ytick.left": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
}


class _Size(NamedTuple):
    width_inches: float
    height_inches: float
    most_points: int  # of a line
    most_ticks: int


_WIDE = _Size(9.6, 3.0, most_points=600, most_ticks=10)
_NARROW = _Size(3.2, 2.1, most_points=200, most_ticks=4)
_MOST_FAINT_POINTS = 100
_MOST_DOTS = 40
_TIME_UNITS_S = {"days": 86400, "hours": 3600, "minutes": 60}
_LABEL_LETTERS = 24
_LINEAR_UP_TO = 300  # the highest value over the lowest; past it, one run that diverged would flatten the rest


class Line(NamedTuple):
    points: list[Point]
    colour: str
    faint: bool = False
    best: Point | None = None


class Span(NamedTuple):
    start: float
    end: float
    colour: str
    thin: bool = False


class Row(NamedTuple):
    """One row of a timeline."""

    label: str
    spans: list[Span]


def curves(lines: list[Line], *, wide: bool, dotted: bool = False, restarts: list[int] | None = None) -> str:
    """A chart over steps, with the first line on top. `restarts` are the steps from which an attempt went on."""
    size = _WIDE if wide else _NARROW
    with matplotlib.style.context(["default", _STYLE]):
        axes = Figure((size.width_inches, size.height_inches), layout="constrained").add_subplot()
        for line in reversed(lines):
            _draw_line(axes, line, size, dotted=dotted)
        for step in restarts or []:
            axes.axvline(step, color="#888", linewidth=0.8, linestyle=":")
        if _needs_log_scale(lines):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_locator(NullLocator())
            axes.set_ylabel("log scale")
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(size.most_ticks, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(axis="y")
        return _svg(axes)


def timeline(rows: list[Row], began_at: float) -> str:
    whole_s = max(span.end for span in all_spans(rows)) - began_at
    unit, unit_s = _time_unit(whole_s)
    shortest_s = whole_s / 400  # so that every span shows
    with matplotlib.style.context(["default", _STYLE]):
        axes = Figure((_WIDE.width_inches, 0.6 + 0.24 * len(rows)), layout="constrained").add_subplot()
        for index, row in enumerate(rows):
            bars_by_look: dict[tuple[str, bool], list[tuple[float, float]]] = {}
            for span in row.spans:
                bar = ((span.start - began_at) / unit_s, max(span.end - span.start, shortest_s) / unit_s)
                bars_by_look.setdefault((span.colour, span.thin), []).append(bar)
            for (colour, thin), bars in bars_by_look.items():
                if thin:
                    axes.broken_barh(bars, (index - 0.15, 0.3), facecolors=colour, zorder=3)
                else:
                    axes.broken_barh(bars, (index - 0.35, 0.7), facecolors=colour, zorder=2)
        axes.set_yticks(range(len(rows)), [_short_label(row.label) for row in rows])
        axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"{unit} since submission")
        axes.set_xlim(left=0)
        axes.grid(axis="x")
        return _svg(axes)


def all_spans(rows: list[Row]) -> list[Span]:
    spans = []
    for row in rows:
        spans += row.spans
    return spans


def _draw_line(axes: Axes, line: Line, size: _Size, *, dotted: bool) -> None:
    if line.faint:
        points = thinned(line.points, _MOST_FAINT_POINTS)
        look: dict[str, Any] = {"linewidth": 0.8, "markersize": 2}
    else:
        points = thinned(line.points, size.most_points)
        look = {"linewidth": 1.6, "markersize": 4}
    if len(points) == 1 or (dotted and len(points) <= _MOST_DOTS):
        look["marker"] = "o"
    axes.plot([point.step for point in points], [point.value for point in points], color=line.colour, **look)
    if line.best:
        axes.plot(*line.best, "o", markersize=10, markerfacecolor="none", markeredgecolor=line.colour)


def _needs_log_scale(lines: list[Line]) -> bool:
    values = []
    for line in lines:
        values += [point.value for point in line.points]
    return 0 < _LINEAR_UP_TO * min(values) < max(values)


def _time_unit(whole_s: float) -> tuple[str, int]:
    for unit, unit_s in _TIME_UNITS_S.items():
        if whole_s >= 3 * unit_s:
            return unit, unit_s
    return "seconds", 1


def _short_label(label: str) -> str:
    if len(label) <= _LABEL_LETTERS:
        return label
    return "…" + label[-(_LABEL_LETTERS - 1) :]


def _svg(axes: Axes) -> str:
    figure = axes.get_figure(root=True)
    assert figure is not None
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    document = text.getvalue()
    svg = document[document.index("<svg") :]
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)  # each figure numbers its groups from 1, and a page may hold an id once
    return svg.replace(f"fill: {_INK}", "fill: currentColor")
