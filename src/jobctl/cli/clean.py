import os
import textwrap

import click

import jobctl
from jobctl.cli import options, output
from jobctl.core.units import short_size

_LABELS = {
    "checkpoint": "checkpoints",
    "optimizer": "optimizer states",
    "data": "prepared data",
    "shared_data": "shared data",
    "superseded": "superseded",
    "leftover": "leftovers",
    "snapshot": "snapshots",
}


@click.command("clean")
@click.argument("runs", nargs=-1, metavar="[RUN]...", shell_complete=options.complete_run)
@click.option("--yes", "-y", is_flag=True, help="Remove without asking.")
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@click.option("--best-optimizer", is_flag=True, help="Also take the optimizer state of a best checkpoint.")
@options.cluster
@options.as_json
def command(
    runs: tuple[str, ...], yes: bool, dry_run: bool, best_optimizer: bool, cluster: str | None, as_json: bool
) -> None:
    """Free disk, in the runs named or in all of yours."""
    if as_json:
        output.print_json(jobctl.clean(runs, yes=yes and not dry_run, best_optimizer=best_optimizer, cluster=cluster))
        return

    def confirm(planned: "jobctl.Cleaning") -> bool:
        _print_plan(planned)
        if dry_run:
            return False
        return yes or _ask()

    cleaning = jobctl.clean(runs, confirm=confirm, best_optimizer=best_optimizer, cluster=cluster)
    if cleaning.removed:
        output.echo(f"Freed {short_size(cleaning.freed_bytes)}.")
    elif cleaning.items:
        output.message("Nothing was removed; --yes removes without asking.")
    else:
        _print_kept(cleaning)
        output.echo("There is nothing to remove.")


def _ask() -> bool:
    try:
        return click.confirm("Remove them?", err=True)
    except click.Abort:  # nobody is there to answer
        output.message("")
        return False


def _print_plan(planned: "jobctl.Cleaning") -> None:
    for run in dict.fromkeys(item.run for item in planned.items):
        click.secho(run or "of no run", bold=True)
        for kind, label in _LABELS.items():
            items = [item for item in planned.items if item.run == run and item.kind == kind]
            if items:
                size = short_size(sum(item.freed_bytes for item in items))
                names = ", ".join(os.path.basename(item.path) for item in items)
                if kind == "shared_data":  # whose names are hashes
                    names = os.path.dirname(items[0].path)
                _print_wrapped(f"  {label:<17}{size:>9}  ", names)
    _print_kept(planned)
    output.echo(f"This frees {short_size(planned.freed_bytes)}; files that stay linked elsewhere are not counted.")
    if any(item.kind in ("optimizer", "checkpoint") for item in planned.items):
        output.echo("`resume` and `start_from` cannot go on from the checkpoints listed.")


def _print_kept(cleaning: "jobctl.Cleaning") -> None:
    if cleaning.kept:
        click.secho("kept", bold=True)
    for item in cleaning.kept:
        name = os.path.basename(item.path)
        label = item.run or name
        reason = item.reason
        if label != name:
            reason = f"{name}: {reason}"
        _print_wrapped(f"  {label}  ", reason)


def _print_wrapped(label: str, text: str) -> None:
    lines = textwrap.wrap(output.visible(text), 80 - len(label), break_long_words=False, break_on_hyphens=False)
    indent = " " * len(label)
    output.echo(label + f"\n{indent}".join(lines))
