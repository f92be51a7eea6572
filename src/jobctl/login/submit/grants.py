"""What is about to be submitted, against what is left of the project's grant."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jobctl.core.backends.backend import backend_of
from jobctl.core.errors import SchedulerError
from jobctl.core.reconcile.observe import observe
from jobctl.core.state import budget
from jobctl.core.store import files, homes
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec
from jobctl.core.units import counted
from jobctl.login.estimate.duration import Range
from jobctl.login.submit.prepare import PreparedRun

if TYPE_CHECKING:
    from jobctl.login.accounting.grant import Terms
    from jobctl.login.accounting.ledger_reading import Ledger
    from jobctl.login.accounting.outside import Records

_SACCT_HOLDS_S = 300


class Need(NamedTuple):
    least_gpu_hours: float
    expected_gpu_hours: float


def check(runs: list[PreparedRun], *, force: bool) -> list[float | None]:
    """For each run that the grant pays for, the GPU-hours that are left of it now."""
    nothing: list[float | None] = [None] * len(runs)
    if not runs or runs[0].loaded.profile.grant is None:
        return nothing
    from jobctl.login.accounting import grant, ledger_reading  # slow to import, and most profiles name no grant

    first = runs[0]
    terms = grant.terms_in(first.loaded.profile)
    if terms is None:
        return nothing
    charged = [run for run in runs if _is_charged(run.spec, terms.account)]
    if not charged:
        return nothing
    ledger = ledger_reading.read([first.home])
    if ledger.unread:
        first.notes.append(f"the grant was checked without {counted(len(ledger.unread), 'run')} that cannot be read")
    left = grant.balance(terms, ledger, _records_of_account(first, terms, ledger)).left_gpu_hours
    new = [_need(run.spec, run.estimate and run.estimate.gpu_hours) for run in charged]
    under_way = [need for need in _needs_under_way(ledger, first.home, terms.account) if need.expected_gpu_hours]
    if _expected(new + under_way) >= left:
        _object(first, terms, left, new, under_way, force=force)
    return [left if _is_charged(run.spec, terms.account) else None for run in runs]


def _records_of_account(first: PreparedRun, terms: "Terms", ledger: "Ledger") -> "Records | None":
    from jobctl.login.accounting import outside

    selection = outside.selection_for(ledger, terms.account)
    since = terms.others_count_from(ledger)
    try:
        records = outside.read(first.home, first.spec.cluster, selection, since, max_age_s=_SACCT_HOLDS_S)
    except SchedulerError as error:
        first.notes.append(f"the grant was checked without the jobs outside jobctl: {str(error).splitlines()[-1]}")
        return None
    if records.is_stale:
        first.notes.append("sacct does not answer, so the jobs outside jobctl count as they were last seen")
    return records


def _object(
    first: PreparedRun, terms: "Terms", left: float, new: list[Need], under_way: list[Need], *, force: bool
) -> None:
    """Refuses what cannot fit, and leaves a note on what may not."""
    cause = f"{max(0, left):.4g} of the grant's {terms.gpu_hours:g} GPU-hours are left"
    remedy = "set a budget that fits, or add --force"
    if _expected(new):
        cause = f"this needs about {_expected(new):.4g} GPU-hours, and {cause}"
    if under_way:
        cause += f", with about {_expected(under_way):.4g} still to go in {counted(len(under_way), 'unfinished run')}"
        remedy = f"cancel another run, {remedy}"
    cannot_fit = sum(need.least_gpu_hours for need in new + under_way) >= left
    if cannot_fit and not force:
        raise first.loaded.profile_findings.error_at(("grant", "gpu_hours"), cause, remedy)
    first.notes.append(cause)


def _is_charged(spec: JobSpec, account: str | None) -> bool:
    """A job that names no account may have the grant's as its default."""
    if not backend_of(spec).is_charged:
        return False
    named = str(spec.train.sbatch.get("account", "")).lower()
    return not account or named in ("", account.lower())


def _need(spec: JobSpec, estimated: Range | None) -> Need:
    """A run stops at its budget. Without an estimate, only that is known, and only as the most."""
    if estimated is None:
        return Need(0.0, spec.budget_gpu_hours or 0.0)
    most = spec.budget_gpu_hours or estimated.expected
    expected = min(estimated.expected, most)
    if spec.halving:  # which stops most runs early
        return Need(0.0, expected)
    return Need(min(estimated.low, most), expected)


def _needs_under_way(ledger: "Ledger", home: Path, account: str | None) -> Iterator[Need]:
    """What each run that waits or trains has yet to spend."""
    # A run that has had no job so far is not in the ledger.
    ended = {name for name, entry in ledger.entries.items() if entry.has_ended}
    others = [name for name in files.names_in(home / "runs") if name not in ended]
    for run_state in observe(list(homes.newest_among({home: others}))):
        spec = run_state.facts.spec
        if run_state.has_ended or not _is_charged(spec, account):
            continue
        whole = _need(spec, _stored_gpu_hours(run_state.facts.run))
        spent = budget.spent_gpu_hours(run_state)
        yield Need(max(0.0, whole.least_gpu_hours - spent), max(0.0, whole.expected_gpu_hours - spent))


def _stored_gpu_hours(run: Run) -> Range | None:
    stored = files.read_mapping(run.estimate_file).get("gpu_hours")
    return Range(**stored) if stored else None


def _expected(needs: list[Need]) -> float:
    return sum(need.expected_gpu_hours for need in needs)
