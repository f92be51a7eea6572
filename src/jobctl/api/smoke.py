"""Trying a few steps of an experiment before it is queued in full."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jobctl.api.cancel import cancel
from jobctl.api.locating import Reference
from jobctl.api.recorded_command import equivalent_command
from jobctl.api.wait import wait
from jobctl.core.store import files
from jobctl.login.report.details import RunDetails
from jobctl.login.report.status import RunStatus
from jobctl.login.submit import start
from jobctl.login.submit.trials import prepare_trial


@dataclass(frozen=True)
class Smoke:
    ok: bool
    run: RunDetails
    weights: dict[str, list[str]] | None  # missing, unused and mismatched; None if the model never loaded
    loss_before: float | None  # of the first batch
    loss_after: float | None  # of the same batch, one step later
    resumed_from_step: int | None
    metrics: dict[str, float | None] | None
    notes: list[str]


def smoke(
    file: Reference,
    overrides: Sequence[str] = (),
    *,
    job: bool = False,
    cluster: str | None = None,
    check: bool = True,
    on_update: Callable[[RunStatus], None] | None = None,
    command: Sequence[str] | None = None,
) -> Smoke:
    """A few steps in one process, a save, a resume and an evaluation: on this machine, or as a short `job`."""
    prepared = prepare_trial("smoke", os.fspath(file), overrides, cluster, local=not job, check=check)
    argv = command or equivalent_command("smoke", file, overrides, cluster=cluster, job=job, no_check=not check)
    run, _ = start.submit_new(prepared, argv)
    try:
        ended = wait(run.dir, on_update=on_update)
    except KeyboardInterrupt:
        cancel(run.dir)
        raise
    seen = files.read_json(run.smoke_file(1)) or {}
    return Smoke(
        ok=ended.state == "completed" and all(each.state == "completed" for each in ended.evaluations),
        run=ended,
        weights={kind: seen[kind] for kind in ("missing", "unused", "mismatched")} if seen else None,
        loss_before=seen.get("loss_before"),
        loss_after=seen.get("loss_after"),
        resumed_from_step=ended.attempts[-1].resumed_from_step if ended.attempts else None,
        metrics=next((each.metrics for each in reversed(ended.evaluations) if each.metrics), None),
        notes=prepared.notes,
    )
