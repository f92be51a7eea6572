import click

import jobctl
from jobctl.cli import options, output
from jobctl.core.units import counted, short_size


@click.command("delete")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", shell_complete=options.complete_run)
@click.option("--yes", "-y", is_flag=True, help="Delete without asking.")
@options.cluster
@options.as_json
def command(runs: tuple[str, ...], yes: bool, cluster: str | None, as_json: bool) -> None:
    """Delete runs for good, with their models. Their hours stay on the bill."""
    if as_json:
        deletion = jobctl.delete(runs, yes=yes, cluster=cluster)
        output.print_json(deletion)
    elif yes:
        deletion = jobctl.delete(runs, yes=True, cluster=cluster)
        _print_runs(deletion)
    else:
        deletion = jobctl.delete(runs, confirm=_ask, cluster=cluster)
    if not deletion.deleted:
        output.message("Nothing was deleted; --yes deletes without asking.")
        raise SystemExit(1)
    output.print_notes(deletion.notes)
    size = short_size(sum(run.freed_bytes for run in deletion.runs))
    gpu_hours = output.hours(sum(run.gpu_hours for run in deletion.runs))
    output.message(
        f"Deleted {counted(len(deletion.runs), 'run')} and freed {size}. `jobctl usage` keeps {gpu_hours} GPU-hours."
    )


def _ask(planned: "jobctl.Deletion") -> bool:
    _print_runs(planned)
    output.print_notes(planned.notes)
    output.message("Models, checkpoints, scores and logs go too. This cannot be undone.")
    try:
        return click.confirm(f"Delete {counted(len(planned.runs), 'run')}?", err=True)
    except click.Abort:  # nobody is there to answer
        output.message("")
        return False


def _print_runs(deletion: "jobctl.Deletion") -> None:
    for run in deletion.runs:
        output.say(f"{run.id}  {output.visible(run.name)}: {run.state}, {short_size(run.freed_bytes)}")
        for folder in run.folders:
            output.echo(f"  {output.visible(folder)}")
