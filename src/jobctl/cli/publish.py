import click

import jobctl
from jobctl.cli import options, output
from jobctl.core.units import counted


@click.command("publish")
@options.run
@click.option("--to", metavar="OWNER/NAME", help="The model's name on the hub, in place of hub_model_id.")
@click.option("--private", is_flag=True, help="Make it private, if it is new.")
@options.cluster
@options.as_json
def command(run: str | None, to: str | None, private: bool, cluster: str | None, as_json: bool) -> None:
    """Push the model to the hub, and sync offline Weights & Biases runs."""
    published = jobctl.publish(run, to=to, private=private or None, cluster=cluster)
    if as_json:
        output.print_json(published)
        return
    if published.commit:
        output.echo(f"Pushed {published.repository} at {published.commit[:12]}")
    if published.wandb_runs:
        output.echo(f"Synced {counted(published.wandb_runs, 'offline run')} to Weights & Biases")
