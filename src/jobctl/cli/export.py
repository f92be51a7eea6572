import shlex
from pathlib import Path

import click

import jobctl
from jobctl.cli import options, output
from jobctl.core.units import short_size


@click.command("export")
@options.run
@click.option("--output", "-o", "target", metavar="PATH", help="The archive or its folder; by default ./ID.zip.")
@click.option("--with-inputs", is_flag=True, help="Pack large data and the local model that it began from.")
@click.option("--with-model", is_flag=True, help="Pack the trained model.")
@click.option("--force", is_flag=True, help="Replace an archive or a card that exists.")
@options.cluster
@options.as_json
def command(
    run: str | None,
    target: str | None,
    with_inputs: bool,
    with_model: bool,
    force: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Write an archive that reruns on another cluster, and a model card."""
    done = jobctl.export(run, target, with_inputs=with_inputs, with_model=with_model, force=force, cluster=cluster)
    output.print_notes(done.notes)
    if as_json:
        output.print_json(done)
        return
    archive, card = (output.visible(path.removeprefix(f"{Path.cwd()}/")) for path in (done.archive, done.model_card))
    output.echo(f"archive     {archive} ({short_size(done.size_bytes)})\nmodel card  {card}")
    for each in done.left_out:
        size = "" if each.size_bytes is None else f" ({short_size(each.size_bytes)})"
        advice = f"{each.option} packs it" if each.option else f"it {each.reason}"
        output.echo(output.visible(f"left out    {each.key}{size}: {advice}"))
        output.echo(f"            {output.visible(each.path)}")
    output.message(f"Repeat it with `jobctl rerun {shlex.quote(Path(done.archive).name)} --cluster NAME`.")
