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
_WIDE_INCHES, _NARROW_INCHES = (9.6, 3.0), (3.2, 2.1)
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


def curves(lines: list[Line], *, wide: bool, dotted: bool = False, restarts: list[int] | None = None) -> str:
    """The first line lies on top. `restarts` are the steps from which an attempt went on."""
    with matplotlib.style.context(["default", _STYLE]):
        axes = Figure(_WIDE_INCHES if wide else _NARROW_INCHES, layout="constrained").add_subplot()
        for line in reversed(lines):
            points = thinned(line.points, 100 if line.faint else 600 if wide else 200)
            axes.plot(
                *zip(*points, strict=True),
                color=line.colour,
                linewidth=0.8 if line.faint else 1.6,
                marker="o" if len(points) <= (40 if dotted else 1) else "",
                markersize=2 if line.faint else 4,
            )
            if line.best:
                axes.plot(*line.best, "o", markersize=10, markerfacecolor="none", markeredgecolor=line.colour)
        for step in restarts or []:
            axes.axvline(step, color="#888", linewidth=0.8, linestyle=":")
        values = [point.value for line in lines for point in line.points]
        if 0 < _LINEAR_UP_TO * min(values) < max(values):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_locator(NullLocator())
            axes.set_ylabel("log scale")
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(10 if wide else 4, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(axis="y")
        return _svg(axes)


def timeline(rows: list[tuple[str, list[Span]]], began_at: float) -> str:
    whole_s = max(span.end for _, spans in rows for span in spans) - began_at
    unit, unit_s = next((each for each in _TIME_UNITS_S.items() if whole_s >= 3 * each[1]), ("seconds", 1))
    with matplotlib.style.context(["default", _STYLE]):
        axes = Figure((_WIDE_INCHES[0], 0.6 + 0.24 * len(rows)), layout="constrained").add_subplot()
        for row, (_, spans) in enumerate(rows):
            for colour, thin in dict.fromkeys((span.colour, span.thin) for span in spans):
                bars = [
                    ((span.start - began_at) / unit_s, max(span.end - span.start, whole_s / 400) / unit_s)
                    for span in spans
                    if (span.colour, span.thin) == (colour, thin)
                ]
                height = 0.3 if thin else 0.7
                axes.broken_barh(bars, (row - height / 2, height), facecolors=colour, zorder=2 + thin)
        labels = [label if len(label) <= _LABEL_LETTERS else f"…{label[1 - _LABEL_LETTERS :]}" for label, _ in rows]
        axes.set_yticks(range(len(rows)), labels)
        axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"{unit} since submission")
        axes.set_xlim(left=0)
        axes.grid(axis="x")
        return _svg(axes)


def _svg(axes: Axes) -> str:
    text, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure is not None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figure.savefig(
            text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = text.getvalue()
    # Each figure numbers its groups from 1, and a page may hold an id only once.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :]).replace(f"fill: {_INK}", "fill: currentColor")
