import json
import sys
from typing import TYPE_CHECKING, Any

import click

import jobctl
from jobctl.cli import options, output

if TYPE_CHECKING:
    from jobctl.login.reproduce.differences import Change, Diff

_LONGEST_VALUE = 300


@click.command("diff")
@click.argument("a", shell_complete=options.complete_run)
@click.argument("b", shell_complete=options.complete_run)
@click.option("--patch", "-p", is_flag=True, help="Print only the code's changes, line by line.")
@options.cluster
@options.as_json
def command(a: str, b: str, patch: bool, cluster: str | None, as_json: bool) -> None:
    """Compare two runs: settings, code, packages, data and results."""
    diff = jobctl.diff(a, b, patch=patch, cluster=cluster)
    if as_json:
        output.print_json(diff)
    elif patch:
        _print_patch(diff)
    else:
        _print_diff(diff)


def _print_patch(diff: "Diff") -> None:
    if diff.patch:
        text = diff.patch
        if sys.stdout.isatty():
            text = output.escape_controls(text)
        click.echo(text, nl=False, color=True)
    elif diff.code == []:
        output.message("The code is the same.")
    else:
        output.message("No patch: a snapshot is gone or empty.")


def _print_diff(diff: "Diff") -> None:
    for side, run in (("A", diff.a), ("B", diff.b)):
        click.echo(f"{side}: {run['id']}  {output.visible(run['name'])}")
    _print_changes("settings", diff.settings)
    _print_code(diff)
    _print_changes("packages", diff.packages)
    _print_changes("data", diff.data)
    _print_changes("results", diff.results)
    if diff.same_weights is not None:
        _print_heading("weights", "identical" if diff.same_weights else "differ")
    if diff.code:
        output.message("\n--patch prints the code's changes.")


def _print_heading(title: str, verdict: str = "") -> None:
    click.echo(f"\n{click.style(title, bold=True)}: {verdict}".rstrip())


def _print_code(diff: "Diff") -> None:
    if diff.code is None:
        _print_heading("code", "a snapshot is gone")
    elif not diff.code:
        _print_heading("code", "the same")
    else:
        _print_heading("code")
        for file in diff.code:
            click.echo(f"  {file.change:<8} {output.visible(file.path)}")


def _print_changes(title: str, changes: "list[Change]") -> None:
    if not changes:
        _print_heading(title, "the same")
        return
    _print_heading(title)
    width = min(36, max(len(output.visible(change.name)) for change in changes))
    for change in changes:
        name = output.visible(change.name)
        # Numbers are rounded, unless that would hide their difference.
        rounded = _value_text(change.a, rounded=True) != _value_text(change.b, rounded=True)
        a = _value_text(change.a, rounded=rounded)
        b = _value_text(change.b, rounded=rounded)
        line = f"  {name:<{width}}  {a} → {b}"
        if len(line) <= 80:
            output.echo(line)
        else:
            output.echo(f"  {name}\n    A: {a}\n    B: {b}")


def _value_text(value: Any, *, rounded: bool) -> str:
    if value is None:
        text = "-"
    elif isinstance(value, str):
        text = value
    elif rounded and isinstance(value, float):
        text = f"{value:.5g}"
    else:
        text = json.dumps(value, ensure_ascii=False)
    if len(text) > _LONGEST_VALUE:
        text = f"{text[:_LONGEST_VALUE]}…"
    return output.visible(text)
