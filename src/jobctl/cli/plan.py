import json

import click

import jobctl
from jobctl.cli import options, output

_MOST_LISTED, _LISTED_IN_SUMMARY = 40, 8


@click.command("plan")
@options.file
@options.overrides
@click.option("--full", is_flag=True, help="Also show the scripts, the configs, all samples and all assumptions.")
@options.local
@options.no_check
@options.cluster
@options.as_json
def command(
    file: str, overrides: tuple[str, ...], full: bool, local: bool, no_check: bool, cluster: str | None, as_json: bool
) -> None:
    """Show what the model will see, what the run will need and cost, and when it may start."""
    print_plans(jobctl.plan(file, overrides, cluster=cluster, local=local, check=not no_check), as_json, full=full)


def print_plans(plans: "list[jobctl.Plan]", as_json: bool, *, full: bool = False) -> None:
    notes = list(dict.fromkeys(note for plan in plans for note in plan.notes))
    if as_json:
        output.print_notes(notes)
        output.print_json({"runs": plans})
        return
    from jobctl.cli import plan_summary

    for plan in plans[:1]:
        if full:
            _print_files(plan)
        output.echo("\n".join(plan_summary.lines(plan, full=full)))
        warnings = plan.estimate["warnings"] if plan.estimate else []
        notes += [warning for warning in warnings if warning not in notes]
    if len(plans) > 1:
        _print_all(plans, _MOST_LISTED if full else _LISTED_IN_SUMMARY)
    output.message("Nothing was submitted." + ("" if full else " `jobctl plan --full` adds the scripts and configs."))
    output.print_notes(notes)  # last, where they stay on the screen


def _print_files(plan: "jobctl.Plan") -> None:
    from jobctl.login.config.dump import to_yaml

    parts = {
        "experiment.yaml": to_yaml(plan.experiment),
        "deepspeed.json": plan.deepspeed and json.dumps(plan.deepspeed, indent=1) + "\n",
        "eval.sbatch": plan.eval_script,
        "train.sbatch": plan.script,
    }
    for name, text in parts.items():
        if text:
            _heading(name)
            output.echo(text)
    _heading("summary")


def _print_all(plans: "list[jobctl.Plan]", most: int) -> None:
    from jobctl.cli import tables

    _heading(f"{len(plans)} runs; the first is above, and --json has each")
    costs = [(plan.estimate or {}).get("gpu_hours") for plan in plans]
    rows = [
        (
            plan.experiment["name"],
            plan.experiment["task"],
            plan.experiment["resources"]["nodes"] * plan.experiment["resources"]["gpus_per_node"],
            {True: "yes", False: "NO"}.get((plan.estimate or {}).get("fits", "")),
            cost and output.hours(cost["expected"]),
        )
        for plan, cost in zip(plans, costs, strict=True)
    ]
    tables.console().print(tables.table(("NAME", "TASK", "GPUS>", "FITS", "GPU-H>"), rows[:most], wrapping=["NAME"]))
    if known := list(filter(None, costs)):
        low, expected, high = (output.hours(sum(cost[end] for cost in known)) for end in ("low", "expected", "high"))
        which = "in all" if len(known) == len(plans) else f"for the {len(known)} with an estimate"
        output.echo(f"\n{expected} GPU-hours ({low} to {high}) {which}, if each trains to its end")


def _heading(name: str) -> None:
    click.secho(f"── {name} ".ljust(60, "─"), bold=True)
