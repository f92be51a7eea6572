from datetime import datetime, timedelta

import click

import jobctl
from jobctl.cli import options, output
from jobctl.core.units import counted, short_duration

_MOST_UNFOLDED = 16
_ROOM_FOR_NAMES = 14
_LATELY = timedelta(days=300)


@click.command("status")
@click.argument("runs", nargs=-1, metavar="[RUN]...", shell_complete=options.complete_run)
@click.option("--all", "everything", is_flag=True, help="Every run, other users' too.")
@click.option("--state", "states", multiple=True, metavar="STATE", help="Only runs in this state, or in one of these.")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only runs with this tag, or with all of these.")
@click.option("--name", metavar="TEXT", help="Only runs whose name holds this, or fits a pattern with *.")
@click.option("--model", metavar="TEXT", help="The same for the name of the run's model.")
@click.option("--since", metavar="DATE|SPAN", help="Only runs submitted since 2026-01-31, say, or in the last 7d.")
@options.cluster
@options.as_json
def command(
    runs: tuple[str, ...],
    everything: bool,
    states: tuple[str, ...],
    tags: tuple[str, ...],
    name: str | None,
    model: str | None,
    since: str | None,
    cluster: str | None,
    as_json: bool,
) -> None:
    """List your active runs and the newest 20, or all that pass a filter."""
    statuses = jobctl.status(
        runs, all=everything, state=states, tag=tags, name=name, model=model, since=since, cluster=cluster
    )
    is_filtered = any([states, tags, name, model, since])
    if as_json:
        output.print_json({"runs": statuses})
    elif statuses:
        print_table(statuses, fold=not (runs or everything or is_filtered))
    elif is_filtered:
        output.message("No run passes these filters.")
    else:
        output.message("No runs yet. Start one with `jobctl submit FILE`.")


def print_table(runs: "list[jobctl.RunStatus]", *, fold: bool = False) -> None:
    """Prints a row for each run, and remarks below. With `fold`, a large sweep gets one line."""
    folded_sweeps = _large_sweeps(runs) if fold else {}
    listed = [run for run in runs if run.group not in folded_sweeps]
    if listed:
        _print_rows(listed)
    for sweep, members in folded_sweeps.items():
        output.say(f"{sweep}  a sweep: {output.tally(members)}; see `jobctl status {sweep}`")

    remarks = []
    for run in listed:
        remarks += [f"{run.id}  {output.visible(remark)}" for remark in _remarks(run)]
    if any(run.gpu_hours_source != "slurm" for run in listed):
        remarks.append("* by jobctl's own clock, where SLURM has no record of the GPUs")
    if remarks:
        output.say("\n" + "\n".join(remarks), 13)


def _large_sweeps(runs: "list[jobctl.RunStatus]") -> "dict[str, list[jobctl.RunStatus]]":
    groups: dict[str, list[jobctl.RunStatus]] = {}
    for run in runs:
        if run.group:
            groups.setdefault(run.group, []).append(run)
    return {group: members for group, members in groups.items() if len(members) > _MOST_UNFOLDED}


def _print_rows(runs: "list[jobctl.RunStatus]") -> None:
    from jobctl.cli import tables  # rich is slow to import

    columns: dict[str, list[object]] = {
        "RUN": [run.id for run in runs],
        "NAME": [" #".join([run.name, *run.tags]) for run in runs],
        "DATE": [_date(run.created_at) for run in runs],
        "STATE": [tables.state(run.state, stale=run.stale) for run in runs],
        "JOB": [run.job_id for run in runs],
        "STEP>": [output.steps(run) for run in runs],
        "LOSS>": [output.figure(run.loss) for run in runs],
        "LEFT>": [_time_left(run) for run in runs],
        "GPU-H>": [_gpu_hours(run) for run in runs],
    }
    if not tables.fits(columns, {}):
        columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    for heading in ("JOB", "LOSS>"):
        if not tables.fits(columns, {"NAME": _ROOM_FOR_NAMES}):
            columns.pop(heading, None)
    tables.console().print(tables.table(list(columns), zip(*columns.values(), strict=True), wrapping=["NAME"]))


def _date(iso: str | None) -> str | None:
    """The time for today, and the year only for long ago."""
    if iso is None:
        return None
    moment = datetime.fromisoformat(iso).astimezone()
    now = datetime.now().astimezone()
    if moment.date() == now.date():
        return f"{moment:%H:%M}"
    if now - moment < _LATELY:
        return f"{moment:%b %d}"
    return f"{moment:%Y-%m-%d}"


def _time_left(run: "jobctl.RunStatus") -> str | None:
    if run.time_left_s is None:
        return None
    return short_duration(run.time_left_s)


def _gpu_hours(run: "jobctl.RunStatus") -> str:
    if run.gpu_hours_source == "slurm":
        return output.hours(run.gpu_hours.total)
    return f"{output.hours(run.gpu_hours.total)}*"


def _remarks(run: "jobctl.RunStatus") -> list[str]:
    remarks = []
    if run.reason:
        reason = output.cause_and_reason(run)
        if run.expected_start:
            reason += f"; expected to start {output.local_time(run.expected_start)}"
        remarks.append(reason)
    if run.evaluations_left and run.state != "running":
        remarks.append(f"{counted(run.evaluations_left, 'evaluation')} to go")
    if run.starting:
        remarks.append(run.starting)
    if run.not_attached:
        remarks.append(f"not attached: {run.not_attached}")
    if run.note:
        remarks.append(f"note: {run.note}")
    return [*remarks, *run.warnings]
