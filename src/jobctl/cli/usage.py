import csv
import sys

import click

import jobctl
from jobctl.cli import options, output


@click.command("usage")
@click.option(
    "--by", default="run", metavar="run|name|user|account|partition", help="One row for each; run by default."
)
@click.option("--since", metavar="DATE|SPAN", help="From 2026-01-31, say, or for the last 30d.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@options.cluster
@options.as_json
def command(by: str, since: str | None, as_csv: bool, cluster: str | None, as_json: bool) -> None:
    """Total the GPU-hours."""
    usage = jobctl.usage(by=by, since=since, cluster=cluster)
    if as_json:
        output.print_json(usage)
    elif as_csv:
        _print_csv(usage)
    else:
        _print_table(usage)
    if usage.source in output.SOURCES:
        output.print_notes([f"counted {output.SOURCES[usage.source]}"])
    if usage.stale:
        output.print_notes(["SLURM does not answer, so running jobs count up to when they were last seen"])


def _print_csv(usage: "jobctl.Usage") -> None:
    def as_text(cell: str) -> str:
        """A spreadsheet would run it as a formula."""
        return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    writer = csv.writer(sys.stdout)
    writer.writerow(
        [usage.by, "name" if usage.by == "run" else "runs", "train_gpu_hours", "eval_gpu_hours", "gpu_hours", "source"]
    )
    for row in usage.rows:
        cost = row.gpu_hours
        writer.writerow(
            [
                as_text(row.key),
                row.runs if row.name is None else as_text(row.name),
                cost.train,
                cost.eval,
                cost.total,
                row.source,
            ]
        )


def _print_table(usage: "jobctl.Usage") -> None:
    from jobctl.cli import tables

    lines = [(row.key or None, row.runs if row.name is None else row.name, row.gpu_hours) for row in usage.rows]
    rows = [
        (key, detail, *map(output.hours, (cost.train, cost.eval, cost.total)))
        for key, detail, cost in [*lines, ("total", "", usage.gpu_hours)]
    ]
    headings = (usage.by.upper(), "NAME" if usage.by == "run" else "RUNS>", "TRAINING>", "EVALUATION>", "GPU-HOURS>")
    tables.console().print(tables.table(headings, rows, wrapping=["NAME"]))
