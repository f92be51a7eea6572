import click

import jobctl
from jobctl.cli import options, output
from jobctl.core.units import short_duration

_PACKAGES = ("python", "torch", "transformers", "trl", "deepspeed")
_PARTS = {"startup": "start-up", "redone": "redone work"}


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
        from jobctl.cli import estimates

        output.echo("\n".join(["", *estimates.beside(details.estimate, details)]))
    _print_tables(details)


def print_summary(run: "jobctl.RunDetails") -> None:
    from jobctl.cli import tables

    tables.console().print(f"{output.visible(run.name)} (run {run.id}):", tables.state(run.state), soft_wrap=True)
    _field("reason", ": ".join(filter(None, [run.cause, run.reason])))
    if run.state == "failed":
        _field("", f"`jobctl why {run.id}` says more")
    for warning in run.warnings:
        _field("warning", warning)
    generates = run.experiment.get("task") == "generate"
    _field("rows" if generates else "step", f"{run.step} of {run.max_steps}" if run.max_steps else run.step)
    if run.loss is not None:
        _field("loss", f"{run.loss:.4g}")
    if run.best:
        metrics = next(each.metrics for each in run.evaluations if each.step == run.best.step)
        _field("best", f"step {run.best.step}: " + ", ".join(f"{name} {_score(metrics[name])}" for name in metrics))
    _field("model", run.model)
    _field("output", run.output)
    _field("published", f"{run.published['repository']} at {run.published['commit'][:12]}" if run.published else None)
    total, train, evaluation = map(output.hours, vars(run.gpu_hours).values())
    _field("GPU-hours", total if generates else f"{total} (training {train}, evaluation jobs {evaluation})")
    _field("", output.SOURCES.get(run.gpu_hours_source))


def _print_record(run: "jobctl.RunDetails") -> None:
    _field("folder", run.dir)
    _field("command", run.command)
    _field("from", run.cwd)
    for launch in sorted([*run.launches[1:], *run.amendments], key=lambda each: each["at"]):
        _field("then", launch["command"])
    if parent := run.origin.get("start_from") or run.origin.get("model"):
        _field("parent", f"run {parent['run']}, step {parent['step']}")
    if git := run.git:
        changes = ", with uncommitted changes" if git["dirty"] else ""
        _field("git", f"{(git['commit'] or 'no commit')[:12]} on {git['branch']}{changes}")
    _field("packages", ", ".join(f"{name} {run.packages[name]}" for name in _PACKAGES if name in run.packages))
    _field("saved", ", ".join(f"{each.step}{'' if each.resumable else ' (weights)'}" for each in run.checkpoints))
    _field("excluded", ", ".join(run.excluded_nodes))


def _print_performance(run: "jobctl.RunDetails") -> None:
    if (used := run.performance) is None:
        return
    shares = {"GPU utilisation": used.gpu_utilisation, "model FLOPs utilisation": used.model_flops_utilisation}
    speed = [f"{used.tokens_per_s:,.0f} tokens a second"] if used.tokens_per_s else []
    _field("run time", short_duration(used.run_time_s))
    _field(
        "speed", ", ".join([*speed, *(f"{name} {share:.0%}" for name, share in shares.items() if share is not None)])
    )
    if used.gpu_memory_gib:
        _field("GPU", f"{used.gpu_name}, {used.gpu_memory_gib:.1f} GiB")
        parts = {
            "at the start": used.start_reserved_gib,
            "peak": used.peak_reserved_gib,
            "for training": used.training_reserved_gib,
        }
        _field(
            "reserved",
            ", ".join(
                f"{name} {gib or 0:.1f} GiB ({(gib or 0) / used.gpu_memory_gib:.0%})" for name, gib in parts.items()
            ),
        )
    _field("host peak", f"{used.peak_host_memory_gib:.2f} GiB in one rank")


def _print_tables(run: "jobctl.RunDetails") -> None:
    from jobctl.cli import tables

    console = tables.console()
    if run.attempts:
        rows = [
            (
                each.number,
                each.job_id,
                tables.state(each.state),
                ",".join(each.nodes),
                each.gpus,
                each.resumed_from_step,
                short_duration(each.elapsed_s),
                each.cause,
            )
            for each in run.attempts
        ]
        headings = ("ATTEMPT>", "JOB", "STATE", "NODES", "GPUS>", "FROM>", "TIME>", "CAUSE")
        console.print("", tables.table(headings, rows, wrapping=["NODES"]))
    if run.evaluations:
        names = list(dict.fromkeys(name for each in run.evaluations for name in each.metrics))
        scores = [
            (
                each.step,
                each.job_id,
                tables.state(each.state),
                *(_score(each.metrics[name]) if name in each.metrics else None for name in names),
                "best" if run.best and run.best.step == each.step else each.reason or "",
            )
            for each in run.evaluations
        ]
        console.print(
            "", tables.table(("STEP>", "JOB", "EVALUATION", *(f"{name}>" for name in names), ""), scores, wrapping=[""])
        )
    if run.gpu_hours.total:
        parts = [
            (_PARTS.get(name, name), output.hours(spent), f"{spent / run.gpu_hours.total:.0%}")
            for name, spent in vars(run.gpu_hours_breakdown).items()
        ]
        console.print("", tables.table(("SPENT ON", "GPU-HOURS>", "SHARE>"), parts))


def _field(name: str, value: str | int | None) -> None:
    """A path or a command is never wrapped, so that it can be copied."""
    line = f"  {name:<10} {output.visible(str(value))}"
    if value not in (None, ""):
        output.echo(
            line if name in ("folder", "model", "output", "command", "from", "then") else output.wrapped(line, 13)
        )


def _score(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4f}"
