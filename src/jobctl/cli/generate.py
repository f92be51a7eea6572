import click

import jobctl
from jobctl.cli import options, submitting


@click.command("generate")
@click.argument("model", shell_complete=options.complete_run)
@options.file
@options.overrides
@click.option("-o", "--output", "out", metavar="FILE", help="Also write the answers here.", type=click.Path())
@options.wait
@options.local
@options.no_check
@options.force
@options.cluster
@options.as_json
def command(
    model: str,
    file: str,
    overrides: tuple[str, ...],
    out: str | None,
    wait: bool,
    local: bool,
    no_check: bool,
    force: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Answer a file of prompts with a model.

    MODEL is a run, whose best checkpoint is used, a hub id or a folder. The output is JSONL: each row of FILE with
    its `generation`. Set generation.max_new_tokens=512 or generation.temperature=0.7, for example.
    """
    with submitting.reporting_refusals():
        runs = jobctl.generate(
            model,
            file,
            overrides,
            output=out,
            cluster=cluster,
            local=local,
            check=not no_check,
            force=force,
            command=options.command_line(),
        )
    submitting.announce_run(runs, wait=wait, as_json=as_json)
