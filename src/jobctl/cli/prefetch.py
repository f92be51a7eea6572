import click

import jobctl
from jobctl.cli import options, output


@click.command("prefetch")
@options.file
@options.overrides
@options.cluster
@options.as_json
def command(file: str, overrides: tuple[str, ...], cluster: str | None, as_json: bool) -> None:
    """Download the model and data here, so that jobs need no internet."""
    pins = jobctl.prefetch(file, overrides, cluster=cluster)
    if as_json:
        output.print_json({"prefetched": pins})
        return
    for pin in pins:
        output.echo(f"{pin.kind} {pin.name} at {pin.revision[:12]}: {pin.path}")
    if pins:
        output.message("Submissions now use these commits.")
    else:
        output.message("It names no model or data on the hub.")
