import itertools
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
    once = once or as_json
    frames = jobctl.watch(runs, in_full=None if once else _MOST_ROWS, cluster=cluster)
    first = next(frames)
    if as_json:
        output.print_json({"runs": first})
        return
    from jobctl.cli import live_view, tables  # rich and plotille are slow to import

    console = tables.console()
    if once or all(run.settled for run in first):
        console.print(live_view.Screen(first))
    elif console.is_terminal and not console.is_dumb_terminal:
        live_view.keep_showing(console, first, frames)
    else:
        _report_changes(first, frames)


def _report_changes(first: "list[jobctl.Watched]", frames: "Iterator[list[jobctl.Watched]]") -> None:
    """Prints a line for each change of state, each tenth of a run and each evaluation, for a pipe or a file."""
    from jobctl.cli import live_view

    last_gists: dict[tuple[str, object], object] = {}
    for frame in itertools.chain([first], frames):
        for run in frame:
            for news in live_view.news(run):
                if news.gist is not None and news.gist != last_gists.get((run.id, news.topic)):
                    output.echo(live_view.wrapped(f"{time.strftime('%H:%M:%S')}  {run.id}  {news.line}"))
                last_gists[run.id, news.topic] = news.gist
