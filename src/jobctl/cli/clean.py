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
        _print(planned)
        try:
            return not dry_run and (yes or click.confirm("Remove them?", err=True))
        except click.Abort:  # nobody is there to answer
            output.message("")
            return False

    done = jobctl.clean(runs, confirm=confirm, best_optimizer=best_optimizer, cluster=cluster)
    if done.removed:
        output.echo(f"Freed {short_size(done.freed_bytes)}.")
    elif done.items:
        output.message("Nothing was removed; --yes removes without asking.")
    else:
        _print_kept(done)
        output.echo("There is nothing to remove.")


def _print(planned: "jobctl.Cleaning") -> None:
    for run in dict.fromkeys(each.run for each in planned.items):
        click.secho(run or "of no run", bold=True)
        for kind, label in _LABELS.items():
            if items := [each for each in planned.items if (each.run, each.kind) == (run, kind)]:
                size = short_size(sum(each.freed_bytes for each in items))
                _wrapped(f"  {label:<17}{size:>9}  ", ", ".join(os.path.basename(each.path) for each in items))
    _print_kept(planned)
    output.echo(f"This frees {short_size(planned.freed_bytes)}; files that stay linked elsewhere are not counted.")
    if any(each.kind in ("optimizer", "checkpoint") for each in planned.items):
        output.echo("`resume` and `start_from` cannot go on from the checkpoints listed.")


def _print_kept(found: "jobctl.Cleaning") -> None:
    if found.kept:
        click.secho("kept", bold=True)
    for each in found.kept:
        name = os.path.basename(each.path)
        _wrapped(f"  {each.run or name}  ", each.reason if name == (each.run or name) else f"{name}: {each.reason}")


def _wrapped(start: str, text: str) -> None:
    lines = textwrap.wrap(output.visible(text), 80 - len(start), break_long_words=False, break_on_hyphens=False)
    output.echo(start + f"\n{' ' * len(start)}".join(lines))
