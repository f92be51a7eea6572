import click

import jobctl
from jobctl.cli import options, output


@click.command("why")
@click.argument("subject", required=False, metavar="[RUN|LOG]", shell_complete=options.complete_run)
@options.cluster
@options.as_json
def command(subject: str | None, cluster: str | None, as_json: bool) -> None:
    """Say why a run failed or waits, or find the first cause in any log file."""
    found = jobctl.why(subject, cluster=cluster)
    if as_json:
        output.print_json(found)
        return
    click.secho(output.wrapped((f"{found.cause}: " if found.cause else "") + output.visible(found.summary)), bold=True)
    if place := " on ".join(filter(None, [None if found.rank is None else f"rank {found.rank}", found.node])):
        output.echo(f"where: {place}")
    for line in found.evidence:
        output.echo(f"  | {output.visible(line.expandtabs())}")
    if found.advice:
        output.say(f"what to do: {found.advice}")
