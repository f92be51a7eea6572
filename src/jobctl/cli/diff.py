import json
import sys
from typing import TYPE_CHECKING, Any

import click

import jobctl
from jobctl.cli import options, output

if TYPE_CHECKING:
    from jobctl.login.reproduce.differences import Diff

_LONGEST_VALUE = 300


@click.command("diff")
@click.argument("a", shell_complete=options.complete_run)
@click.argument("b", shell_complete=options.complete_run)
@click.option("--patch", "-p", is_flag=True, help="Print only the code's changes, line by line.")
@options.cluster
@options.as_json
def command(a: str, b: str, patch: bool, cluster: str | None, as_json: bool) -> None:
    """Compare two runs: settings, code, packages, data and results."""
    found = jobctl.diff(a, b, patch=patch, cluster=cluster)
    if as_json:
        output.print_json(found)
    elif not patch:
        _print(found)
    elif found.patch:
        text = found.patch or ""
        click.echo(output.inert(text) if sys.stdout.isatty() else text, nl=False, color=True)
    else:
        output.message("The code is the same." if found.code == [] else "No patch: a snapshot is gone or empty.")


def _print(found: "Diff") -> None:
    for side, run in (("A", found.a), ("B", found.b)):
        click.echo(f"{side}: {run['id']}  {output.visible(run['name'])}")
    for title in ("settings", "code", "packages", "data", "results"):
        listed = getattr(found, title)
        verdict = "a snapshot is gone" if listed is None else "" if listed else "the same"
        click.echo(f"\n{click.style(title, bold=True)}: {verdict}".rstrip())
        if title == "code":
            for file in found.code or []:
                click.echo(f"  {file.change:<8} {output.visible(file.path)}")
            continue
        rows = [(output.visible(each.name), *_shown(each.a, each.b)) for each in listed]
        width = min(36, max((len(name) for name, _, _ in rows), default=0))
        for name, old, new in rows:
            line = f"  {name:<{width}}  {old} → {new}"
            output.echo(line if len(line) <= 80 else f"  {name}\n    A: {old}\n    B: {new}")
    if found.same_weights is not None:
        click.echo(f"\n{click.style('weights', bold=True)}: {'identical' if found.same_weights else 'differ'}")
    if found.code:
        output.message("\n--patch prints the code's changes.")


def _shown(a: Any, b: Any) -> tuple[str, str]:
    """Numbers are rounded, unless that would hide their difference."""

    def one(value: Any, *, rounded: bool) -> str:
        text = f"{value:.5g}" if rounded and isinstance(value, float) else value
        text = "-" if text is None else text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
        return output.visible(text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…")

    rounded = one(a, rounded=True) != one(b, rounded=True)
    return one(a, rounded=rounded), one(b, rounded=rounded)
