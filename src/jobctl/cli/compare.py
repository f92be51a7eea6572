import json
import os
from typing import TYPE_CHECKING, Any

import click

import jobctl
from jobctl.cli import options, output
from jobctl.core.units import counted

if TYPE_CHECKING:
    from jobctl.login.report.comparison import Compared

Columns = dict[str, list[object]]  # by heading
_ROOM_FOR_SETTINGS = 10
_WIDEST_VALUE = 36
_NOT_SET = "(not set)"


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
    _print_tables(comparison)
    total = f"{output.hours(comparison.gpu_hours)} GPU-hours in all"
    if comparison.metric:
        direction = "higher" if comparison.higher_is_better else "lower"
        total += f"; a {direction} {output.visible(comparison.metric)} is better"
    click.echo(f"\n{total}")
    if not comparison.same_data:
        _print_differing_data(comparison)
    for run in comparison.runs:
        if run.missing_scores:
            output.say(
                f"* {run.id} lacks {counted(len(run.missing_scores), 'score')}, so it may be better; "
                f"`jobctl eval {run.id}` submits those that failed"
            )


def _print_tables(comparison: "jobctl.Comparison") -> None:
    """The settings are columns if they fit, and else a table of their own."""
    from jobctl.cli import tables  # rich is slow to import

    runs = comparison.runs
    keys = list(runs[0].settings) if runs else []
    ids: Columns = {"RUN": [run.id for run in runs]}
    names: Columns = {"NAME": [run.name for run in runs]}
    settings: Columns = {_short_key(key, keys): [_setting_text(run.settings[key]) for run in runs] for key in keys}
    results: Columns = {
        f"{comparison.metric or 'score'}>": [_score(run) for run in runs],
        "STEP>": [run.step for run in runs],
        "STATE": [tables.state(output.state_name(run)) for run in runs],
        "GPU-H>": [output.hours(run.gpu_hours.total) for run in runs],
    }
    groups = {run.group for run in runs}
    # The names of a sweep's runs only repeat their settings, and so many runs are best read as rows.
    is_one_sweep = len(groups) == 1 and None not in groups and keys
    if is_one_sweep and tables.fits(ids | settings | results, dict.fromkeys(settings, _ROOM_FOR_SETTINGS)):
        _print_columns(ids | settings | results, wrapping=list(settings))
    elif tables.fits(ids | names | settings | results, {}):
        _print_columns(ids | names | settings | results, wrapping=["NAME"])
    else:
        _print_columns(ids | names | results, wrapping=["NAME"])
        _print_settings(runs, keys)


def _print_columns(columns: Columns, *, wrapping: list[str]) -> None:
    from jobctl.cli import tables

    tables.console().print(tables.table(list(columns), zip(*columns.values(), strict=True), wrapping=wrapping))


def _print_settings(runs: "list[Compared]", keys: list[str]) -> None:
    """Each key with its values and their runs. A key with one value, which some runs lack, needs only a line."""
    if not keys:
        return
    labels = _labels(runs)
    click.secho("\nSettings that differ", bold=True)
    lines_by_owners: dict[str, list[str]] = {}
    for key in keys:
        owners_by_text = _owners_by_text(runs, key, labels)
        stated = [text for text in owners_by_text if text != _NOT_SET]
        if len(stated) == 1:
            owners = owners_by_text[stated[0]]
            lines_by_owners.setdefault(owners, []).append(f"{output.visible(key)}: {stated[0]}")
            continue
        output.echo(output.visible(key))
        width = min(max(map(len, owners_by_text)), _WIDEST_VALUE)
        for text, owners in owners_by_text.items():
            output.say(f"  {text:<{width}}  {owners}", 4)
    for owners, lines in lines_by_owners.items():
        output.say(f"only in {owners}")
        for line in lines:
            output.say(f"  {line}", 4)


def _owners_by_text(runs: "list[Compared]", key: str, labels: dict[str, str]) -> dict[str, str]:
    """Each value of a key, with the labels of the runs that have it."""
    labels_by_text: dict[str, list[str]] = {}
    for run in runs:
        labels_by_text.setdefault(_whole_text(run.settings[key]), []).append(labels[run.id])
    return {text: ", ".join(its_labels) for text, its_labels in labels_by_text.items()}


def _print_differing_data(comparison: "jobctl.Comparison") -> None:
    labels = _labels(comparison.runs)
    runs_by_data: dict[str, list[Compared]] = {}
    for run in comparison.runs:
        if run.data_id:
            runs_by_data.setdefault(run.data_id, []).append(run)
    output.say("These scores come from different data, so their order may mean little:")
    for data_id, runs in runs_by_data.items():
        scored_on = output.visible(runs[0].scored_on or "")
        output.say(f"  {scored_on} [{data_id}]: {', '.join(labels[run.id] for run in runs)}", 4)


def _labels(runs: "list[Compared]") -> dict[str, str]:
    """What to call each run, by its id: its name, if they all have short ones of their own."""
    names = {run.id: output.visible(run.name) for run in runs}
    if len(set(names.values())) == len(runs) and all(len(name) <= _WIDEST_VALUE for name in names.values()):
        return names
    return {run.id: run.id for run in runs}


def _score(run: "Compared") -> str:
    score = output.figure(run.score) or "-"
    if run.missing_scores:
        return f"{score}*"
    return score


def _short_key(key: str, keys: list[str]) -> str:
    """The last part of a dotted key, unless another key ends in the same."""
    last_parts = [other.rpartition(".")[2] for other in keys]
    last_part = key.rpartition(".")[2]
    if last_parts.count(last_part) > 1:
        return key
    return last_part


def _whole_text(value: Any) -> str:
    if value is None:
        return _NOT_SET
    if isinstance(value, str):
        return output.visible(value)
    return json.dumps(value)


def _setting_text(value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        return json.dumps(value)
    if os.path.isabs(value):
        return os.path.basename(value)
    return value
