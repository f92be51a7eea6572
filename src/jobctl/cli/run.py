import click

import jobctl
from jobctl.cli import options, watching
from jobctl.cli.subject import Subject, SubjectCommand, takes_subject
from jobctl.login.report import collapsing


@click.command("run", cls=SubjectCommand)
@takes_subject
@options.no_check
@options.cluster
@options.as_json
def command(subject: Subject, no_check: bool, cluster: str | None, as_json: bool) -> None:
    """Train inside your own sbatch script or salloc."""

    def print_output(piece: "jobctl.LogText") -> None:
        click.echo(_without_escapes(piece.text), nl=False, err=as_json or piece.from_supervisor)

    details = jobctl.run(
        subject.file,
        subject.overrides,
        words=subject.words,
        cluster=cluster,
        check=not no_check,
        on_output=print_output,
        command=options.command_line(),
    )
    watching.conclude(details, as_json)


def _without_escapes(text: str) -> str:
    """The text with its carriage returns, so that a progress bar is still drawn in place."""
    return "\r".join(collapsing.without_escapes(state) for state in text.split("\r"))
