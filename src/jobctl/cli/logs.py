import click

import jobctl
from jobctl.cli import options, output


@click.command("logs")
@options.run
@click.option("-f", "--follow", is_flag=True, help="Keep printing, across restarts, until the work has ended.")
@click.option("-n", "--lines", type=click.IntRange(min=0), metavar="N", help="Only the last N lines.")
@click.option("--rank", type=click.IntRange(min=0), default=0, metavar="R", help="The rank to show; 0 by default.")
@click.option("--eval", "eval_step", type=int, metavar="STEP", help="The evaluation of this step.")
@click.option("--job", is_flag=True, help="The batch script's own output.")
@options.cluster
@options.as_json
def command(
    run: str | None,
    follow: bool,
    lines: int | None,
    rank: int,
    eval_step: int | None,
    job: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Print a run's output. The supervisor's remarks go to stderr."""
    pieces = jobctl.logs(run, follow=follow, lines=lines, rank=rank, eval_step=eval_step, job=job, cluster=cluster)
    if as_json:
        output.print_json({"lines": "".join(piece.text for piece in pieces if not piece.from_supervisor).splitlines()})
        return
    for piece in pieces:
        click.echo(piece.text, nl=False, err=piece.from_supervisor)
