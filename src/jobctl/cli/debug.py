import click

import jobctl
from jobctl.cli import options, output, submitting


@click.command("debug")
@options.file
@options.overrides
@options.local
@options.no_check
@options.cluster
def command(file: str, overrides: tuple[str, ...], local: bool, no_check: bool, cluster: str | None) -> None:
    """Run one rank of the live code on a node, with this terminal."""
    with submitting.reporting_refusals():
        run = jobctl.debug(
            file, overrides, local=local, cluster=cluster, check=not no_check, command=options.command_line()
        )
    output.message(f"Run {run.id} {run.state}, after {output.hours(run.gpu_hours.total)} GPU-hours.")
    if run.state != "completed":
        raise SystemExit(1)
