import csv
import shlex
import sys
from datetime import datetime
from typing import TYPE_CHECKING

import click

import jobctl
from jobctl.cli import options, output
from jobctl.cli.figures import Layout, csv_text, period_lines, print_json
from jobctl.core.units import counted

if TYPE_CHECKING:
    from jobctl.login.accounting.grant import Balance
    from jobctl.login.accounting.outside import Outside
    from jobctl.login.accounting.usage import Totals, Usage


@click.command("usage")
@click.option(
    "--by",
    default="run",
    metavar="KEY",
    help="One row for each run (the default), name, sweep, tag, user, account, partition, gpu_type, outcome or month.",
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
        print_json(usage)
    elif as_csv:
        _print_csv(usage)
    else:
        click.echo("\n".join([*period_lines(usage.since, usage.until), *_table(usage), *_waste(usage)]))
        _print_whole_bill(usage)
    output.print_notes(_caveats(usage))


def _print_whole_bill(usage: "Usage") -> None:
    lines = []
    if usage.energy:
        lines.append(f"Energy of the GPUs: {usage.energy}.")
    if usage.outside and usage.outside.jobs:
        lines.append(_outside(usage.outside))
    if usage.grant:
        lines.append(_grant(usage.grant))
    if lines:
        output.say("\n" + "\n".join(lines))


def _outside(outside: "Outside") -> str:
    if outside.accounts:
        whose = f"on the account {outside.accounts[0]}"
        command = f"jobctl audit --account {shlex.quote(outside.accounts[0])}"
    else:
        whose = f"of {', '.join(outside.users)}"
        command = f"jobctl audit --user {shlex.quote(','.join(outside.users))}"
    return (
        f"Outside jobctl: {output.hours(outside.gpu_hours)} GPU-hours more, in {counted(outside.jobs, 'job')} {whose} "
        f"since {_date(outside.since)}. `{command} --since {_date(outside.since)}` explains them."
    )


def _grant(grant: "Balance") -> str:
    size = f"{grant.gpu_hours:,.10g} GPU-hours"
    if grant.left_gpu_hours <= 0:
        return f"Grant: nothing is left of {size}, since {output.hours(grant.spent_gpu_hours)} have been spent."
    left = f"Grant: {output.hours(grant.left_gpu_hours)} of {size} are left."
    pace = f"At the present pace of {output.hours(grant.gpu_hours_per_day)} a day"
    if grant.runs_out_at:
        return f"{left} {pace}, it runs out on {_date(grant.runs_out_at)}."
    if grant.gpu_hours_per_day:
        return f"{left} {pace}, it lasts over ten years."
    return f"{left} Nothing has been spent lately."


def _date(iso: str | None) -> str:
    if iso is None:
        return "the start"
    return f"{datetime.fromisoformat(iso).astimezone():%Y-%m-%d}"


def _caveats(usage: "Usage") -> list[str]:
    notes = []
    if usage.source in output.HOURS_SOURCES:
        notes.append(f"counted {output.HOURS_SOURCES[usage.source]}")
    if usage.stale:
        notes.append("SLURM does not answer, so running jobs count up to when they were last seen")
    if usage.by == "tag" and sum(row.runs for row in usage.rows) > usage.runs:
        notes.append("a run with several tags counts in the row of each, and once in the total")
    if usage.no_outside:
        notes.append(f"the jobs outside jobctl are not counted: {output.visible(usage.no_outside)}")
    if usage.outside and usage.outside.stale:
        notes.append("sacct does not answer, so the jobs outside jobctl count as they were last seen")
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


def _print_csv(usage: "Usage") -> None:
    currencies = sorted(usage.cost)
    waste_kinds = [name for name in vars(usage.wasted) if name not in ("total", "causes")]
    headings = [usage.by, "name" if usage.by == "run" else "runs"]
    headings += ["train_gpu_hours", "eval_gpu_hours", "gpu_hours", "source", "billing_hours", "wasted_gpu_hours"]
    headings += [f"{kind}_gpu_hours" for kind in waste_kinds]
    headings += ["gpu_hours_without_billing", "gpu_hours_without_price"]
    if usage.by == "sweep":
        headings.append("name")
    headings += [f"cost_{currency}" if currency else "cost" for currency in currencies]
    writer = csv.writer(sys.stdout)
    writer.writerow(headings)

    for row in usage.rows:
        name = csv_text(row.name or "")
        cells: list[object] = [csv_text(row.key), name if usage.by == "run" else row.runs]
        cells += [row.gpu_hours.train, row.gpu_hours.eval, row.gpu_hours.total, row.source]
        cells += [row.billing_hours, row.wasted.total]
        cells += [getattr(row.wasted, kind) for kind in waste_kinds]
        cells += [row.gpu_hours_without_billing, row.gpu_hours_without_price]
        if usage.by == "sweep":
            cells.append(name)
        cells += [row.cost.get(currency) for currency in currencies]
        writer.writerow(cells)


def _table(usage: "Usage") -> list[str]:
    rows: list[Totals] = [*usage.rows, usage]
    texts = [[usage.by.upper(), *(row.key or "-" for row in usage.rows), "total"]]
    if usage.by in ("run", "sweep"):
        texts.append(["NAME", *(row.name or "-" for row in usage.rows), ""])
    counts = []
    if usage.by != "run":
        counts.append(["RUNS", *(f"{row.runs:,}" for row in rows)])
    parts = [
        ["TRAINING", *(output.hours(row.gpu_hours.train) for row in rows)],
        ["EVALUATION", *(output.hours(row.gpu_hours.eval) for row in rows)],
    ]
    figures = [
        ["GPU-HOURS", *(output.hours(row.gpu_hours.total) for row in rows)],
        ["WASTED", *(output.hours(row.wasted.total) for row in rows)],
    ]
    if usage.billing_hours is not None:
        figures.append(["BILLING", *(_billing_hours(row) for row in rows)])
    for currency in sorted(usage.cost):
        figures.append([output.visible(currency) or "COST", *(_cost(row, currency) for row in rows)])

    layout = Layout(texts, [*counts, *parts, *figures])
    if not layout.has_room_for_names:
        layout = Layout(texts, [*counts, *figures])
    return layout.lines()


def _billing_hours(row: "Totals") -> str:
    if row.billing_hours is None:
        return "-"
    return output.hours(row.billing_hours)


def _cost(row: "Totals", currency: str) -> str:
    if currency not in row.cost:
        return "-"
    return f"{row.cost[currency]:,.2f}"


def _waste(usage: "Usage") -> list[str]:
    wastes = usage.wasted.causes
    if not wastes:
        return []
    texts = [
        ["WASTED ON", *(waste.kind.replace("_", " ") for waste in wastes)],
        ["CAUSE", *(waste.cause for waste in wastes)],
    ]
    figures = [
        ["GPU-HOURS", *(output.hours(waste.gpu_hours) for waste in wastes)],
        ["OF ALL", *(f"{waste.gpu_hours / usage.gpu_hours.total:.1%}" for waste in wastes)],
    ]
    return ["", *Layout(texts, figures).lines()]
