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
    exported = jobctl.export(run, target, with_inputs=with_inputs, with_model=with_model, force=force, cluster=cluster)
    output.print_notes(exported.notes)
    if as_json:
        output.print_json(exported)
        return
    output.echo(f"archive     {_short_path(exported.archive)} ({short_size(exported.size_bytes)})")
    output.echo(f"model card  {_short_path(exported.model_card)}")
    for item in exported.left_out:
        name = item.key
        if item.size_bytes is not None:
            name += f" ({short_size(item.size_bytes)})"
        advice = f"it {item.reason}"
        if item.option:
            advice = f"{item.option} packs it"
        output.echo(output.visible(f"left out    {name}: {advice}"))
        output.echo(f"            {output.visible(item.path)}")
    output.message(f"Repeat it with `jobctl rerun {shlex.quote(Path(exported.archive).name)} --cluster NAME`.")


def _short_path(path: str) -> str:
    return output.visible(path.removeprefix(f"{Path.cwd()}/"))
