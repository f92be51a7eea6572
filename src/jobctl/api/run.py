"""Training inside the caller's own allocation."""

import time
from collections.abc import Callable, Sequence

from jobctl.api.following import with_final_accounting
from jobctl.api.locating import Reference, homes_to_search, path_or_none
from jobctl.api.recorded_command import equivalent_command
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.store import attempts
from jobctl.login.config.load import load
from jobctl.login.report import details
from jobctl.login.report.details import RunDetails
from jobctl.login.report.logs import LogText, Reader, Selection
from jobctl.login.submit import own_allocation, start
from jobctl.login.submit.prepare import prepare


def run(
    file: Reference | None = None,
    overrides: Sequence[str] = (),
    *,
    words: Sequence[str] = (),
    cluster: str | None = None,
    check: bool = True,
    on_output: Callable[[LogText], None] | None = None,
    command: Sequence[str] | None = None,
) -> RunDetails:
    """Trains inside the current allocation, from the main thread. It does not wait for evaluation jobs."""
    emit = on_output or (lambda _: None)
    path = path_or_none(file)
    current = own_allocation.find_allocation()
    origin = own_allocation.origin_of(current, path or "--")
    this_run = own_allocation.earlier_run(homes_to_search(cluster), current, origin)
    if this_run is None:
        held = own_allocation.held_resources(current)
        prepared = prepare(load(path, overrides, cluster, words=words), check=check, force=True, held=held)
        argv = command or equivalent_command("run", file, overrides, words, cluster=cluster, no_check=not check)
        this_run = start.create(prepared, argv, origin)
        own_allocation.claim(this_run, current)
        secrets = prepared.loaded.secrets.needed
        notes = prepared.notes
    else:
        secrets = own_allocation.written_secrets(path, overrides, cluster, words)
        notes = ["the script was requeued, so its run goes on"]
    for note in [f"run {this_run.id} in {this_run.dir}", *notes]:
        emit(LogText(f"jobctl: {note}\n", from_supervisor=True))
    if this_run.last_launch() == 1 and attempts.read_outcome(this_run, 1) is None:
        reader = Reader(this_run, Selection(), last_lines=0)
        with own_allocation.supervised(this_run, current, secrets) as supervisor:
            is_running = True
            while is_running:
                time.sleep(0.2)
                is_running = supervisor.poll() is None
                for text in reader.read():
                    emit(text)
    return details.describe(with_final_accounting(observe_one(this_run)))
