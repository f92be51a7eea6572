import textwrap
from typing import TYPE_CHECKING

import click

import jobctl
from jobctl.cli import options, output, submitting
from jobctl.cli.plan import print_plans

if TYPE_CHECKING:
    from jobctl.login.reproduce.rerun_original import Difference

_MOST_PACKAGES = 12


@click.command("rerun")
@click.argument("run", required=False, metavar="[RUN|ARCHIVE]", shell_complete=options.complete_run)
@options.overrides
@options.wait
@options.local
@click.option("--dry-run", is_flag=True, help="List what differs and show what would be submitted.")
@click.option("--launch", type=click.IntRange(min=1), metavar="N", help="Of a resumed run; by default the last.")
@click.option("--force", is_flag=True, help="Accept changed weights or large data, or a small budget.")
@options.no_check
@options.cluster
@options.as_json
def command(
    run: str | None,
    overrides: tuple[str, ...],
    wait: bool,
    local: bool,
    dry_run: bool,
    launch: int | None,
    force: bool,
    no_check: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Repeat a run from its record and snapshots."""
    run, overrides = options.run_and_overrides(run, overrides)
    with submitting.reporting_refusals():
        if dry_run:
            (plan,) = jobctl.rerun(
                run,
                overrides,
                dry_run=True,
                cluster=cluster,
                local=local,
                launch=launch,
                force=force,
                check=not no_check,
            )
            print_plans([plan], as_json, full=True)
            _print_differences(plan.original, plan.differences)  # last, where it is still on the screen
            return
        (started,) = jobctl.rerun(
            run,
            overrides,
            cluster=cluster,
            local=local,
            launch=launch,
            force=force,
            check=not no_check,
            command=options.command_line(),
        )
    _print_differences(started.original, started.differences)
    submitting.announce_run([started], wait=wait, as_json=as_json)


def _print_differences(original: str, differences: "list[Difference]") -> None:
    packages = [difference for difference in differences if difference.kind == "packages"]
    unlisted = packages[_MOST_PACKAGES:]
    changed = [difference for difference in differences if not difference.held and difference not in unlisted]
    held = [difference for difference in differences if difference.held]
    if held:
        output.message("Changed since, but repeated as recorded:")
        _print_list(held)
    if not changed:
        output.message(f"Apart from any overrides, nothing was found to differ from run {original}.")
        return
    output.message(f"Differs from run {original}:")
    _print_list(changed)
    if unlisted:
        output.message(f"  and {len(unlisted)} more packages, which --json lists")


def _print_list(differences: "list[Difference]") -> None:
    wrapper = textwrap.TextWrapper(
        80, initial_indent="  ", subsequent_indent=" " * 11, break_long_words=False, break_on_hyphens=False
    )
    for difference in differences:
        detail = difference.detail
        if difference.name != difference.kind:
            detail = f"{difference.name}: {detail}"
        output.message(wrapper.fill(output.visible(f"{difference.kind:<9}{detail}")))
