import click

import jobctl
from jobctl.cli import estimates, options, output
from jobctl.core.units import short_duration
from jobctl.login.report.details import Attempt
from jobctl.login.report.performance import parts_of_training
from jobctl.login.report.status import metric_names

_PACKAGES = ("python", "torch", "transformers", "trl", "deepspeed")
_BREAKDOWN_LABELS = {"startup": "start-up", "redone": "redone work"}
_UNWRAPPED_FIELDS = ("folder", "model", "output", "command", "program", "from", "then")  # so that they can be copied


@click.command("show")
@options.run
@options.cluster
@options.as_json
def command(run: str | None, cluster: str | None, as_json: bool) -> None:
    """Show one run in full."""
    details = jobctl.show(run, cluster=cluster)
    if as_json:
        output.print_json(details)
        return
    print_summary(details)
    _print_record(details)
    _print_performance(details)
    if details.estimate:
        output.echo("\n".join(["", *estimates.beside(details.estimate, details)]))
    _print_attempts(details)
    _print_evaluations(details)
    _print_breakdown(details)


def print_summary(run: "jobctl.RunDetails") -> None:
    from jobctl.cli import tables  # rich is slow to import

    tables.console().print(f"{output.visible(run.name)} (run {run.id}):", tables.state(run.state), soft_wrap=True)
    _print_field("reason", output.cause_and_reason(run))
    if run.state == "failed":
        _print_field("", f"`jobctl why {run.id}` says more")
    for warning in run.warnings:
        _print_field("warning", warning)
    if run.not_attached:
        _print_field("progress", f"not attached: {run.not_attached}")
    generates = run.experiment.get("task") == "generate"
    unit = "rows" if generates else "step"
    if run.max_steps:
        _print_field(unit, f"{run.step} of {run.max_steps}")
    else:
        _print_field(unit, run.step)
    _print_field("loss", output.figure(run.loss))
    if run.best:
        metrics = next(evaluation.metrics for evaluation in run.evaluations if evaluation.step == run.best.step)
        scores = ", ".join(f"{name} {_score(value)}" for name, value in metrics.items())
        _print_field("best", f"step {run.best.step}: {scores}")
    _print_field("model", run.model)
    _print_field("output", run.output)
    if run.published:
        _print_field("published", f"{run.published['repository']} at {run.published['commit'][:12]}")
    cost = output.hours(run.gpu_hours.total)
    if not generates:
        cost += f" (training {output.hours(run.gpu_hours.train)}, evaluation jobs {output.hours(run.gpu_hours.eval)})"
    _print_field("GPU-hours", cost)
    _print_field("", output.HOURS_SOURCES.get(run.gpu_hours_source))


def _print_record(run: "jobctl.RunDetails") -> None:
    _print_field("tags", " ".join(run.tags))
    _print_field("note", run.note)
    if run.energy:
        _print_field("energy", str(run.energy))
    _print_field("folder", run.dir)
    _print_field("command", run.command)
    _print_field("program", run.program)
    _print_field("from", run.cwd)
    for launch in sorted([*run.launches[1:], *run.amendments], key=lambda launch: launch["at"]):
        _print_field("then", launch["command"])
    parent = run.origin.get("start_from") or run.origin.get("model")
    if parent:
        _print_field("parent", f"run {parent['run']}, step {parent['step']}")
    if run.git:
        commit = run.git["commit"] or "no commit"
        checkout = f"{commit[:12]} on {run.git['branch']}"
        if run.git["dirty"]:
            checkout += ", with uncommitted changes"
        _print_field("git", checkout)
    _print_field("packages", ", ".join(f"{name} {run.packages[name]}" for name in _PACKAGES if name in run.packages))
    saved = []
    for checkpoint in run.checkpoints:
        if not checkpoint.has_model:
            saved.append(f"{checkpoint.step} (only to resume)")
        elif checkpoint.resumable:
            saved.append(str(checkpoint.step))
        else:
            saved.append(f"{checkpoint.step} (weights)")
    _print_field("saved", ", ".join(saved))
    if run.attempts:
        _print_field("to fit", _economies(run.attempts[-1]))
    _print_field("excluded", ", ".join(run.excluded_nodes))


