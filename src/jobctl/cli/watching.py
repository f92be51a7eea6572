"""The progress bar of `wait` and `--wait`, and what they print at the end."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import jobctl
from jobctl.cli import output
from jobctl.cli.compare import print_comparison
from jobctl.cli.show import print_summary
from jobctl.cli.status import print_table
from jobctl.core.units import counted, short_duration

if TYPE_CHECKING:
    from jobctl import Group, RunDetails, RunStatus, Submissions


def wait_for_run(run: str | None, cluster: str | None, timeout_s: float | None = None) -> "RunDetails":
    with progress() as update:
        return jobctl.wait(run, timeout_s=timeout_s, on_update=update, cluster=cluster)


@contextlib.contextmanager
def progress(*, outlives_interrupt: bool = True) -> "Iterator[Callable[[RunStatus], None]]":
    """Shows a run's progress, and yields the function that updates it."""
    from rich.console import Console  # slow to import
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    last_milestone = None
    run_id = None

    def update(status: "RunStatus") -> None:
        nonlocal last_milestone, run_id
        run_id = status.id
        detail = _detail(status)
        bar.update(task, description=status.state, completed=status.step or 0, total=status.max_steps, detail=detail)
        milestone = _milestone(status)
        if not console.is_terminal and milestone != last_milestone and not status.settled:
            output.message(f"{status.state}  {detail}".rstrip())
        last_milestone = milestone

    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    try:
        try:
            bar.start()  # under `with`, a Ctrl-C during the first frame would leave the cursor hidden
            task = bar.add_task("", total=None, detail="")
            yield update
        finally:
            bar.stop()
    except KeyboardInterrupt:
        if run_id and outlives_interrupt:
            output.message(f"Stopped watching. The run goes on: `jobctl wait {run_id}`, `jobctl cancel {run_id}`.")
        raise


def conclude(details: "RunDetails", as_json: bool, json_value: object = None) -> None:
    """Prints how the run ended, and exits 1 unless it completed."""
    if as_json:
        output.print_json(json_value or details)
    else:
        print_summary(details)
    if details.state != "completed":
        raise SystemExit(1)


def conclude_group(
    group: "Group", cluster: str | None, timeout_s: float | None, as_json: bool, submitted: "Submissions | None" = None
) -> None:
    """Waits for the group and prints how it ended. Exits 1 unless each run completed, or was stopped by halving."""
    runs = _wait_for_group(group, cluster, timeout_s)
    if as_json:
        notes = {run.id: run.notes for run in submitted or []}
        runs_with_notes = [dataclasses.asdict(run) | {"notes": notes.get(run.id, [])} for run in runs]
        output.print_json({"runs": runs_with_notes, "group": group})
    elif group.kind == "sweep":
        print_comparison(jobctl.compare(group.id, cluster=cluster))
    else:
        print_table(runs)
    if not all(run.state == "completed" or run.cause == "halving" for run in runs):
        raise SystemExit(1)


def _wait_for_group(group: "Group", cluster: str | None, timeout_s: float | None) -> "list[RunStatus]":
    last_tally = ""

    def update(runs: "list[RunStatus]") -> None:
        nonlocal last_tally
        tally = output.tally(runs)
        if tally != last_tally:
            output.message(tally)
        last_tally = tally

    try:
        return jobctl.wait_all(group.id, timeout_s=timeout_s, on_update=update, cluster=cluster)
    except KeyboardInterrupt:
        output.message(f"Stopped watching. It goes on: `jobctl wait {group.id}`, `jobctl cancel {group.id}`.")
        raise


class _Milestone(NamedTuple):
    """The parts of a status whose change is worth a line in a pipe or a file."""

    state: str
    reason: str | None
    starting: str | None
    tenth: int | None  # of the run
    stale: bool
    evaluations_left: int  # once training is no longer running


def _milestone(status: "RunStatus") -> _Milestone:
    if status.step is None:
        tenth = None
    elif status.max_steps:
        tenth = 10 * status.step // status.max_steps
    else:
        tenth = 0
    evaluations_left = 0 if status.state == "running" else status.evaluations_left
    return _Milestone(status.state, status.reason, status.starting, tenth, status.stale, evaluations_left)


def _detail(status: "RunStatus") -> str:
    parts = []
    if status.step is not None:
        parts.append(f"step {output.steps(status)}")
    if status.loss is not None:
        parts.append(f"loss {output.figure(status.loss)}")
    if status.time_left_s:
        parts.append(f"{short_duration(status.time_left_s)} left")
    if status.evaluations_left:
        parts.append(f"{counted(status.evaluations_left, 'evaluation')} to go")
    if status.state == "pending" and status.reason:
        parts.append(status.reason)
    if status.starting:
        parts.append(status.starting)
    if status.stale:
        parts.append("(SLURM does not answer)")
    return "  ".join(parts)
