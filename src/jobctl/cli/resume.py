import click

import jobctl
from jobctl.cli import options, submitting


@click.command("resume")
@options.run
@options.overrides
@click.option("--from-step", type=click.IntRange(min=0), metavar="N", help="Go back to this checkpoint.")
@click.option("--new-code", is_flag=True, help="Take a new snapshot of the code.")
@options.wait
@options.no_check
@options.force
@options.cluster
@options.as_json
def command(
    run: str | None,
    overrides: tuple[str, ...],
    from_step: int | None,
    new_code: bool,
    wait: bool,
    no_check: bool,
    force: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Go on with a run that has ended."""
    run, overrides = options.run_and_overrides(run, overrides)
    with submitting.reporting_refusals():
        runs = jobctl.resume(
            run,
            overrides,
            from_step=from_step,
            new_code=new_code,
            check=not no_check,
            cluster=cluster,
            command=options.command_line(),
            force=force,
        )
    group = jobctl.group(run, cluster=cluster)
    if group:
        submitting.announce_group(jobctl.Submissions(runs, group), cluster, wait=wait, as_json=as_json)
    else:
        submitting.announce_run(runs, wait=wait, as_json=as_json)
