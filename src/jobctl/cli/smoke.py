import click

import jobctl
from jobctl.cli import options, output, watching
from jobctl.core.units import counted

_WEIGHTS = {
    "missing": "not in its files, and so random",
    "mismatched": "of another shape in its files",
    "unused": "in its files, but unused",
}
_NAMES_SHOWN = 12


@click.command("smoke")
@options.file
@options.overrides
@click.option("--job", is_flag=True, help="Run as a short job on one GPU, not on this machine.")
@options.no_check
@options.cluster
@options.as_json
def command(
    file: str, overrides: tuple[str, ...], job: bool, no_check: bool, cluster: str | None, as_json: bool
) -> None:
    """Try a few steps, a save, a resume and an evaluation."""
    with output.reassuring(), watching.progress(goes_on=False) as update:
        argv = options.command_line()
        tried = jobctl.smoke(
            file, overrides, job=job, cluster=cluster, check=not no_check, on_update=update, command=argv
        )
    output.print_notes(tried.notes)
    if as_json:
        output.print_json(tried)
    else:
        _print(tried)
    raise SystemExit(0 if tried.ok else 1)


def _print(tried: "jobctl.Smoke") -> None:
    run = tried.run
    if tried.weights is not None:
        from_scratch = run.experiment["model"].get("from_scratch")
        if not any(tried.weights.values()):
            output.verdict("weights", True, "random, as asked" if from_scratch else "all loaded")
        for kind, names in tried.weights.items():
            if names:
                output.verdict("weights", None, f"{counted(len(names), 'tensor')} {_WEIGHTS[kind]}:")
                more = ["… and more; --json lists all"] if len(names) > _NAMES_SHOWN else []
                output.echo("\n".join(f"{'':19}{name}" for name in [*names[:_NAMES_SHOWN], *more]))
    if tried.loss_before is not None and tried.loss_after is not None:
        fell = tried.loss_after < tried.loss_before
        detail = f"{tried.loss_before:.4f} before a step and {tried.loss_after:.4f} after it, on the same batch"
        output.verdict("loss", fell or None, detail + ("" if fell else "; see to the learning rate"))
    if tried.resumed_from_step:
        output.verdict("save", True, f"at step {tried.resumed_from_step}")
        output.verdict("resume", (run.step or 0) > tried.resumed_from_step, f"in a new process, to step {run.step}")
    for each in run.evaluations:
        scores = ", ".join(
            f"{name} {'nan' if value is None else f'{value:.4g}'}" for name, value in each.metrics.items()
        )
        output.verdict("evaluation", each.state == "completed", scores or each.reason or each.state)
    if run.state != "completed":
        output.verdict("training", False, ": ".join(filter(None, [run.cause, run.reason])) or run.state)
    elif not run.evaluations:
        output.verdict("evaluation", None, "the experiment has none")
    output.message(
        f"`jobctl logs {run.id}` shows the samples that it saw." if tried.ok else f"`jobctl why {run.id}` says more."
    )
