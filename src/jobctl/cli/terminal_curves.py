"""Curves drawn in characters."""

import plotille
from rich.text import Text

from jobctl.login.report.curves import Point, thinned

_BLOCKS = "▁▂▃▄▅▆▇█"
_LABEL_COLUMNS = 7


def chart(points: list[Point], last_step: int | None, width: int, height: int) -> list[Text]:
    """`height` lines, the axis included. It reaches to `last_step`, so the curve also shows how far the run is."""
    columns, rows = max(8, width - _LABEL_COLUMNS - 2), height - 1
    end = max(last_step or 0, points[-1].step, 1)
    points = thinned(points, max(2, 2 * columns * points[-1].step // end))
    low, high = min(point.value for point in points), max(point.value for point in points)
    # In dots, two across and four down to a character.
    canvas = plotille.Canvas(columns, rows, xmin=0, ymin=0, xmax=2 * columns, ymax=4 * rows)
    dots = [(step / end * (2 * columns - 1), _share(value, low, high) * (4 * rows - 1)) for step, value in points]
    for start, stop in zip(dots, [*dots[1:], dots[-1]], strict=True):
        canvas.line(*start, *stop)
    labels = {0: high, rows - 1: low} if high > low else {rows - 1: low}
    lines = [
        Text.assemble(
            (f"{labels[row]:>{_LABEL_COLUMNS}.3g} ┤" if row in labels else f"{'│':>{_LABEL_COLUMNS + 2}}", "dim"),
            (line.replace("\u2800", " ").rstrip(), "cyan"),
        )
        for row, line in enumerate(canvas.plot("\n").split("\n"))
    ]
    return [*lines, Text(f"{'loss':>{_LABEL_COLUMNS}} └" + f" step {end}".rjust(columns, "─"), "dim")]


def sparkline(points: list[Point], width: int) -> Text:
    values = [point.value for point in thinned(points, width)]
    low, high = min(values, default=0), max(values, default=0)
    return Text("".join(_BLOCKS[round(_share(value, low, high) * (len(_BLOCKS) - 1))] for value in values), "cyan")


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.0
