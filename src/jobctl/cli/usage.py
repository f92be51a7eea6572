import csv
import json
import shutil
import sys
from datetime import datetime
from typing import TYPE_CHECKING

import click

import jobctl
from jobctl.cli import options, output
from jobctl.core.units import counted

if TYPE_CHECKING:
    from jobctl.login.accounting.usage import Totals, Usage

_GAP = "  "
_ROOM_FOR_NAMES = 20


@click.command("usage")
@click.option(
    "--by",
    default="run",
    metavar="KEY",
    help="One row for each run (the default), name, sweep, user, account, partition, gpu_type, outcome or month.",
)
@click.option("--since", metavar="DATE|SPAN", help="From 2026-01 or 2026-01-31, say, or for the last 30d.")
@click.option("--until", metavar="DATE|SPAN", help="Up to the start of this month or day, which is left out.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@options.cluster
@options.as_json
def command(by: str, since: str | None, until: str | None, as_csv: bool, cluster: str | None, as_json: bool) -> None:
    """Total the GPU-hours, their price and what was wasted."""
    usage = jobctl.usage(by=by, since=since, until=until, cluster=cluster)
    if as_json:
        _print_json(usage)
    elif as_csv:
        _print_csv(usage)
    else:
        click.echo("\n".join([*_period(usage), *_table(usage), *_waste(usage)]))
    output.print_notes(_caveats(usage))


def _caveats(usage: "Usage") -> list[str]:
    notes = []
    if usage.source in output.SOURCES:
        notes.append(f"counted {output.SOURCES[usage.source]}")
    if usage.stale:
        notes.append("SLURM does not answer, so running jobs count up to when they were last seen")
    if usage.billing_hours is not None and usage.gpu_hours_without_billing:
        notes.append(f"SLURM gave no billing units for {output.hours(usage.gpu_hours_without_billing)} GPU-hours")
    if usage.cost and usage.gpu_hours_without_price:
        notes.append(f"the cost leaves out {output.hours(usage.gpu_hours_without_price)} GPU-hours that have no price")
    if usage.unread:
        notes.append(
            f"the totals leave out {counted(len(usage.unread), 'run')} that cannot be read; --json lists each\n"
            f"  {output.visible(usage.unread[0].reason)}"
        )
    return notes


def _print_json(usage: "Usage") -> None:
    """A line to each row: indenting 10,000 of them takes longer than counting them."""
    encode = json.JSONEncoder(default=vars).encode
    fields = [f"  {encode(name)}: {encode(value)}" for name, value in vars(usage).items() if name != "rows"]
    rows = ",".join(f"\n    {encode(row)}" for row in usage.rows)
    click.echo("{\n" + ",\n".join([*fields, f'  "rows": [{rows}\n  ]']) + "\n}")


def _print_csv(usage: "Usage") -> None:
    def as_text(cell: str) -> str:
        """A spreadsheet would run it as a formula."""
        cell = cell.encode(errors="backslashreplace").decode()
        return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    by_run, by_sweep, currencies = usage.by == "run", usage.by == "sweep", sorted(usage.cost)
    kinds = [name for name in vars(usage.wasted) if name not in ("total", "causes")]
    writer = csv.writer(sys.stdout)
    writer.writerow(
        [
            *(usage.by, "name" if by_run else "runs", "train_gpu_hours", "eval_gpu_hours", "gpu_hours", "source"),
            *("billing_hours", "wasted_gpu_hours", *(f"{kind}_gpu_hours" for kind in kinds)),
            *("gpu_hours_without_billing", "gpu_hours_without_price", *(["name"] if by_sweep else [])),
            *(f"cost_{currency}" if currency else "cost" for currency in currencies),
        ]
    )
    for row in usage.rows:
        used, name = row.gpu_hours, as_text(row.name or "")
        writer.writerow(
            [
                *(as_text(row.key), name if by_run else row.runs, used.train, used.eval, used.total, row.source),
                *(row.billing_hours, row.wasted.total, *(getattr(row.wasted, kind) for kind in kinds)),
                *(row.gpu_hours_without_billing, row.gpu_hours_without_price, *([name] if by_sweep else [])),
                *map(row.cost.get, currencies),
            ]
        )


def _period(usage: "Usage") -> list[str]:
    edges = [
        f"{word} {datetime.fromisoformat(edge).astimezone():%Y-%m-%d %H:%M %Z}"
        for word, edge in (("from", usage.since), ("until", usage.until))
        if edge
    ]
    return [" ".join(edges), ""] if edges else []


def _table(usage: "Usage") -> list[str]:
    lines: list[Totals] = [*usage.rows, usage]

    def hours(heading: str, values: list[float | None]) -> list[str]:
        return [heading, *("-" if value is None else output.hours(value) for value in values)]

    texts = [[usage.by.upper(), *(row.key or "-" for row in usage.rows), "total"]]
    if usage.by in ("run", "sweep"):
        texts.append(["NAME", *(row.name or "-" for row in usage.rows), ""])
    runs = [["RUNS", *(f"{line.runs:,}" for line in lines)]] if usage.by != "run" else []
    parts = [
        hours("TRAINING", [line.gpu_hours.train for line in lines]),
        hours("EVALUATION", [line.gpu_hours.eval for line in lines]),
    ]
    figures = [
        hours("GPU-HOURS", [line.gpu_hours.total for line in lines]),
        hours("WASTED", [line.wasted.total for line in lines]),
    ]
    if usage.billing_hours is not None:
        figures.append(hours("BILLING", [line.billing_hours for line in lines]))
    for currency in sorted(usage.cost):
        amounts = (f"{line.cost[currency]:,.2f}" if currency in line.cost else "-" for line in lines)
        figures.append([output.visible(currency) or "COST", *amounts])
    layout = _Layout(texts, [*runs, *parts, *figures])
    return (layout if layout.is_roomy else _Layout(texts, [*runs, *figures])).lines()


def _waste(usage: "Usage") -> list[str]:
    causes = usage.wasted.causes
    if not causes:
        return []
    texts = [["WASTED ON", *(each.kind.replace("_", " ") for each in causes)], ["CAUSE", *(c.cause for c in causes)]]
    figures = [
        ["GPU-HOURS", *(output.hours(each.gpu_hours) for each in causes)],
        ["OF ALL", *(f"{each.gpu_hours / usage.gpu_hours.total:.1%}" for each in causes)],
    ]
    return ["", *_Layout(texts, figures).lines()]


class _Layout:
    """Columns of text, the last of which folds to fit the screen, then of figures. rich is too slow for 10,000."""

    def __init__(self, texts: list[list[str]], figures: list[list[str]]) -> None:
        from rich.cells import cell_len

        self.texts, self.figures = [list(map(output.visible, column)) for column in texts], figures
        self.widths = [max(map(cell_len, column)) for column in self.texts]
        self.figure_widths = [max(map(len, column)) for column in figures]
        taken = sum(width + len(_GAP) for width in [*self.widths[:-1], *self.figure_widths])
        room = shutil.get_terminal_size().columns - taken
        self.is_roomy = room >= min(self.widths[-1], _ROOM_FOR_NAMES)
        self.widths[-1] = min(self.widths[-1], max(room, len("total")))

    def lines(self) -> list[str]:
        from rich.cells import cell_len, set_cell_size

        found, room = [], self.widths[-1]
        indent = " " * sum(width + len(_GAP) for width in self.widths[:-1])
        rows = zip(zip(*self.texts, strict=True), zip(*self.figures, strict=True), strict=True)
        for (*fixed, text), figures in rows:
            first, *rest = [text] if cell_len(text) <= room else _folded(text, room)
            cells = [*map(set_cell_size, [*fixed, first], self.widths), *map(str.rjust, figures, self.figure_widths)]
            found += [_GAP.join(cells), *(indent + piece for piece in rest)]
        return [click.style(found[0], bold=True), *found[1:]]


def _folded(text: str, width: int) -> list[str]:
    from rich.cells import cell_len

    pieces = [""]
    for character in text:
        if cell_len(pieces[-1] + character) > width:
            pieces.append("")
        pieces[-1] += character
    return pieces
