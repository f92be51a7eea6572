"""Curves drawn in characters."""

import plotille
from rich.text import Text

from jobctl.login.report.curves import Point, thinned

_BLOCKS = "▁▂▃▄▅▆▇█"
_LABEL_COLUMNS = 7
_DOTS_ACROSS = 2  # in one Braille character
_DOTS_DOWN = 4


def chart(points: list[Point], last_step: int | None, width: int, height: int) -> list[Text]:
    """A curve in `height` lines, with its axis. It reaches to `last_step`, and so also shows how far the run is."""
    columns = max(8, width - _LABEL_COLUMNS - 2)
    rows = height - 1
    end_step = max(last_step or 0, points[-1].step, 1)
    dots_across = _DOTS_ACROSS * columns
    dots_down = _DOTS_DOWN * rows
    points = thinned(points, max(2, dots_across * points[-1].step // end_step))
    low = min(point.value for point in points)
    high = max(point.value for point in points)

    canvas = plotille.Canvas(columns, rows, xmin=0, ymin=0, xmax=dots_across, ymax=dots_down)
    dots = [(step / end_step * (dots_across - 1), _share(value, low, high) * (dots_down - 1)) for step, value in points]
    for start, stop in zip(dots, [*dots[1:], dots[-1]], strict=True):
        canvas.line(*start, *stop)

    labels = {rows - 1: low}
    if high > low:
        labels[0] = high
    lines = []
    for row, line in enumerate(canvas.plot("\n").split("\n")):
        axis = "│".rjust(_LABEL_COLUMNS + 2)
        if row in labels:
            axis = f"{labels[row]:>{_LABEL_COLUMNS}.3g} ┤"
        lines.append(Text.assemble((axis, "dim"), (line.replace("\N{BRAILLE PATTERN BLANK}", " ").rstrip(), "cyan")))
    lines.append(Text(f"{'loss':>{_LABEL_COLUMNS}} └" + f" step {end_step}".rjust(columns, "─"), "dim"))
    return lines


def sparkline(points: list[Point], width: int) -> Text:
    values = [point.value for point in thinned(points, width)]
    low = min(values, default=0)
    high = max(values, default=0)
    levels = [round(_share(value, low, high) * (len(_BLOCKS) - 1)) for value in values]
    return Text("".join(_BLOCKS[level] for level in levels), "cyan")


def _share(value: float, low: float, high: float) -> float:
    """The value's place between `low` and `high`, from 0 to 1."""
    if high <= low:
        return 0.0
    return (value - low) / (high - low)
