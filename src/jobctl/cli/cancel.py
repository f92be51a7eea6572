import click

import jobctl
from jobctl.cli import options, output


@click.command("cancel")
@click.argument("run", shell_complete=options.complete_run)
@options.cluster
@options.as_json
def command(run: str, cluster: str | None, as_json: bool) -> None:
    """End training and its evaluations at once. `save --stop` saves first."""
    group = jobctl.group(run, cluster=cluster)
    if group:
        runs = jobctl.cancel_all(group.id, cluster=cluster)
        if as_json:
            output.print_json({"runs": runs})
        else:
            output.say(f"The {group.kind} {output.visible(group.name)} has ended: {output.tally(runs)}.")
        return
    details = jobctl.cancel(run, cluster=cluster)
    if as_json:
        output.print_json(details)
    elif details.state == "cancelled":
        output.say(f"Cancelled {output.visible(details.name)} (run {details.id}).")
    else:
        output.say(f"Training of run {details.id} had already ended ({details.state}); no evaluation goes on.")
