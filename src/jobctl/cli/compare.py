import json
import os
from typing import Any

import click

import jobctl
from jobctl.cli import options, output
from jobctl.core.units import counted


@click.command("compare")
@click.argument("runs", nargs=-1, metavar="[SWEEP|RUN]...", shell_complete=options.complete_run)
@click.option("--metric", help="Rank by this, not by the runs' evaluation.best.")
@options.cluster
@options.as_json
def command(runs: tuple[str, ...], metric: str | None, cluster: str | None, as_json: bool) -> None:
    """Rank runs by a metric, with the settings that differ and their cost."""
    comparison = jobctl.compare(runs, metric=metric, cluster=cluster)
    if as_json:
        output.print_json(comparison)
    else:
        print_comparison(comparison)


def print_comparison(comparison: "jobctl.Comparison") -> None:
    _print_table(comparison)
    total = f"{output.hours(comparison.gpu_hours)} GPU-hours in all"
    if comparison.metric:
        direction = "higher" if comparison.higher_is_better else "lower"
        total += f"; a {direction} {output.visible(comparison.metric)} is better"
    click.echo(f"\n{total}")
    for run in comparison.runs:
        if run.missing_scores:
            output.say(
                f"* {run.id} lacks {counted(len(run.missing_scores), 'score')}, so it may be better; "
                f"`jobctl eval {run.id}` submits those that failed"
            )


def _print_table(comparison: "jobctl.Comparison") -> None:
    from jobctl.cli import tables  # rich is slow to import

    keys = list(comparison.runs[0].settings) if comparison.runs else []
    rows = []
    for run in comparison.runs:
        settings = [_setting_text(run.settings[key]) for key in keys]
        score = output.figure(run.score) or "-"
        if run.missing_scores:
            score += "*"
        state = tables.state(output.state_name(run))
        rows.append((run.id, *settings, score, run.step, state, output.hours(run.gpu_hours.total)))
    names = [_short_key(key, keys) for key in keys]
    headings = ("RUN", *names, f"{comparison.metric or 'score'}>", "STEP>", "STATE", "GPU-H>")
    tables.console().print(tables.table(headings, rows, wrapping=names))


def _short_key(key: str, keys: list[str]) -> str:
    """The last part of a dotted key, unless another key ends in the same."""
    last_parts = [other.rpartition(".")[2] for other in keys]
    last_part = key.rpartition(".")[2]
    if last_parts.count(last_part) > 1:
        return key
    return last_part


def _setting_text(value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        return json.dumps(value)
    if os.path.isabs(value):
        return os.path.basename(value)
    return value