def _economies(attempt: Attempt) -> str:
    """What jobctl has changed after a run out of memory."""
    changes = []
    if attempt.micro_batch:
        changes.append(f"a micro-batch of {attempt.micro_batch}, with the same global batch")
    if attempt.recomputes:
        changes.append("gradient checkpointing")
    return "; ".join(changes)


def _print_performance(run: "jobctl.RunDetails") -> None:
    performance = run.performance
    if performance is None:
        return
    _print_field("run time", short_duration(performance.run_time_s))
    speed = []
    if performance.tokens_per_s:
        speed.append(f"{performance.tokens_per_s:,.0f} tokens a second")
    if performance.gpu_utilisation is not None:
        speed.append(f"GPU utilisation {performance.gpu_utilisation:.0%}")
    if performance.model_flops_utilisation is not None:
        speed.append(f"model FLOPs utilisation {performance.model_flops_utilisation:.0%}")
    _print_field("speed", ", ".join(speed))
    _print_field("batches", performance.batching)
    training = parts_of_training(performance)
    _print_field("training", ", ".join(f"{part.share:.0%} {part.name}" for part in training))
    for part in training:
        if part.advice:
            _print_field("", f"{part.name}: {part.advice}")
    capacity_gib = performance.gpu_memory_gib
    if capacity_gib:
        _print_field("GPU", f"{performance.gpu_name}, {capacity_gib:.1f} GiB")
        reserved_gib = {
            "at the start": performance.start_reserved_gib or 0,
            "peak": performance.peak_reserved_gib or 0,
            "for training": performance.training_reserved_gib or 0,
        }
        parts = [f"{name} {gib:.1f} GiB ({gib / capacity_gib:.0%})" for name, gib in reserved_gib.items()]
        _print_field("reserved", ", ".join(parts))
    _print_field("host peak", f"{performance.peak_host_memory_gib:.2f} GiB in one rank")


def _print_attempts(run: "jobctl.RunDetails") -> None:
    from jobctl.cli import tables

    if not run.attempts:
        return
    headings = ("ATTEMPT>", "JOB", "STATE", "NODES", "GPUS>", "FROM>", "TIME>", "CAUSE")
    rows = [
        (
            attempt.number,
            attempt.job_id,
            tables.state(attempt.state),
            ",".join(attempt.nodes),
            attempt.gpus,
            attempt.resumed_from_step,
            short_duration(attempt.elapsed_s),
            attempt.cause,
        )
        for attempt in run.attempts
    ]
    tables.console().print("", tables.table(headings, rows, wrapping=["NODES"]))


def _print_evaluations(run: "jobctl.RunDetails") -> None:
    from jobctl.cli import tables

    if not run.evaluations:
        return
    names = metric_names(run.evaluations)
    rows = []
    for evaluation in run.evaluations:
        scores = {name: _score(value) for name, value in evaluation.metrics.items()}
        note = evaluation.reason or ""
        if run.best and run.best.step == evaluation.step:
            note = "best"
        cells = [scores.get(name) for name in names]
        rows.append((evaluation.step, evaluation.job_id, tables.state(evaluation.state), *cells, note))
    headings = ("STEP>", "JOB", "EVALUATION", *(f"{name}>" for name in names), "")
    tables.console().print("", tables.table(headings, rows, wrapping=[""]))


def _print_breakdown(run: "jobctl.RunDetails") -> None:
    from jobctl.cli import tables

    if not run.gpu_hours.total:
        return
    rows = [
        (_BREAKDOWN_LABELS.get(name, name), output.hours(gpu_hours), f"{gpu_hours / run.gpu_hours.total:.0%}")
        for name, gpu_hours in vars(run.gpu_hours_breakdown).items()
    ]
    tables.console().print("", tables.table(("SPENT ON", "GPU-HOURS>", "SHARE>"), rows))


def _print_field(name: str, value: str | int | None) -> None:
    if value in (None, ""):
        return
    line = f"  {name:<10} {output.visible(str(value))}"
    if name in _UNWRAPPED_FIELDS:
        output.echo(line)
    else:
        output.say(line, 13)


def _score(value: float | None) -> str:
    if value is None:
        return "nan"
    return f"{value:.4f}"
