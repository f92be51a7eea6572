import click

import jobctl
from jobctl.cli import options, output


@click.command("tag")
@click.argument("run", shell_complete=options.complete_run)
@click.argument("tags", nargs=-1, metavar="[TAG]...")
@click.option("--remove", is_flag=True, help="Remove these tags.")
@click.option("--note", metavar="TEXT", help="Set the run's note. An empty one clears it.")
@options.cluster
@options.as_json
def command(
    run: str, tags: tuple[str, ...], remove: bool, note: str | None, cluster: str | None, as_json: bool
) -> None:
    """Show or change the tags and the note of a run, a sweep or a pipeline."""
    runs = jobctl.tag(run, tags, remove=remove, note=note, cluster=cluster)
    if as_json:
        output.print_json({"runs": runs})
        return
    for each in runs:
        output.say(f"{each.id}  {output.visible(each.name)}: {' '.join(each.tags) or 'no tags'}")
        if each.note:
            output.say(f"  note: {output.visible(each.note)}", 8)
