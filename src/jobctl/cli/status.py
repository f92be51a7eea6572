from collections import Counter

import click

import jobctl
from jobctl.cli import options, output
from jobctl.core.units import counted, short_duration

_MOST_UNFOLDED = 16


@click.command("status")
@click.argument("runs", nargs=-1, metavar="[RUN]...", shell_complete=options.complete_run)
@click.option("--all", "everything", is_flag=True, help="Every run, other users' too.")
@options.cluster
@options.as_json
def command(runs: tuple[str, ...], everything: bool, cluster: str | None, as_json: bool) -> None:
    """List your active runs and the newest 20."""
    found = jobctl.status(runs, all=everything, cluster=cluster)
    if as_json:
        output.print_json({"runs": found})
    elif not found:
        output.message("No runs yet. Start one with `jobctl submit FILE`.")
    else:
        print_table(found, fold=not (runs or everything))


def print_table(found: "list[jobctl.RunStatus]", *, fold: bool = False) -> None:
    """With `fold`, a large sweep gets one line."""
    from jobctl.cli import tables

    sizes = Counter(run.group for run in found if run.group and fold)
    folded = {
        group: [run for run in found if run.group == group] for group, size in sizes.items() if size > _MOST_UNFOLDED
    }
    found = [run for run in found if run.group not in folded]
    rows = [
        (
            run.id,
            run.name,
            tables.state(run.state, "?" if run.stale else ""),
            run.job_id,
            f"{run.step}/{run.max_steps}" if run.max_steps else run.step,
            None if run.loss is None else f"{run.loss:.4g}",
            None if run.time_left_s is None else short_duration(run.time_left_s),
            output.hours(run.gpu_hours.total) + ("" if run.gpu_hours_source == "slurm" else "*"),
        )
        for run in found
    ]
    if rows:
        tables.console().print(
            tables.table(("RUN", "NAME", "STATE", "JOB", "STEP>", "LOSS>", "LEFT>", "GPU-H>"), rows, wrapping=["NAME"])
        )
    for group, runs in folded.items():
        output.say(f"{group}  a sweep: {output.tally(runs)}; see `jobctl status {group}`")
    remarks = [f"{run.id}  {output.visible(remark)}" for run in found for remark in _remarks(run)]
    if any(run.gpu_hours_source != "slurm" for run in found):
        remarks.append("* by jobctl's own clock, where SLURM has no record of the GPUs")
    if remarks:
        output.say("\n" + "\n".join(remarks), 13)


def _remarks(run: "jobctl.RunStatus") -> list[str]:
    remarks = []
    if run.reason:
        start = f"; expected to start {output.local_time(run.expected_start)}" if run.expected_start else ""
        remarks.append((f"{run.cause}: " if run.cause else "") + run.reason + start)
    if run.evaluations_left and run.state != "running":
        remarks.append(f"{counted(run.evaluations_left, 'evaluation')} to go")
    return [*remarks, *run.warnings]
