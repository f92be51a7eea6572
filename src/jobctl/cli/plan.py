import json

import click

import jobctl
from jobctl.cli import options, output


@click.command("plan")
@options.file
@options.overrides
@options.local
@options.no_check
@options.cluster
@options.as_json
def command(
    file: str, overrides: tuple[str, ...], local: bool, no_check: bool, cluster: str | None, as_json: bool
) -> None:
    """Show what `submit` would do, and the exact script."""
    print_plans(jobctl.plan(file, overrides, cluster=cluster, local=local, check=not no_check), as_json)


def print_plans(plans: "list[jobctl.Plan]", as_json: bool) -> None:
    from jobctl.experiment.dump import to_yaml

    for plan in plans:
        output.print_notes(plan.notes)
    if as_json:
        output.print_json({"runs": plans})
        return
    for plan in plans:
        parts = {
            "experiment.yaml": to_yaml(plan.experiment),
            "deepspeed.json": plan.deepspeed and json.dumps(plan.deepspeed, indent=1) + "\n",
            "eval.sbatch": plan.eval_script,
            "train.sbatch": plan.script,
        }
        for name, text in parts.items():
            if text:
                click.secho(f"── {name} ".ljust(60, "─"), bold=True)
                click.echo(text)
    output.message("Nothing was submitted.")
