import click

import jobctl
from jobctl.cli import options, output


@click.command("eval")
@options.run
@options.overrides
@click.option("--step", type=int, metavar="N", help="This checkpoint, whether or not it was due.")
@options.cluster
@options.as_json
def command(run: str | None, overrides: tuple[str, ...], step: int | None, cluster: str | None, as_json: bool) -> None:
    """Submit missing evaluations, or add metrics and benchmarks.

    For example: jobctl eval RUN evaluation.metrics=[bleu]
    """
    run, overrides = options.run_and_overrides(run, overrides)
    found = jobctl.evaluate(run, overrides, step=step, cluster=cluster, command=options.command_line())
    if as_json:
        output.print_json({"evaluations": found})
    else:
        for each in found:
            job = f" as job {each.job_id}" if each.job_id else ""
            output.echo(f"step {each.step}: {each.state}{job}" + (f" ({each.reason})" if each.reason else ""))
        if not found:
            output.message("No evaluation is missing.")
    if any(each.state == "failed" for each in found):
        raise SystemExit(1)
