import click

import jobctl
from jobctl.cli import options, output


@click.command("save")
@options.run
@click.option("--stop", is_flag=True, help="End training there; `resume` goes on.")
@click.option("--no-wait", is_flag=True, help="Only ask.")
@options.cluster
@options.as_json
def command(run: str | None, stop: bool, no_wait: bool, cluster: str | None, as_json: bool) -> None:
    """Save a checkpoint at the end of the current step."""
    details = jobctl.save(run, stop=stop, wait=not no_wait, cluster=cluster)
    if as_json:
        output.print_json(details)
    elif no_wait:
        click.echo(f"Asked run {details.id} to save.")
    elif details.checkpoints:
        last = details.checkpoints[-1]
        click.echo(f"Run {details.id} is {details.state}. Its last checkpoint is step {last.step}: {last.path}")
    else:
        click.echo(f"Run {details.id} is {details.state}. It has no checkpoint.")
