import json

import click

import jobctl
from jobctl.cli import options, output
from jobctl.cli.subject import Subject, SubjectCommand, takes_subject
from jobctl.core.units import counted

_MOST_LISTED = 40
_LISTED_IN_SUMMARY = 8


@click.command("plan", cls=SubjectCommand)
@takes_subject
@click.option("--full", is_flag=True, help="Also show the scripts, the configs, all samples and all assumptions.")
@options.local
@options.no_check
@options.cluster
@options.as_json
def command(subject: Subject, full: bool, local: bool, no_check: bool, cluster: str | None, as_json: bool) -> None:
    """Show what the model will see, what the run will need and cost, and when it may start."""
    plans = jobctl.plan(
        subject.file, subject.overrides, words=subject.words, cluster=cluster, local=local, check=not no_check
    )
    print_plans(plans, as_json, full=full)


def print_plans(plans: "list[jobctl.Plan]", as_json: bool, *, full: bool = False) -> None:
    notes = []
    for plan in plans:
        notes += plan.notes
    notes = list(dict.fromkeys(notes))
    if as_json:
        output.print_notes(notes)
        output.print_json({"runs": plans})
        return

    if plans:
        first = plans[0]
        _print_plan(first, full=full)
        if first.estimate:
            notes += [warning for warning in first.estimate["warnings"] if warning not in notes]
    if len(plans) > 1:
        _print_table(plans, _MOST_LISTED if full else _LISTED_IN_SUMMARY)
        _print_total(plans)
        _print_total_cost(plans)
    if full:
        output.message("Nothing was submitted.")
    else:
        output.message("Nothing was submitted. `jobctl plan --full` adds the scripts and configs.")
    output.print_notes(notes)  # last, where they stay on the screen


def _print_plan(plan: "jobctl.Plan", *, full: bool) -> None:
    from jobctl.cli import plan_summary  # it loads YAML and the data readers, which `--help` does without

    if full:
        _print_files(plan)
    output.echo("\n".join(plan_summary.lines(plan, full=full)))


def _print_files(plan: "jobctl.Plan") -> None:
    from jobctl.login.config.dump import to_yaml  # slow to import

    _print_file("experiment.yaml", to_yaml(plan.experiment))
    if plan.deepspeed:
        _print_file("deepspeed.json", json.dumps(plan.deepspeed, indent=1) + "\n")
    _print_file("prepare.sbatch", plan.prepare_script)
    _print_file("eval.sbatch", plan.eval_script)
    _print_file("train.sbatch", plan.script)
    _print_heading("summary")


def _print_file(name: str, text: str | None) -> None:
    if text:
        _print_heading(name)
        output.echo(text)


def _print_table(plans: "list[jobctl.Plan]", most_rows: int) -> None:
    from jobctl.cli import tables  # rich is slow to import

    _print_heading(f"{len(plans)} runs; the first is above, and --json has each")
    rows = [_row(plan) for plan in plans[:most_rows]]
    tables.console().print(tables.table(("NAME", "TASK", "GPUS>", "FITS", "GPU-H>"), rows, wrapping=["NAME"]))


def _row(plan: "jobctl.Plan") -> tuple[object, ...]:
    resources = plan.experiment["resources"]
    estimate = plan.estimate or {}
    fits = None
    if estimate.get("fits") is not None:
        fits = "yes" if estimate["fits"] else "NO"
    gpu_hours = None
    if estimate.get("gpu_hours"):
        gpu_hours = output.hours(estimate["gpu_hours"]["expected"])
    gpus = resources["nodes"] * resources["gpus_per_node"]
    return plan.experiment["name"], plan.experiment["task"], gpus, fits, gpu_hours


def _print_total(plans: "list[jobctl.Plan]") -> None:
    costs = [plan.estimate["gpu_hours"] for plan in plans if plan.estimate and plan.estimate["gpu_hours"]]
    if not costs:
        return

    def total(end: str) -> str:
        return output.hours(sum(cost[end] for cost in costs))

    scope = "in all"
    if len(costs) < len(plans):
        scope = f"for the {len(costs)} with an estimate"
    span = f"{total('low')} to {total('high')}"
    output.echo(f"\n{total('expected')} GPU-hours ({span}) {scope}, if each trains to its end")


def _print_total_cost(plans: "list[jobctl.Plan]") -> None:
    from jobctl.cli import plan_summary

    costs = [plan.cost for plan in plans if plan.cost]
    lines = plan_summary.cost_lines(costs)
    if lines:
        output.echo("\n".join([f"For {counted(len(costs), 'run')} together:", *lines]))


def _print_heading(name: str) -> None:
    click.secho(f"── {name} ".ljust(60, "─"), bold=True)
