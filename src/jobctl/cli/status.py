import click

import jobctl
from jobctl.cli import options, output
from jobctl.core.units import counted, short_duration

_MOST_UNFOLDED = 16
_HEADINGS = ("RUN", "NAME", "STATE", "JOB", "STEP>", "LOSS>", "LEFT>", "GPU-H>")


@click.command("status")
@click.argument("runs", nargs=-1, metavar="[RUN]...", shell_complete=options.complete_run)
@click.option("--all", "everything", is_flag=True, help="Every run, other users' too.")
@options.cluster
@options.as_json
def command(runs: tuple[str, ...], everything: bool, cluster: str | None, as_json: bool) -> None:
    """List your active runs and the newest 20."""
    statuses = jobctl.status(runs, all=everything, cluster=cluster)
    if as_json:
        output.print_json({"runs": statuses})
    elif not statuses:
        output.message("No runs yet. Start one with `jobctl submit FILE`.")
    else:
        print_table(statuses, fold=not (runs or everything))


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

    rows = []
    for run in runs:
        state = tables.state(run.state, stale=run.stale)
        time_left = None
        if run.time_left_s is not None:
            time_left = short_duration(run.time_left_s)
        gpu_hours = output.hours(run.gpu_hours.total)
        if run.gpu_hours_source != "slurm":
            gpu_hours += "*"
        loss = output.figure(run.loss)
        rows.append((run.id, run.name, state, run.job_id, output.steps(run), loss, time_left, gpu_hours))
    tables.console().print(tables.table(_HEADINGS, rows, wrapping=["NAME"]))


def _remarks(run: "jobctl.RunStatus") -> list[str]:
    remarks = []
    if run.reason:
        reason = output.cause_and_reason(run)
        if run.expected_start:
            reason += f"; expected to start {output.local_time(run.expected_start)}"
        remarks.append(reason)
    if run.evaluations_left and run.state != "running":
        remarks.append(f"{counted(run.evaluations_left, 'evaluation')} to go")
    if run.not_attached:
        remarks.append(f"not attached: {run.not_attached}")
    return [*remarks, *run.warnings]
