import csv
import dataclasses
import sys
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

import click

import jobctl
from jobctl.cli import options, output
from jobctl.cli.figures import Layout, csv_text, period_lines, print_json
from jobctl.core.store.run import current_user
from jobctl.core.units import counted

if TYPE_CHECKING:
    from jobctl import Audit

_LABELS = {"time": "time limits", "cpus": "CPUs", "memory": "memory at its peak", "gpus": "GPUs at their peak"}
_LOG_PROBLEMS = {
    "not_found": "was not found",
    "unreadable": "cannot be read",
    "overwritten": "has been written to since, perhaps by another job",
}


@click.command("audit")
@click.option("--user", metavar="NAME", help="This user's jobs, in place of yours.")
@click.option("--account", metavar="NAME", help="Everyone's jobs on this account.")
@click.option("--since", metavar="DATE|SPAN", help="From 2026-01 or 2026-01-31, say. By default, 30 days count.")
@click.option("--until", metavar="DATE|SPAN", help="Up to the start of this month or day, which is left out.")
@click.option(
    "--by",
    default="cause",
    metavar="KEY",
    help="One row for each cause (the default), outcome, job, name, user, account, partition, gpu_type or month.",
)
@click.option("--no-logs", is_flag=True, help="Do not read the logs of the jobs that failed.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the rows as CSV.")
@options.cluster
@options.as_json
def command(
    user: str | None,
    account: str | None,
    since: str | None,
    until: str | None,
    by: str,
    no_logs: bool,
    as_csv: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Say where the GPU-hours of any SLURM jobs went, and what would save most."""
    audit = jobctl.audit(user=user, account=account, since=since, until=until, by=by, logs=not no_logs, cluster=cluster)
    output.print_notes(_caveats(audit))  # first, so that the changes stay on the screen
    if as_json:
        print_json(audit)
    elif as_csv:
        _print_csv(audit)
    else:
        _print_report(audit)


def _caveats(audit: "Audit") -> list[str]:
    notes = []
    if audit.jobs_without_gpus and not audit.jobs:
        notes.append(
            f"SLURM recorded no GPUs for any of {counted(audit.jobs_without_gpus, 'job')}. If they had some, "
            "ask your administrators to add gres/gpu to AccountingStorageTRES"
        )
    if not audit.users and {job.user for job in audit.jobs} == {current_user()}:
        notes.append("sacct shows only your own jobs. Some clusters show the others only to an account's coordinators")
    problems = Counter(job.log_problem for job in audit.jobs)
    for problem, words in _LOG_PROBLEMS.items():
        if problems[problem]:
            notes.append(f"for {counted(problems[problem], 'job')}, the log {words}; `--by job` shows which")
    return notes


def _print_report(audit: "Audit") -> None:
    whose = []
    if audit.users:
        whose.append(f"of {', '.join(audit.users)}")
    if audit.accounts:
        whose.append(f"on the account {', '.join(audit.accounts)}")
    period = period_lines(audit.since, audit.until)[0]
    output.say(f"{counted(len(audit.jobs), 'job')} with GPUs {' '.join(whose)}, {period}")
    if not audit.jobs:
        output.say("To look further back or at other jobs, use --since, --user or --account.")
        return
    click.echo("\n".join(["", *_table(audit), *_unused(audit)]))
    _print_changes(audit)


def _table(audit: "Audit") -> list[str]:
    if audit.by == "job":
        return _table_of_jobs(audit)
    if audit.by == "cause":
        return _table_of_causes(audit)
    texts = [[audit.by.upper(), *(row.key or "-" for row in audit.rows), "total"]]
    figures = [
        ["JOBS", *(f"{row.jobs:,}" for row in audit.rows), f"{len(audit.jobs):,}"],
        *_hours_and_shares([row.gpu_hours for row in audit.rows], audit),
        ["LOST", *(output.hours(row.lost_gpu_hours) for row in audit.rows), output.hours(audit.lost_gpu_hours)],
    ]
    return Layout(texts, figures).lines()


def _table_of_causes(audit: "Audit") -> list[str]:
    by_outcome: dict[str, float] = defaultdict(float)
    for cause in audit.causes:
        by_outcome[cause.outcome] += cause.gpu_hours
    causes = sorted(audit.causes, key=lambda cause: (-by_outcome[cause.outcome], cause.outcome))
    texts = [
        ["OUTCOME", *(cause.outcome.replace("_", " ") for cause in causes), "total"],
        ["CAUSE", *(cause.cause if cause.cause != cause.outcome else "" for cause in causes), ""],
    ]
    figures = [
        ["JOBS", *(f"{cause.jobs:,}" for cause in causes), f"{len(audit.jobs):,}"],
        *_hours_and_shares([cause.gpu_hours for cause in causes], audit),
    ]
    return Layout(texts, figures).lines()


def _table_of_jobs(audit: "Audit") -> list[str]:
    causes = []
    for job in audit.jobs:
        cause = job.cause or ""
        if job.log_problem in _LOG_PROBLEMS:
            cause += " (no log)"
        causes.append(cause)
    texts = [
        ["JOB", *(job.job_id for job in audit.jobs), "total"],
        ["STATE", *(job.state for job in audit.jobs), ""],
        ["CAUSE", *causes, ""],
        ["NAME", *(job.name for job in audit.jobs), ""],
    ]
    gpu_hours = ["GPU-HOURS", *(output.hours(job.gpu_hours) for job in audit.jobs), output.hours(audit.gpu_hours)]
    return Layout(texts, [gpu_hours]).lines()


def _hours_and_shares(parts: list[float], audit: "Audit") -> list[list[str]]:
    all_gpu_hours = [*parts, audit.gpu_hours]
    return [
        ["GPU-HOURS", *map(output.hours, all_gpu_hours)],
        ["OF ALL", *(_percent(gpu_hours, audit.gpu_hours) for gpu_hours in all_gpu_hours)],
    ]


def _percent(part: float, whole: float) -> str:
    if not whole:
        return "-"
    return f"{part / whole:.1%}"


def _unused(audit: "Audit") -> list[str]:
    requests = audit.unused
    if not requests:
        return []
    texts = [
        ["OF COMPLETED JOBS", *(_LABELS[request.resource] for request in requests)],
        ["IN", *(request.unit for request in requests)],
    ]
    figures = [
        ["JOBS", *(f"{request.jobs:,}" for request in requests)],
        ["ASKED FOR", *(output.hours(request.asked) for request in requests)],
        ["USED", *(output.hours(request.used) for request in requests)],
        ["UNUSED", *(_percent(request.asked - request.used, request.asked) for request in requests)],
    ]
    return ["", *Layout(texts, figures).lines()]


def _print_changes(audit: "Audit") -> None:
    if not audit.changes:
        output.say("\nNo GPU-hours were lost that SLURM's records can show.")
        return
    click.secho("\nWhat would save the most", bold=True)
    for number, change in enumerate(audit.changes, 1):
        hours = output.hours(change.gpu_hours)
        output.say(f"{number}. {change.cause}: up to {hours} GPU-hours, in {counted(change.jobs, 'job')}")
        output.say(f"   What to do: {change.advice}.", 3)
        if change.commands:
            output.say(f"   Start with job {change.job_id}, which lost the most:")
        else:
            output.say(f"   Job {change.job_id} lost the most.")
        for line in change.commands:
            output.echo(f"     {output.visible(line)}")
        for remark in change.remarks:
            output.say(f"   {remark}", 3)


def _print_csv(audit: "Audit") -> None:
    writer = csv.writer(sys.stdout)
    if audit.by == "job":
        from jobctl.login.accounting.audit import AuditedJob  # which `--help` does without

        names = [field.name for field in dataclasses.fields(AuditedJob)]
        writer.writerow(names)
        writer.writerows([_csv_cell(getattr(job, name)) for name in names] for job in audit.jobs)
    elif audit.by == "cause":
        writer.writerow(["cause", "outcome", "jobs", "gpu_hours", "advice"])
        for cause in audit.causes:
            writer.writerow(map(_csv_cell, [cause.cause, cause.outcome, cause.jobs, cause.gpu_hours, cause.advice]))
    else:
        writer.writerow([audit.by, "jobs", "gpu_hours", "lost_gpu_hours"])
        writer.writerows([csv_text(row.key), row.jobs, row.gpu_hours, row.lost_gpu_hours] for row in audit.rows)


def _csv_cell(value: object) -> object:
    if isinstance(value, str):
        return csv_text(value)
    return value
