import time
from collections.abc import Iterator

import click

import jobctl
from jobctl.cli import options, output

_MOST_ROWS = 60  # of a screen; the curves and logs of further runs are not read


@click.command("watch")
@click.argument("runs", nargs=-1, metavar="[RUN|SWEEP]...", shell_complete=options.complete_run)
@click.option("--once", is_flag=True, help="Print the view once, and exit.")
@options.cluster
@options.as_json
def command(runs: tuple[str, ...], once: bool, cluster: str | None, as_json: bool) -> None:
    """Show runs live: progress, loss, evaluations, cost and log.

    Without a name it shows your active runs, or else your newest. It ends when they have.
    """
    once |= as_json
    frames = jobctl.watch(runs, in_full=None if once else _MOST_ROWS, cluster=cluster)
    first = next(frames)
    if as_json:
        output.print_json({"runs": first})
        return
    from jobctl.cli import live_view, tables

    console = tables.console()
    if once or all(run.settled for run in first):
        console.print(live_view.Screen(first))
    elif console.is_terminal and not console.is_dumb_terminal:
        live_view.keep_showing(console, first, frames)
    else:
        _report_changes(first, frames)


def _report_changes(first: "list[jobctl.Watched]", frames: "Iterator[list[jobctl.Watched]]") -> None:
    """For a pipe or a file: a line for each change of state, each tenth of a run, and each evaluation."""
    from jobctl.cli import live_view

    said: dict[tuple[str, object], object] = {}
    frame: list[jobctl.Watched] | None = first
    while frame is not None:
        for run in frame:
            for topic, gist, text in live_view.news(run):
                if gist is not None and gist != said.get((run.id, topic)):
                    output.echo(live_view.wrapped(f"{time.strftime('%H:%M:%S')}  {run.id}  {text}"))
                said[run.id, topic] = gist
        frame = next(frames, None)
