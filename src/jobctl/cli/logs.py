import shutil
import sys
import time

import click

import jobctl
from jobctl.cli import options, output

_BAR_IN_A_PIPE_EVERY_S = 60


@click.command("logs")
@options.run
@click.option("-f", "--follow", is_flag=True, help="Keep printing, across restarts, until the work has ended.")
@click.option("-n", "--lines", type=click.IntRange(min=0), metavar="N", help="Only the last N lines of a rank.")
@click.option("--rank", type=click.IntRange(min=0), default=0, metavar="R", help="The rank to show; 0 by default.")
@click.option("-a", "--all-ranks", is_flag=True, help="Every rank, with a line that several printed shown once.")
@click.option("--eval", "eval_step", type=int, metavar="STEP", help="The evaluation of this step.")
@click.option("--job", is_flag=True, help="The batch script's own output.")
@click.option("--raw", is_flag=True, help="As it was written, with colours and every state of a progress bar.")
@options.cluster
@options.as_json
def command(
    run: str | None,
    follow: bool,
    lines: int | None,
    rank: int,
    all_ranks: bool,
    eval_step: int | None,
    job: bool,
    raw: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Print a run's output. The supervisor's remarks go to stderr."""
    bar = _UnfinishedBar()
    pieces = jobctl.logs(
        run,
        follow=follow,
        lines=lines,
        rank=rank,
        all_ranks=all_ranks,
        eval_step=eval_step,
        job=job,
        raw=raw,
        on_unfinished=None if as_json else bar.show,
        cluster=cluster,
    )
    if as_json:
        text = "".join(piece.text for piece in pieces if not piece.from_supervisor)
        output.print_json({"lines": text.splitlines()})
        return
    for piece in pieces:
        bar.wipe()
        click.echo(piece.text, nl=False, err=piece.from_supervisor, color=raw)


class _UnfinishedBar:
    """A progress bar that is still being drawn: in place on a terminal, and else now and then on stderr."""

    def __init__(self) -> None:
        self._drawn = False
        self._last_printed = ""
        self._printed_at = time.monotonic()

    def show(self, line: str) -> None:
        line = output.visible(click.unstyle(line).expandtabs())
        if sys.stdout.isatty():
            from rich.cells import set_cell_size  # slow to import

            self.wipe()
            click.echo(set_cell_size(line, shutil.get_terminal_size().columns - 1).rstrip(), nl=False)
            self._drawn = True
        elif line != self._last_printed and time.monotonic() - self._printed_at >= _BAR_IN_A_PIPE_EVERY_S:
            output.message(line)
            self._last_printed = line
            self._printed_at = time.monotonic()

    def wipe(self) -> None:
        if self._drawn:
            click.echo("\r\x1b[K", nl=False)
        self._drawn = False
