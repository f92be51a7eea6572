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
    evaluations = jobctl.evaluate(run, overrides, step=step, cluster=cluster, command=options.command_line())
    if as_json:
        output.print_json({"evaluations": evaluations})
    elif not evaluations:
        output.message("No evaluation is missing.")
    else:
        for evaluation in evaluations:
            line = f"step {evaluation.step}: {evaluation.state}"
            if evaluation.job_id:
                line += f" as job {evaluation.job_id}"
            if evaluation.reason:
                line += f" ({evaluation.reason})"
            output.echo(line)
    if any(evaluation.state == "failed" for evaluation in evaluations):
        raise SystemExit(1)
