import click

import jobctl
from jobctl.cli import options, output, submitting, watching
from jobctl.core.units import counted

_WEIGHT_PROBLEMS = {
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
    with submitting.reporting_refusals(), watching.progress(outlives_interrupt=False) as update:
        smoke = jobctl.smoke(
            file,
            overrides,
            job=job,
            cluster=cluster,
            check=not no_check,
            on_update=update,
            command=options.command_line(),
        )
    output.print_notes(smoke.notes)
    if as_json:
        output.print_json(smoke)
    else:
        _print_checklist(smoke)
    if not smoke.ok:
        raise SystemExit(1)


def _print_checklist(smoke: "jobctl.Smoke") -> None:
    run = smoke.run
    _print_weights(smoke)
    _print_loss(smoke)
    if smoke.resumed_from_step:
        went_on = (run.step or 0) > smoke.resumed_from_step
        output.print_verdict("save", True, f"at step {smoke.resumed_from_step}")
        output.print_verdict("resume", went_on, f"in a new process, to step {run.step}")
    for evaluation in run.evaluations:
        scores = ", ".join(f"{name} {output.score(value)}" for name, value in evaluation.metrics.items())
        detail = scores or evaluation.reason or evaluation.state
        output.print_verdict("evaluation", evaluation.state == "completed", detail)
    if run.state != "completed":
        output.print_verdict("training", False, output.cause_and_reason(run) or run.state)
    elif not run.evaluations:
        output.print_verdict("evaluation", None, "the experiment has none")
    if smoke.ok:
        output.message(f"`jobctl logs {run.id}` shows the samples that it saw.")
    else:
        output.message(f"`jobctl why {run.id}` says more.")


def _print_weights(smoke: "jobctl.Smoke") -> None:
    if smoke.weights is None:
        return
    if not any(smoke.weights.values()):
        from_scratch = smoke.run.experiment["model"].get("from_scratch")
        output.print_verdict("weights", True, "random, as asked" if from_scratch else "all loaded")
    for problem, names in smoke.weights.items():
        if not names:
            continue
        output.print_verdict("weights", None, f"{counted(len(names), 'tensor')} {_WEIGHT_PROBLEMS[problem]}:")
        listed = names[:_NAMES_SHOWN]
        if len(names) > _NAMES_SHOWN:
            listed.append("… and more; --json lists all")
        for name in listed:
            output.echo(" " * output.CHECKLIST_INDENT + name)


def _print_loss(smoke: "jobctl.Smoke") -> None:
    if smoke.loss_before is None or smoke.loss_after is None:
        return
    detail = f"{smoke.loss_before:.4f} before a step and {smoke.loss_after:.4f} after it, on the same batch"
    if smoke.loss_after < smoke.loss_before:
        output.print_verdict("loss", True, detail)
    else:
        output.print_verdict("loss", None, f"{detail}; see to the learning rate")
