import click

import jobctl
from jobctl.cli import options, output, submitting, watching


@click.command("doctor")
@options.overrides
@options.cluster
@options.as_json
def command(overrides: tuple[str, ...], cluster: str | None, as_json: bool) -> None:
    """Test a cluster profile in a short job on two nodes."""
    with submitting.reporting_refusals(), watching.progress() as update:
        checkup = jobctl.doctor(overrides, cluster=cluster, on_update=update, command=options.command_line())
    if as_json:
        output.print_json(checkup)
    else:
        _print_checkup(checkup)
    if not checkup.ok:
        raise SystemExit(1)


def _print_checkup(checkup: "jobctl.Checkup") -> None:
    for finding in checkup.findings:
        output.print_verdict(finding.name.replace("_", "-"), finding.ok, finding.detail)
        if finding.remedy:
            verb = "you may set" if finding.ok else "set"
            output.echo(" " * output.CHECKLIST_INDENT + f"{verb} {finding.remedy}")
    if any(finding.remedy for finding in checkup.findings):
        output.message(f"Those lines go in {checkup.profile or 'a profile, which `jobctl init` writes'}.")
    if not checkup.ok:
        output.message(f"`jobctl logs {checkup.run}` has the job's output.")
