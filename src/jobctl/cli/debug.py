import click

import jobctl
from jobctl.cli import options, output, submitting
from jobctl.cli.subject import Subject, SubjectCommand, takes_subject


@click.command("debug", cls=SubjectCommand)
@takes_subject
@options.local
@options.no_check
@options.cluster
def command(subject: Subject, local: bool, no_check: bool, cluster: str | None) -> None:
    """Run one rank of the live code on a node, with this terminal."""
    with submitting.reporting_refusals():
        run = jobctl.debug(
            subject.file,
            subject.overrides,
            words=subject.words,
            local=local,
            cluster=cluster,
            check=not no_check,
            command=options.command_line(),
        )
    output.message(f"Run {run.id} {run.state}, after {output.hours(run.gpu_hours.total)} GPU-hours.")
    if run.state != "completed":
        raise SystemExit(1)
