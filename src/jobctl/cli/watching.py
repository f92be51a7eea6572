"""The progress bar of `wait` and `--wait`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jobctl
from jobctl.cli import output
from jobctl.core.units import counted, short_duration

if TYPE_CHECKING:
    from jobctl import Group, RunDetails, RunStatus, Submissions, Submitted

_MOST_NOTES = 20


def watch(run: str | None, cluster: str | None, timeout_s: float | None = None) -> "RunDetails":
    with progress() as update:
        return jobctl.wait(run, timeout_s=timeout_s, on_update=update, cluster=cluster)


@contextlib.contextmanager
def progress(*, goes_on: bool = True) -> "Iterator[Callable[[RunStatus], None]]":
    """`goes_on` says that the run outlives a Ctrl-C."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    last: tuple[object, ...] = ()
    watched = None

    def update(status: "RunStatus") -> None:
        nonlocal last, watched
        watched = status.id
        bar.update(
            task, description=status.state, completed=status.step or 0, total=status.max_steps, detail=_detail(status)
        )
        # In a pipe or a file: a line for each change, and for each tenth of the run.
        tenth = None if status.step is None else 10 * status.step // (status.max_steps or 10**9)
        stage = (
            status.state,
            status.reason,
            tenth,
            status.stale,
            status.state != "running" and status.evaluations_left,
        )
        if not console.is_terminal and stage != last and not status.settled:
            output.message(f"{status.state}  {_detail(status)}".rstrip())
        last = stage

    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    try:
        try:
            bar.start()  # under `with`, a Ctrl-C during the first frame would leave the cursor hidden
            task = bar.add_task("", total=None, detail="")
            yield update
        finally:
            bar.stop()
    except KeyboardInterrupt:
        if watched and goes_on:
            output.message(f"Stopped watching. The run goes on: `jobctl wait {watched}`, `jobctl cancel {watched}`.")
        raise


def conclude(details: "RunDetails", as_json: bool, json_value: object = None) -> None:
    """Prints how the run ended, and exits 1 unless it completed."""
    if as_json:
        output.print_json(json_value or details)
    else:
        from jobctl.cli.show import print_summary

        print_summary(details)
    if details.state != "completed":
        raise SystemExit(1)


def announce(runs: "list[Submitted]", *, wait: bool, as_json: bool) -> None:
    (run,) = runs
    output.print_notes(run.notes)
    where = f"as job {run.job_id}" if run.job_id else "on this machine"
    if not as_json:
        output.say(f"Submitted {output.visible(run.name)} {where}: run {run.id}")
    if wait:
        details = watch(run.dir, None)
        conclude(details, as_json, {"runs": [vars(run) | {"state": details.state}]})
    elif as_json:
        output.print_json({"runs": runs})
    else:
        output.message(f"Follow it with `jobctl watch` or `jobctl logs -f {run.id}`.")


def announce_group(runs: "Submissions", cluster: str | None, *, wait: bool, as_json: bool) -> None:
    group = runs.group
    assert group is not None
    output.print_notes(runs.notes[:_MOST_NOTES])
    if not as_json:
        job_ids = list(dict.fromkeys(run.job_id.partition("_")[0] for run in runs if run.job_id))
        where = f" as {'job' if len(job_ids) == 1 else 'jobs'} {', '.join(job_ids)}" if job_ids else ""
        started = counted(len(runs), "stage" if group.kind == "pipeline" else "run")
        output.say(f"Submitted {started} of {output.visible(group.name)}{where}: {group.kind} {group.id}")
    if wait:
        conclude_group(group, cluster, None, as_json, runs)
    elif as_json:
        output.print_json({"runs": runs, "group": group, "notes": runs.notes})
    else:
        output.message(f"Follow it with `jobctl watch {group.id}` or `jobctl compare {group.id}`.")


def conclude_group(
    group: "Group", cluster: str | None, timeout_s: float | None, as_json: bool, submitted: "Submissions | None" = None
) -> None:
    """Waits for it. Exits 1 unless each run completed, or was stopped by halving."""
    said = [""]

    def update(runs: "list[RunStatus]") -> None:
        if (line := output.tally(runs)) != said[0]:
            output.message(line)
        said[0] = line

    try:
        runs = jobctl.wait_all(group.id, timeout_s=timeout_s, on_update=update, cluster=cluster)
    except KeyboardInterrupt:
        output.message(f"Stopped watching. It goes on: `jobctl wait {group.id}`, `jobctl cancel {group.id}`.")
        raise
    if as_json:
        notes = {run.id: run.notes for run in submitted or []}
        output.print_json(
            {"runs": [dataclasses.asdict(run) | {"notes": notes.get(run.id, [])} for run in runs], "group": group}
        )
    elif group.kind == "sweep":
        from jobctl.cli.compare import print_comparison

        print_comparison(jobctl.compare(group.id, cluster=cluster))
    else:
        from jobctl.cli.status import print_table

        print_table(runs)
    if not all(run.state == "completed" or run.cause == "halving" for run in runs):
        raise SystemExit(1)


def _detail(status: "RunStatus") -> str:
    parts = []
    if status.step is not None:
        parts.append(f"step {status.step}" + (f"/{status.max_steps}" if status.max_steps else ""))
    if status.loss is not None:
        parts.append(f"loss {status.loss:.4g}")
    if status.time_left_s:
        parts.append(f"{short_duration(status.time_left_s)} left")
    if status.evaluations_left:
        parts.append(f"{counted(status.evaluations_left, 'evaluation')} to go")
    if status.state == "pending" and status.reason:
        parts.append(status.reason)
    if status.stale:
        parts.append("(SLURM does not answer)")
    return "  ".join(parts)
