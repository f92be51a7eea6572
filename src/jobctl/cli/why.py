import click

import jobctl
from jobctl.cli import options, output


@click.command("why")
@click.argument("subject", required=False, metavar="[RUN|LOG]", shell_complete=options.complete_run)
@options.cluster
@options.as_json
def command(subject: str | None, cluster: str | None, as_json: bool) -> None:
    """Say why a run failed or waits, or find the first cause in any log file."""
    explanation = jobctl.why(subject, cluster=cluster)
    if as_json:
        output.print_json(explanation)
        return
    summary = output.visible(explanation.summary)
    if explanation.cause:
        summary = f"{explanation.cause}: {summary}"
    click.secho(output.wrapped(summary), bold=True)

    place = []
    if explanation.rank is not None:
        place.append(f"rank {explanation.rank}")
    if explanation.node:
        place.append(explanation.node)
    if place:
        output.echo(f"where: {' on '.join(place)}")
    for line in explanation.evidence:
        output.echo(f"  | {output.visible(line.expandtabs())}")
    if explanation.advice:
        output.say(f"what to do: {explanation.advice}")
