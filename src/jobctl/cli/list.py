import textwrap

import click

import jobctl
from jobctl.cli import options, output

_HEADINGS = {
    "tasks": "task",
    "metrics": "evaluation.metrics; ↑ where higher is better",
    "rewards": "rewards",
    "preprocess": "data.preprocess",
    "presets": "deepspeed",
    "optimizers": "training.optim",
    "schedulers": "training.lr_scheduler_type",
}


@click.command("list")
@click.argument("kind", required=False, type=click.Choice(tuple(_HEADINGS)), metavar="[KIND]")
@options.cluster
@options.as_json
def command(kind: str | None, cluster: str | None, as_json: bool) -> None:
    """List tasks, metrics, rewards, preprocess functions and more."""
    registry = jobctl.registry(cluster=cluster)
    if kind:
        registry = {kind: registry[kind]}
    if as_json:
        output.print_json(registry)
        return
    for name, entries in registry.items():
        click.secho(f"{name} ({_HEADINGS[name]})", bold=True)
        if entries and entries[0].summary:
            for entry in entries:
                output.say(f"  {entry.name:<16} {_arrow(entry)}{entry.summary}", 19)
        else:
            names = ", ".join(entry.name for entry in entries) or "transformers is not installed for the job's Python"
            click.echo(textwrap.fill(names, 80, initial_indent="  ", subsequent_indent="  "))
        click.echo()
    output.message("Name your own as file.py:function or module:function, or offer them as a package's entry points.")


def _arrow(entry: "jobctl.Entry") -> str:
    if entry.higher_is_better is None:
        return ""
    if entry.higher_is_better:
        return "↑ "
    return "↓ "
