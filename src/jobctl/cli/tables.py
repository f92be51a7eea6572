"""Output through rich. Every cell is plain text, so a user's brackets are never read as markup."""

from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jobctl.cli.output import visible

_GAP = 2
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


def state(name: str, *, stale: bool = False) -> Text:
    """A state in its colour. One that SLURM could not confirm gets a question mark."""
    colour = _COLOURS.get(name, "")
    if stale:
        name += "?"
    return Text(name, style=colour)


def cropped(text: Text) -> Text:
    """The same text, set to end in an ellipsis where it would wrap."""
    text.no_wrap = True
    text.overflow = "ellipsis"
    return text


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
        cells = [_as_text(cell) for cell in row]
        for heading, cell in zip(headings, cells, strict=True):
            if heading in cropping:
                cropped(cell)
        grid.add_row(*cells)
    return grid


def fits(columns: Mapping[str, Sequence[object]], folded_widths: Mapping[str, int]) -> bool:
    """Whether these columns, by heading, fit the screen once some are folded to the given widths."""
    total = -_GAP
    for heading, cells in columns.items():
        width = max(_as_text(cell).cell_len for cell in [heading.rstrip(">"), *cells])
        total += _GAP + min(width, folded_widths.get(heading, width))
    return total <= console().width


def _as_text(cell: object) -> Text:
    if isinstance(cell, Text):
        return cell
    if cell is None:
        return Text("-")
    return Text(visible(str(cell)))
