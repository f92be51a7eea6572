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
    found = jobctl.compare(runs, metric=metric, cluster=cluster)
    if as_json:
        output.print_json(found)
    else:
        print_comparison(found)


def print_comparison(found: "jobctl.Comparison") -> None:
    from jobctl.cli import tables

    keys = list(found.runs[0].settings) if found.runs else []
    last_parts = [key.rpartition(".")[2] for key in keys]
    names = [part if last_parts.count(part) == 1 else key for key, part in zip(keys, last_parts, strict=True)]
    rows = [
        (
            run.id,
            *(_shown(run.settings[key]) for key in keys),
            ("-" if run.score is None else f"{run.score:.4g}") + ("*" if run.missing_scores else ""),
            run.step,
            tables.state("halved" if run.cause == "halving" else run.state),
            output.hours(run.gpu_hours.total),
        )
        for run in found.runs
    ]
    headings = ("RUN", *names, f"{found.metric or 'score'}>", "STEP>", "STATE", "GPU-H>")
    tables.console().print(tables.table(headings, rows, wrapping=names))
    better = f"; a {'higher' if found.higher_is_better else 'lower'} {found.metric} is better" if found.metric else ""
    click.echo(f"\n{output.hours(found.gpu_hours)} GPU-hours in all{output.visible(better)}")
    for run in found.runs:
        if run.missing_scores:
            lacks = f"* {run.id} lacks {counted(len(run.missing_scores), 'score')}, so it may be better"
            output.say(lacks + f"; `jobctl eval {run.id}` submits those that failed")


def _shown(value: Any) -> str | None:
    if isinstance(value, str):
        return os.path.basename(value) if os.path.isabs(value) else value
    return None if value is None else json.dumps(value)
