"""What the commands that submit say: that a run was queued, or that nothing was."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jobctl.cli import output, watching
from jobctl.core.backends.submitting import Refused
from jobctl.core.errors import InputError
from jobctl.core.units import counted

if TYPE_CHECKING:
    from jobctl import Submissions, Submitted

_MOST_NOTES = 20


@contextlib.contextmanager
def reporting_refusals() -> Iterator[None]:
    """Prints an error that came before any job was queued, says so, and exits."""
    try:
        yield
    except (InputError, Refused) as error:
        output.message(f"{error}\nNothing was submitted.")
        raise SystemExit(error.exit_code) from None


def announce_run(runs: "list[Submitted]", *, wait: bool, as_json: bool) -> None:
    (run,) = runs
    output.print_notes(run.notes)
    if not as_json:
        where = "on this machine"
        if run.job_id:
            where = f"as job {run.job_id}"
        output.say(f"Submitted {output.visible(run.name)} {where}: run {run.id}")
    if wait:
        details = watching.wait_for_run(run.dir, None)
        watching.conclude(details, as_json, {"runs": [vars(run) | {"state": details.state}]})
    elif as_json:
        output.print_json({"runs": runs})
    else:
        output.message(f"Follow it with `jobctl watch` or `jobctl logs -f {run.id}`.")


def announce_group(runs: "Submissions", cluster: str | None, *, wait: bool, as_json: bool) -> None:
    group = runs.group
    assert group is not None
    output.print_notes(runs.notes[:_MOST_NOTES])
    if not as_json:
        members = counted(len(runs), "stage" if group.kind == "pipeline" else "run")
        output.say(f"Submitted {members} of {output.visible(group.name)}{_as_jobs(runs)}: {group.kind} {group.id}")
    if wait:
        watching.conclude_group(group, cluster, None, as_json, runs)
    elif as_json:
        output.print_json({"runs": runs, "group": group, "notes": runs.notes})
    else:
        output.message(f"Follow it with `jobctl watch {group.id}` or `jobctl compare {group.id}`.")


def _as_jobs(runs: "Submissions") -> str:
    """The words that name the runs' jobs, with each array once."""
    job_ids = list(dict.fromkeys(run.job_id.partition("_")[0] for run in runs if run.job_id))
    if not job_ids:
        return ""
    if len(job_ids) == 1:
        return f" as job {job_ids[0]}"
    return f" as jobs {', '.join(job_ids)}"
