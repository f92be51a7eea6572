"""What is about to be submitted, against what is left of the project's grant."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jobctl.core.state.training import ACTIVE
from jobctl.core.store import files, homes
from jobctl.core.store.files import Json
from jobctl.core.store.spec import JobSpec
from jobctl.core.units import counted
from jobctl.login.submit.prepare import PreparedRun

if TYPE_CHECKING:
    from jobctl.login.accounting.ledger_reading import Ledger


class Need(NamedTuple):
    """GPU-hours."""

    least: float
    expected: float


def check(runs: list[PreparedRun], *, force: bool) -> None:
    if not runs or not (grant := runs[0].loaded.profile.grant) or not grant.gpu_hours:
        return
    from jobctl.login.accounting import ledger_reading, usage

    first, account = runs[0], grant.account or runs[0].loaded.profile.resources.account
    new = [_need(each.spec, each.estimate) for each in runs if _is_charged(each.spec, account)]
    if not new:
        return
    ledger = ledger_reading.read([first.home])
    if ledger.unread:
        first.notes.append(f"the grant was checked without {counted(len(ledger.unread), 'run')} that cannot be read")
    since = datetime.fromisoformat(grant.since).timestamp() if grant.since else None
    left = grant.gpu_hours - usage.spent(ledger, account=account, since=since)
    under_way = [each for each in _under_way(ledger, first.home, account) if each.expected]
    if _expected(new + under_way) < left:
        return
    needs = f"this needs about {_expected(new):.4g} GPU-hours, and " if _expected(new) else ""
    cause = f"{needs}{max(0, left):.4g} of the grant's {grant.gpu_hours:g} GPU-hours are left"
    remedy = "set a budget that fits, or add --force"
    if under_way:
        cause += f", with about {_expected(under_way):.4g} still to go in {counted(len(under_way), 'unfinished run')}"
        remedy = f"cancel another run, {remedy}"
    if sum(each.least for each in new + under_way) >= left and not force:
        first.loaded.profile_findings.add(("grant", "gpu_hours"), cause, remedy)
        first.loaded.findings.raise_if_any()
    first.notes.append(cause)


def _is_charged(job: JobSpec, account: str | None) -> bool:
    """A job that names no account may have the grant's as its default."""
    named = str(job.train.sbatch.get("account", "")).lower()
    return job.backend != "local" and (not account or named in ("", account.lower()))


def _need(job: JobSpec, estimate: Json | None) -> Need:
    """A run stops at its budget. Without an estimate, only that is known, and only as the most."""
    estimated, budget = estimate and estimate["gpu_hours"], job.budget_gpu_hours
    if not estimated:
        return Need(0.0, budget or 0.0)
    least, expected = (min(estimated[end], budget or estimated[end]) for end in ("low", "expected"))
    return Need(0.0 if job.halving else least, expected)  # halving stops most runs early


def _under_way(ledger: "Ledger", home: Path, account: str | None) -> Iterator[Need]:
    """What each run that waits or trains has yet to spend."""
    from jobctl.core.reconcile.observe import observe
    from jobctl.core.state import budget

    # A run that has had no job so far is not in the ledger.
    ended = {name for name, entry in ledger.entries.items() if entry.outcome not in ACTIVE}
    runs = list(homes.newest_among({home: [name for name in files.names_in(home / "runs") if name not in ended]}))
    for run_state in observe(runs):
        if not run_state.has_ended and _is_charged(run_state.facts.spec, account):
            whole = _need(run_state.facts.spec, files.read_json(run_state.facts.run.launch_dir(1) / "estimate.json"))
            yield Need(*(max(0.0, each - budget.spent_gpu_hours(run_state)) for each in whole))


def _expected(needs: list[Need]) -> float:
    return sum(each.expected for each in needs)
