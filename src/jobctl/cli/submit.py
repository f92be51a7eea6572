import click

import jobctl
from jobctl.cli import options, submitting
from jobctl.cli.plan import print_plans
from jobctl.cli.subject import Subject, SubjectCommand, takes_subject


@click.command("submit", cls=SubjectCommand)
@takes_subject
@options.wait
@options.local
@click.option("--dry-run", is_flag=True, help="Show what would be submitted, as `plan` does.")
@options.no_check
@options.force
@options.anew
@options.cluster
@options.as_json
def command(
    subject: Subject,
    wait: bool,
    local: bool,
    dry_run: bool,
    no_check: bool,
    force: bool,
    anew: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Validate an experiment, a batch script or a command, record it and submit it."""
    with submitting.reporting_refusals():
        if dry_run:
            plans = jobctl.plan(
                subject.file,
                subject.overrides,
                words=subject.words,
                cluster=cluster,
                local=local,
                check=not no_check,
                anew=anew,
            )
            print_plans(plans, as_json)
            return
        runs = jobctl.submit(
            subject.file,
            subject.overrides,
            words=subject.words,
            cluster=cluster,
            local=local,
            check=not no_check,
            command=options.command_line(),
            force=force,
            anew=anew,
        )
    if runs.group:
        submitting.announce_group(runs, cluster, wait=wait, as_json=as_json)
    else:
        submitting.announce_run(runs, wait=wait, as_json=as_json)
