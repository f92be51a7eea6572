import click

import jobctl
from jobctl.cli import options, watching


@click.command("wait")
@options.run
@click.option("--timeout", "timeout_s", type=float, metavar="SECONDS", help="Give up waiting, and exit 1.")
@options.cluster
@options.as_json
def command(run: str | None, timeout_s: float | None, cluster: str | None, as_json: bool) -> None:
    """Wait for a run, a sweep or a pipeline. Exits 1 unless it completed."""
    group = jobctl.group(run, cluster=cluster)
    if group:
        watching.conclude_group(group, cluster, timeout_s, as_json)
    else:
        details = watching.wait_for_run(run, cluster, timeout_s)
        watching.conclude(details, as_json)
