import click

import jobctl
from jobctl.cli import options, output


@click.command("init")
@click.argument("folder", default=".")
@click.option("--name", help="The profile's name; by default, the cluster's own.")
@options.as_json
def command(folder: str, name: str | None, as_json: bool) -> None:
    """Write a profile for this cluster, and a first experiment."""
    made = jobctl.init(folder, name=name)
    if as_json:
        output.print_json(made)
        return
    for verb, paths in (("wrote", made.written), ("kept your", made.kept)):
        for path in paths:
            output.echo(f"{verb} {path}")
    output.message(f"Read clusters/{made.cluster}.yaml, then run `jobctl doctor` and `jobctl submit first.yaml`.")
