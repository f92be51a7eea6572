"""Output through rich. Every cell is plain text, so a user's brackets are never read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jobctl.cli.output import visible

_COLOURS = {
    "completed": "green",
    "running": "cyan",
    "pending": "yellow",
    "interrupted": "yellow",
    "failed": "red",
    "damaged": "red",
    "unknown": "magenta",
}


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def state(name: str, suffix: str = "") -> Text:
    return Text(name + suffix, style=_COLOURS.get(name, ""))


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    wrapping: Sequence[str] = (),
    cropping: Sequence[str] = (),
) -> Table:
    """A heading that ends in ">" is aligned right. Only `wrapping` and `cropping` columns give way for space."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        grid.add_column(
            visible(heading.rstrip(">")),
            justify="right" if heading.endswith(">") else "left",
            no_wrap=heading not in (*wrapping, *cropping),
            overflow="fold",
        )
    for row in rows:
        cells = [cell if isinstance(cell, Text) else Text("-" if cell is None else visible(str(cell))) for cell in row]
        for heading, cell in zip(headings, cells, strict=True):
            if heading in cropping:
                cell.no_wrap, cell.overflow = True, "ellipsis"
        grid.add_row(*cells)
    return grid
