import click

import jobctl
from jobctl.cli import options, output


@click.command("init")
@click.argument("folder", default=".")
@click.option("--name", help="The profile's name; by default, the cluster's own.")
@options.as_json
def command(folder: str, name: str | None, as_json: bool) -> None:
    """Write a profile for this cluster, and a first experiment."""
    initialised = jobctl.init(folder, name=name)
    if as_json:
        output.print_json(initialised)
        return
    for path in initialised.written:
        output.echo(f"wrote {path}")
    for path in initialised.kept:
        output.echo(f"kept your {path}")
    output.message(
        f"Read clusters/{initialised.cluster}.yaml, then run `jobctl doctor` and `jobctl submit first.yaml`."
    )
