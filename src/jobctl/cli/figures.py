"""Long reports of GPU-hours: their table, their CSV and their JSON."""

import dataclasses
import json
import shutil
import sys
from datetime import datetime
from typing import Any

import click

from jobctl.cli import output

_GAP = "  "
_ROOM_FOR_NAMES = 20


def print_json(report: Any) -> None:
    """Prints each item of a list on one line: indenting 10,000 of them takes longer than counting them."""
    encode = json.JSONEncoder(default=_fields_of).encode
    before_field = "{"
    for name, value in _fields_of(report).items():
        sys.stdout.write(f"{before_field}\n  {encode(name)}: ")
        before_field = ","
        if not isinstance(value, list) or not value:
            sys.stdout.write(encode(value))
            continue
        before_item = "["
        for item in value:
            sys.stdout.write(f"{before_item}\n    {encode(item)}")
            before_item = ","
        sys.stdout.write("\n  ]")
    sys.stdout.write("\n}\n")


def _fields_of(value: Any) -> dict[str, Any]:
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def csv_text(text: str) -> str:
    """A cell that a spreadsheet will not run as a formula."""
    text = text.encode(errors="backslashreplace").decode()
    if text.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{text}"
    return text


def period_lines(since: str | None, until: str | None) -> list[str]:
    edges = [
        f"{word} {datetime.fromisoformat(edge).astimezone():%Y-%m-%d %H:%M %Z}"
        for word, edge in (("from", since), ("until", until))
        if edge
    ]
    if not edges:
        return []
    return [" ".join(edges), ""]


class Layout:
    """Columns of text, the last of which folds to fit the screen, then of figures. rich is too slow for 10,000 rows."""

    def __init__(self, texts: list[list[str]], figures: list[list[str]]) -> None:
        from rich.cells import cell_len  # slow to import

        self._texts = [[output.visible(cell) for cell in column] for column in texts]
        self._figures = figures
        self._figure_widths = [max(len(cell) for cell in column) for column in figures]
        *self._fixed_widths, longest_name = [max(cell_len(cell) for cell in column) for column in self._texts]
        taken = sum(width + len(_GAP) for width in [*self._fixed_widths, *self._figure_widths])
        room = shutil.get_terminal_size().columns - taken
        self.has_room_for_names = room >= min(longest_name, _ROOM_FOR_NAMES)
        self._name_width = min(longest_name, max(room, len("total")))

    def lines(self) -> list[str]:
        from rich.cells import cell_len, set_cell_size

        text_widths = [*self._fixed_widths, self._name_width]
        indent = " " * sum(width + len(_GAP) for width in self._fixed_widths)
        text_rows = zip(*self._texts, strict=True)
        figure_rows = zip(*self._figures, strict=True)
        lines = []
        for (*fixed, name), figures in zip(text_rows, figure_rows, strict=True):
            overflow: list[str] = []
            if cell_len(name) > self._name_width:
                name, *overflow = _fold(name, self._name_width)
            cells = [set_cell_size(text, width) for text, width in zip([*fixed, name], text_widths, strict=True)]
            cells += [figure.rjust(width) for figure, width in zip(figures, self._figure_widths, strict=True)]
            lines.append(_GAP.join(cells))
            lines += [indent + piece for piece in overflow]
        lines[0] = click.style(lines[0], bold=True)
        return lines


def _fold(text: str, width: int) -> list[str]:
    from rich.cells import cell_len

    pieces = [""]
    for character in text:
        if cell_len(pieces[-1] + character) > width:
            pieces.append("")
        pieces[-1] += character
    return pieces
